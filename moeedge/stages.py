"""Checkpoint, quantised model, bundle: making each from the one before, in the cache if need be."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from moeedge import bundling
from moeedge.backends.engines.index import Precision
from moeedge.device.detect import detect_target
from moeedge.device.target import Target, find_target
from moeedge.errors import MoeEdgeError, require_torch, say
from moeedge.model import hub
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.text import TEXT_FILES
from moeedge.quant.settings import Settings
from moeedge.store.cache import cache_folder, digest, stamps
from moeedge.store.folder import Folder, weights_file
from moeedge.store.manifest import MANIFEST, Origin
from moeedge.store.trace import TRACE, Trace

_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_DEFAULTS = Settings()


def open_stored(model: str) -> Folder | None:
    """The quantised model or the bundle that `model` names, or None if it names neither."""
    return Folder(Path(model)) if (Path(model) / MANIFEST).exists() else None


def find_checkpoint(model: str, revision: str | None = None) -> tuple[Path, Origin]:
    require_torch("Reading a Hugging Face checkpoint")
    folder, origin = find_config(model, revision)
    if origin.revision:
        read_spec(
            read_config(folder)
        )  # A model that cannot be used is refused before its weights are fetched.
        folder = hub.download(model, [*TEXT_FILES, *_WEIGHT_FILES], origin.revision)
    return folder, origin


def find_config(model: str, revision: str | None = None) -> tuple[Path, Origin]:
    """A folder that has at least the checkpoint's config.json."""
    if hub.is_hub_name(model):
        folder = hub.download(model, ["config.json"], revision)
        return folder, Origin(model, folder.name)
    if stored := open_stored(model):
        raise MoeEdgeError(
            f"{model} is already quantised: it is a {stored.manifest.kind}. Give the original model."
        )
    if not (Path(model) / "config.json").is_file():
        fault = (
            f"is not a folder with a config.json or a {MANIFEST}"
            if Path(model).exists()
            else "does not exist"
        )
        raise MoeEdgeError(
            f"{model} {fault}. Give a model's folder, or a Hugging Face name such as owner/model."
        )
    return Path(model), Origin(str(Path(model).resolve()))


def quantize(model: str, out: Path, settings: Settings = _DEFAULTS, device: str | None = None) -> Folder:
    checkpoint, origin = find_checkpoint(model)
    from moeedge.quant.quantize import quantize
    from moeedge.quant.team import gather_team

    with gather_team(device) as team:
        quantize(checkpoint, origin, out, settings, team)
    return Folder(out)


def as_quantised(model: str, settings: Settings = _DEFAULTS) -> Folder:
    stored = open_stored(model)
    if stored is None:
        checkpoint, origin = find_checkpoint(model)
        key = origin.revision or stamps(checkpoint)
        source = origin.model, settings.method, settings.bits
        return _cached("quantised model", model, source, key, lambda out: quantize(model, out, settings))
    if stored.manifest.kind == "bundle":
        raise MoeEdgeError(f"{model} is a bundle. Give the quantised model that it was built from.")
    return stored


def build(
    source: Folder, out: Path, target: Target, backends: Sequence[str], precision: Precision | None = None
) -> Folder:
    """A quantised model that has no trace gives its bundle one, if torch is here to record it."""

    def make_trace() -> Trace:
        from moeedge.quant.trace import record_trace

        say(f"{source.path} has no trace for the self-check, so the bundle gets a new one.")
        return record_trace(source, source.read_tokenizer())[0]

    files = source.manifest.files
    traceable = TRACE not in files and weights_file(None) in files and find_spec("torch")
    return bundling.build(source, out, target, backends, precision, make_trace if traceable else None)


def as_bundle(model: str, backend: str | None = None) -> Folder:
    stored = open_stored(model)
    if stored and stored.manifest.kind == "bundle":
        if backend and backend not in stored.manifest.backends:
            if backend != "cpu" and "cuda" in stored.manifest.backends:
                return cached_bundle(stored, model, stored.manifest.target, backend)
            raise MoeEdgeError(
                f"{model} was built for {' and '.join(stored.manifest.backends)}, not {backend}. "
                f"Build it again with --backend {backend}."
            )
        return stored
    backend = backend or "cpu"
    target = find_target("cpu") if backend == "cpu" else detect_target()
    return cached_bundle(as_quantised(model), model, target, backend)


def cached_bundle(quantised: Folder, model: str, target: Target, backend: str) -> Folder:
    source, key = (backend, str(quantised.path.resolve())), [quantised.manifest.files, target]
    return _cached("bundle", model, source, key, lambda out: build(quantised, out, target, [backend]))


def _cached(kind: str, model: str, source: object, key: object, make: Callable[[Path], Folder]) -> Folder:
    """One entry for each source, made again when its `key` changes."""
    shelf = cache_folder() / "models" / digest([kind, source])
    path = shelf / digest([version("moeedge"), key])
    if (path / MANIFEST).exists():
        say(f"Using the {kind} of {model} cached in {path}")
        return Folder(path)
    say(f"There is no {kind} of {model} yet. Making one in {path}")
    made = make(path)
    for stale in set(shelf.iterdir()) - {path}:
        shutil.rmtree(stale, ignore_errors=True)
    return made
