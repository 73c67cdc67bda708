"""`moeedge.load`: from a name or a folder to a model on a back end."""

from __future__ import annotations

import os
from numbers import Integral

from moeedge import stages
from moeedge.errors import MoeEdgeError, require_torch
from moeedge.model.spec import Spec
from moeedge.model.text import read_text_settings, read_tokenizer
from moeedge.runtime.model import Model
from moeedge.runtime.self_check import check_bundle
from moeedge.runtime.settings import check_range

DEFAULT_CONTEXT = 16384
MAX_THREADS = 256


def load(
    path: str | os.PathLike[str],
    backend: str | None = None,
    threads: int | None = None,
    context: int | None = None,
) -> Model:
    """Opens a bundle. Given a quantised model or a checkpoint, it first makes the bundle in the cache.

    `backend="reference"` runs a quantised model or a checkpoint as it is, in float32 torch.
    """
    loaders = {"cpu": _load_cpu, "reference": _load_reference}
    loader = loaders.get((backend or "cpu").lower())
    if loader is None:
        raise MoeEdgeError(f"There is no back end '{backend}'. Choose from: {', '.join(loaders)}.")
    if threads is not None:
        check_range("threads", threads, Integral, 1, MAX_THREADS)
    return loader(os.fspath(path), threads, context)


def _load_cpu(model: str, threads: int | None, context: int | None) -> Model:
    from moeedge.backends.cpu.backend import CpuBackend

    bundle = stages.as_bundle(model)
    context = _context(bundle.manifest.spec, context)
    try:
        backend = CpuBackend(bundle, context=context, threads=threads)
    except MemoryError:
        raise MoeEdgeError(
            f"{model} does not fit in memory with a context of {context:,} tokens. Set a smaller context."
        ) from None
    loaded = Model(backend, bundle.read_tokenizer(), bundle.manifest.text)
    check_bundle(bundle, loaded.context)
    return loaded


def _load_reference(model: str, threads: int | None, context: int | None) -> Model:
    require_torch("The reference back end")
    from moeedge.backends.reference.backend import ReferenceBackend, dequantising
    from moeedge.model.checkpoint import Checkpoint

    quantised = stages.open_stored(model) is not None
    if quantised:
        folder = stages.as_quantised(model)
        spec, read = folder.manifest.spec, dequantising(folder.weight_reader())
        tokenizer, text = folder.read_tokenizer(), folder.manifest.text
    else:
        checkpoint = Checkpoint(stages.find_checkpoint(model)[0])
        spec, read, tokenizer = checkpoint.spec, checkpoint.read, read_tokenizer(checkpoint.folder)
        text = read_text_settings(checkpoint.folder, tokenizer)
    backend = ReferenceBackend(
        spec, read, quantised=quantised, context=_context(spec, context), threads=threads
    )
    return Model(backend, tokenizer, text)


def _context(spec: Spec, asked: int | None) -> int:
    if asked is None:
        return min(spec.max_positions, DEFAULT_CONTEXT)
    check_range("context", asked, Integral, 2, spec.max_positions)
    return asked
