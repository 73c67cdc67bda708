"""The three stages of a model: checkpoint, quantised model and bundle.

Each stage is made from the one before it. The `as_` functions make any missing stage in the cache.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from moeedge import bundling
from moeedge.backends.engines.index import Precision
from moeedge.device.detect import detect_target
from moeedge.device.target import Target, find_target
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.layout import CheckpointFiles
from moeedge.model.text import TextSettings
from moeedge.model.tokenizer_reader import read_text_parts
from moeedge.quant.corpus import default_prose
from moeedge.quant.identity import text_identity, weights_identity
from moeedge.quant.settings import QuantSettings
from moeedge.sources import find_checkpoint, open_stored
from moeedge.store.cache import digest
from moeedge.store.folder import Folder
from moeedge.store.layout import weights_file
from moeedge.store.manifest import Origin, encode_manifest
from moeedge.store.migration import open_folder
from moeedge.store.models import cached_folder, models_folder, open_if_intact
from moeedge.store.trace import TRACE, Trace
from moeedge.version import VERSION

logger = logging.getLogger(__name__)

_DEFAULTS = QuantSettings()


def quantize(
    model: str,
    out: Path,
    settings: QuantSettings = _DEFAULTS,
    device: str | None = None,
    *,
    adapter: str | None = None,
    ranks: bool = False,
) -> Folder | None:
    """Quantises a checkpoint into `out`.

    With `ranks`, the processes that torchrun started share the work, and all but the first return None.
    """
    checkpoint, origin = find_checkpoint(model, adapter=adapter)
    # These import torch. If it is missing, `find_checkpoint` has already explained how to install it.
    from moeedge.quant.quantize import quantize
    from moeedge.quant.workers import start_workers

    with start_workers(device, ranks=ranks) as workers:
        quantize(checkpoint, origin, out, settings, workers)
    return Folder(out) if workers.is_leader else None


def as_stored(model: str) -> Folder:
    """Opens a bundle or a quantised model. A checkpoint is first quantised in the cache."""
    return open_stored(model) or _cached_quantised(model, _DEFAULTS)


def as_quantised(model: str, settings: QuantSettings = _DEFAULTS) -> Folder:
    """Opens a folder that has weights. A checkpoint is first quantised in the cache, with these settings."""
    stored = open_stored(model) or _cached_quantised(model, settings)
    stored.require_weights()
    return stored


def build(
    source: Folder, out: Path, target: Target, backends: Sequence[str], precision: Precision | None = None
) -> Folder:
    """Builds a bundle. If the source has no self-check trace and torch is installed, it records one."""

    def make_trace() -> Trace:
        from moeedge.quant.trace import record_trace

        logger.info(f"{source.path} has no trace for the self-check, so the bundle gets a new one.")
        return record_trace(source, source.read_tokenizer())

    traceable = _lacks_trace(source) and find_spec("torch")
    return bundling.build(source, out, target, backends, precision, make_trace if traceable else None)


def as_bundle(model: str, backend: str | None = None) -> Folder:
    """Opens a bundle that has this back end, and builds one in the cache if needed."""
    stored = as_stored(model)
    manifest = stored.manifest
    if manifest.kind == "bundle" and (not backend or backend in manifest.backends):
        return stored
    stored.require_weights()
    if backend in (None, "cpu") and not _lacks_trace(stored):  # The CPU needs nothing but the weights.
        return stored.with_manifest(
            replace(manifest, kind="bundle", backends=("cpu",), target=find_target("cpu"))
        )
    if backend in (None, "cpu"):
        return cached_bundle(stored, model, find_target("cpu"), "cpu")
    return cached_bundle(
        stored, model, manifest.target if manifest.target.sm else detect_target(), str(backend)
    )


def _lacks_trace(folder: Folder) -> bool:
    return TRACE not in folder.manifest.files and weights_file(None) in folder.manifest.files


def cached_bundle(quantised: Folder, model: str, target: Target, backend: str) -> Folder:
    """Returns a cached bundle, and builds it if needed.

    The cache keeps one bundle for each source and back end. Building is quick, so a new one replaces the old.
    """
    parent = models_folder() / digest(["bundle", backend, os.path.realpath(quantised.path)])
    origin = quantised.manifest.origin
    contents = encode_manifest(replace(quantised.manifest, origin=Origin(""), checksum=None))

    def make(out: Path) -> None:
        build(quantised, out, target, [backend])
        for stale in set(parent.glob("[!.]*")) - {out}:
            shutil.rmtree(stale, ignore_errors=True)

    found = cached_folder(f"bundle of {model}", parent / digest([VERSION, contents, target]), make)
    return found.with_manifest(replace(found.manifest, origin=origin))


def _cached_quantised(model: str, settings: QuantSettings) -> Folder:
    """Quantising can take hours, so the key holds only what affects the weights, and no entry is deleted."""
    files, origin = find_checkpoint(model)
    tokenizer, text = text_identity(files)
    # The chat template affects the weights, because calibration formats conversations with it.
    prompts = None if settings.method == "rtn" else (text.chat_template, text.template_tokens)
    key = digest([weights_identity(files), tokenizer, prompts, settings.method, _bits_key(settings)])

    def make(out: Path) -> None:
        if earlier := _entry_of_version_0_2(files, origin, settings, text):
            earlier.rename(out)
        else:
            quantize(model, out, settings)

    found = cached_folder(
        f"quantised model of {model}", models_folder() / "quantised" / key, make, open_folder
    )
    return found.with_manifest(replace(found.manifest, origin=origin, text=text))


def _bits_key(settings: QuantSettings) -> float:
    """Earlier releases cached their default under 4. It is still found, so that it is not quantised again."""
    is_default = settings.average_bits == QuantSettings(settings.method).average_bits
    return 4 if is_default else float(settings.average_bits)


def _entry_of_version_0_2(
    files: CheckpointFiles, origin: Origin, settings: QuantSettings, text: TextSettings
) -> Path | None:
    """Finds a cache entry that version 0.2 made for this checkpoint, so that it is not quantised again.

    That version keyed its entries by the checkpoint's path and file dates, and it ignored adapters.
    """
    stored = (path for suffix in ("json", "jinja", "safetensors") for path in files.base.glob(f"*.{suffix}"))
    dates = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in stored)
    parent = models_folder() / digest(
        ["quantised model", (origin.model, settings.method, _bits_key(settings))]
    )
    path = parent / digest(["0.2.0", origin.revision or dates])
    if files.adapter or not (entry := open_if_intact(path, open_folder)):
        return None
    tokenizers = entry.read_tokenizer(), read_text_parts(files)[0]
    old, new = ((each.get_vocab(), each.encode(default_prose()).ids) for each in tokenizers)
    same_model = entry.manifest.spec == read_spec(read_config(files.base))
    same_template = entry.manifest.text.chat_template == text.chat_template
    return path if same_model and old == new and same_template else None
