"""Finding the model that a name or a path means: a stored folder, or a checkpoint and its adapter."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from moeedge import published
from moeedge.errors import MoeEdgeError, require_torch
from moeedge.model import hub
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.config import Config
from moeedge.model.files import read_json
from moeedge.model.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER_FILES,
    CheckpointFiles,
    Remote,
    refuse_gguf,
    with_own_adapter,
)
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, Manifest, Origin
from moeedge.store.migration import current_manifest, open_folder

_SMALL_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG, INDEX, ADAPTER_WEIGHTS)

Trusted = Callable[[Manifest], list[str]]  # It returns the back ends whose downloaded code may be used.


def open_stored(model: str, trusted: Trusted | None = None) -> Folder | None:
    """Opens the quantised model or the bundle that `model` names. Returns None if it names neither."""
    if hub.is_hub_name(model):
        folder = published.fetch_manifest(model)
        return published.fetch(model, folder, trusted) if folder else None
    if not (Path(model) / MANIFEST).exists():
        return None
    return (
        published.open_download(Path(model), trusted)
        if hub.is_download(Path(model))
        else open_folder(Path(model))
    )


def find_manifest(model: str) -> Manifest | None:
    """Like `open_stored`, but it downloads and converts no weights."""
    folder = published.fetch_manifest(model) if hub.is_hub_name(model) else Path(model)
    return current_manifest(folder) if folder and (folder / MANIFEST).exists() else None


def download_shards(files: CheckpointFiles) -> CheckpointFiles:
    if files.remote:
        hub.download(files.remote.name, [path.name for path in files.shards()], files.remote.revision)
    return files._replace(remote=None)


def missing_bytes(files: CheckpointFiles) -> int:
    """Returns what `download_shards` would fetch."""
    if not (remote := files.remote):
        return 0
    return sum(hub.file_size(remote.name, x.name, remote.revision) for x in files.shards() if not x.exists())


def find_checkpoint(
    model: str, revision: str | None = None, adapter: str | None = None
) -> tuple[CheckpointFiles, Origin]:
    """Finds a checkpoint's files, and downloads them if it is on Hugging Face."""
    files, origin = locate_checkpoint(model, revision, adapter)
    return download_shards(files), origin


def locate_checkpoint(
    model: str, revision: str | None = None, adapter: str | None = None
) -> tuple[CheckpointFiles, Origin]:
    """Finds a checkpoint's files. Shards that are not yet here stay on Hugging Face.

    `model` may be an adapter alone. Its base model is then found through the adapter's config.
    """
    require_torch("Reading a Hugging Face checkpoint")
    folder, origin = _find_folder(model, revision)
    files = with_own_adapter(folder)
    if (folder / CONFIG).exists():
        if origin.revision:
            config = read_config(folder)
            read_spec(config)  # This refuses an unsupported model before its weights are downloaded.
            named = config.get("transformers_weights", str, INDEX)
            hub.download(model, [*_SMALL_FILES, *[named] * named.endswith(".json")], origin.revision)
            remote = files._replace(remote=Remote(model, origin.revision))
            files = files if all(path.exists() for path in remote.shards()) else remote
    else:
        _fetch_adapter(model, origin)
        files = locate_checkpoint(*_base_of(folder))[0]._replace(adapter=folder)
    if adapter is None:
        return files, origin
    if files.adapter:
        raise MoeEdgeError(f"{model} has an adapter of its own. Give its base model, or leave out --adapter.")
    adapter_folder, adapter_origin = _find_folder(adapter, None)
    if not (adapter_folder / ADAPTER_CONFIG).exists():
        raise MoeEdgeError(f"{adapter} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved.")
    _fetch_adapter(adapter, adapter_origin)
    return files._replace(adapter=adapter_folder), replace(origin, adapter=adapter_origin.model)


def is_at_hand(origin: Origin) -> bool:
    """Whether a checkpoint can be read with no download of its weights."""
    if origin.revision:
        folder = hub.cached_snapshot(origin.model, origin.revision)
        return bool(folder and any(folder.glob("*.safetensors")))
    return Path(origin.model).is_absolute() and Path(origin.model).is_dir()


def find_config(model: str) -> Path:
    """Returns a folder that has the checkpoint's config.json. No weights are downloaded."""
    folder, _ = _find_folder(model, None)
    return folder if (folder / CONFIG).exists() else _find_folder(*_base_of(folder))[0]


def _find_folder(model: str, revision: str | None) -> tuple[Path, Origin]:
    """Returns a folder that has the config of a model or of an adapter."""
    configs = CONFIG, ADAPTER_CONFIG
    if hub.is_hub_name(model):
        refuse_gguf(model, [model])
        folder = hub.download(model, [*configs, MANIFEST], revision)
        origin = Origin(model, folder.name)
    else:
        folder = Path(model)
        origin = Origin(os.path.realpath(model))
    if (folder / MANIFEST).exists():
        raise MoeEdgeError(f"{model} is already quantised. Give the original checkpoint.")
    if not any((folder / name).is_file() for name in configs):
        names = hub.file_names(model, folder.name) if origin.revision else [x.name for x in folder.glob("*")]
        refuse_gguf(model, [model, *names])
        fault = f"is not a folder with a {CONFIG} or a {MANIFEST}" if folder.exists() else "does not exist"
        raise MoeEdgeError(
            f"{model} {fault}. Give a model's folder, or a Hugging Face name such as owner/model."
        )
    return folder, origin


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """Returns the name and the revision of an adapter's base model."""
    config = Config(read_json(adapter / ADAPTER_CONFIG, dict[str, Any]), str(adapter / ADAPTER_CONFIG))
    base = config.get("base_model_name_or_path", str, "")
    revision = config.get("revision", str, None)
    folder = _find_folder(base, revision)[0] if hub.is_hub_name(base) else Path(base)
    if not base or not (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).exists():
        raise MoeEdgeError(
            f"{adapter} is an adapter for '{base}', which is not a plain checkpoint here. "
            f"Run: moeedge quantize BASE --adapter {adapter}"
        )
    return base, revision


def _fetch_adapter(name: str, origin: Origin) -> None:
    if origin.revision:
        hub.download(name, [*TOKENIZER_FILES, GENERATION_CONFIG, ADAPTER_WEIGHTS], origin.revision)
