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
from moeedge.device.detect import detect_target, find_gpu
from moeedge.device.target import Target, find_target
from moeedge.errors import MoeEdgeError
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.layout import CheckpointFiles, Remote
from moeedge.model.schemes import read_scheme
from moeedge.model.text import TextSettings
from moeedge.model.tokenizer_reader import read_text_parts
from moeedge.published import Downloaded, for_this_machine
from moeedge.quant.corpus import default_prose
from moeedge.quant.costs import quantiser_disk
from moeedge.quant.identity import text_identity, weights_identity
from moeedge.quant.settings import QuantSettings
from moeedge.sources import Trusted, download_shards, locate_checkpoint, missing_bytes, open_stored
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
_FREE_SHARE = 0.9  # Of the free disk, which a download may take.


def quantize(
    model: str,
    out: Path,
    settings: QuantSettings = _DEFAULTS,
    device: str | None = None,
    *,
    adapter: str | None = None,
    ranks: bool = False,
    stream: bool | None = None,
) -> Folder | None:
    """Quantises a checkpoint into `out`.

    With `ranks`, the processes that torchrun started share the work, and all but the first return None.
    """
    files, origin = locate_checkpoint(model, adapter=adapter)
    # These import torch. If it is missing, `locate_checkpoint` has already explained how to install it.
    from moeedge.quant.quantize import quantize
    from moeedge.quant.workers import start_workers

    with start_workers(device, ranks=ranks) as workers:
        if stream and workers.world_size > 1:
            raise MoeEdgeError("Under torchrun, each rank would stream the whole model. Leave out --stream.")
        stream = stream if workers.world_size == 1 else False
        quantize(_fetch_or_stream(files, out, settings, stream), origin, out, settings, workers)
    return Folder(out) if workers.is_leader else None


def _fetch_or_stream(
    files: CheckpointFiles, out: Path, settings: QuantSettings, stream: bool | None
) -> CheckpointFiles:
    """By default the shards are downloaded if the disk has room, because they are then fetched only once."""
    if files.remote and stream is None:
        config = read_config(files.base)
        output = quantiser_disk(read_spec(config), read_scheme(config), settings)
        nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
        needed = missing_bytes(files) + output * (nearest.stat().st_dev == files.base.stat().st_dev)
        if stream := needed > (free := _FREE_SHARE * shutil.disk_usage(files.base).free):
            logger.info(
                f"Keeping the checkpoint would take {needed / 1e9:,.1f} GB of disk, and {free / 1e9:,.1f} "
                "can be spared. So each layer is fetched when it is needed, and then dropped."
            )
    return files if stream else download_shards(files)


def as_stored(model: str, trusted: Trusted | None = None) -> Folder:
    """Opens a bundle or a quantised model. A checkpoint is first quantised in the cache."""
    return open_stored(model, trusted) or _cached_quantised(model, _DEFAULTS)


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


def as_bundle(model: str, backend: str | None = None, trust_kernels: bool = False) -> Folder:
    """Opens a bundle that has this back end, and builds one in the cache if needed."""
    stored = as_stored(model, for_this_machine(backend) if trust_kernels else None)
    manifest = stored.manifest
    if manifest.kind == "bundle" and (not backend or backend in manifest.backends):
        return stored
    stored.require_weights()
    if isinstance(stored, Downloaded) and not backend:
        backend = _backend_for_download(stored)
    if backend in (None, "cpu") and not _lacks_trace(stored):  # The CPU needs nothing but the weights.
        return stored.with_manifest(
            replace(manifest, kind="bundle", backends=("cpu",), target=find_target("cpu"))
        )
    if backend in (None, "cpu"):
        return cached_bundle(stored, model, find_target("cpu"), "cpu")
    return cached_bundle(
        stored, model, manifest.target if manifest.target.sm else detect_target(), str(backend)
    )


def _backend_for_download(stored: Downloaded) -> str:
    """Nobody has built it for this machine, so it takes the GPU if kernels can be made here."""
    if not find_gpu():
        return "cpu"
    if find_spec("triton") and find_spec("cuda"):
        return "cuda"
    trust = ", or give --trust-kernels to run the publisher's machine code" * stored.has_unused_kernels
    logger.warning(f"This runs on the CPU. For the GPU, run `pip install cuda-bindings triton`{trust}.")
    return "cpu"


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
    files, origin = locate_checkpoint(model)
    tokenizer, text = text_identity(files)
    # The chat template affects the weights, because calibration formats conversations with it.
    prompts = None if settings.method == "rtn" else (text.chat_template, text.template_tokens)

    def entry(files: CheckpointFiles) -> Path:
        key = digest([weights_identity(files), tokenizer, prompts, settings.method, _bits_key(settings)])
        return models_folder() / "quantised" / key

    # A model that was streamed has no checksums to be found by, so its key has the revision.
    streamed = origin.revision and files._replace(remote=Remote(model, origin.revision))
    if streamed and entry(streamed).exists():
        files = streamed
    else:
        files = _fetch_or_stream(files, models_folder(), settings, None)

    def make(out: Path) -> None:
        if earlier := _entry_of_version_0_2(files, origin, settings, text):
            earlier.rename(out)
        else:
            quantize(model, out, settings, stream=bool(files.remote))

    found = cached_folder(f"quantised model of {model}", entry(files), make, open_folder)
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
