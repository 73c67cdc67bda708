"""Finding the model that a name or a path means: a stored folder, or a checkpoint and its adapter."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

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
    with_own_adapter,
)
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, Origin
from moeedge.store.migration import open_folder

_CHECKPOINT_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG, "model*.safetensors", ADAPTER_WEIGHTS)


def open_stored(model: str) -> Folder | None:
    """Opens the quantised model or the bundle that `model` names. Returns None if it names neither."""
    return open_folder(Path(model)) if (Path(model) / MANIFEST).exists() else None


def find_checkpoint(
    model: str, revision: str | None = None, adapter: str | None = None
) -> tuple[CheckpointFiles, Origin]:
    """Finds a checkpoint's files, and downloads them if it is on Hugging Face.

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
            hub.download(model, [*_CHECKPOINT_FILES, named], origin.revision)
    else:
        _fetch_adapter(model, origin)
        files = CheckpointFiles(find_checkpoint(*_base_of(folder))[0].base, folder)
    if adapter is None:
        return files, origin
    if files.adapter:
        raise MoeEdgeError(f"{model} has an adapter of its own. Give its base model, or leave out --adapter.")
    adapter_folder, adapter_origin = _find_folder(adapter, None)
    if not (adapter_folder / ADAPTER_CONFIG).exists():
        raise MoeEdgeError(f"{adapter} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved.")
    _fetch_adapter(adapter, adapter_origin)
    return files._replace(adapter=adapter_folder), replace(origin, adapter=adapter_origin.model)


def find_config(model: str) -> Path:
    """Returns a folder that has the checkpoint's config.json. No weights are downloaded."""
    folder, _ = _find_folder(model, None)
    return folder if (folder / CONFIG).exists() else _find_folder(*_base_of(folder))[0]


def _find_folder(model: str, revision: str | None) -> tuple[Path, Origin]:
    """Returns a folder that has the config of a model or of an adapter."""
    configs = CONFIG, ADAPTER_CONFIG
    if hub.is_hub_name(model):
        folder = hub.download(model, configs, revision)
        origin = Origin(model, folder.name)
    elif open_stored(model):
        raise MoeEdgeError(f"{model} is already quantised. Give the original checkpoint.")
    else:
        folder = Path(model)
        origin = Origin(os.path.realpath(model))
    if not any((folder / name).is_file() for name in configs):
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
