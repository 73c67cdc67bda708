"""`moeedge.load`: from a name or a folder to a model on a back end."""

from __future__ import annotations

import os
from numbers import Integral

from moeedge import stages
from moeedge.backends import Backend
from moeedge.backends.engines.index import MAX_CAPACITY
from moeedge.backends.experts.budget import Request
from moeedge.errors import MoeEdgeError, require_torch
from moeedge.model.text import read_text_settings, read_tokenizer
from moeedge.runtime.fastest import open_fastest
from moeedge.runtime.model import Model
from moeedge.runtime.self_check import check_bundle
from moeedge.runtime.settings import BACKENDS, check_range, parse_size
from moeedge.store.folder import Folder

DEFAULT_CONTEXT = 16384
MAX_THREADS, MAX_SEQUENCES = 256, 48


def load(
    path: str | os.PathLike[str],
    backend: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    *,
    eager: bool = False,
    memory: str | int | None = None,
    sequences: int | None = None,
) -> Model:
    """Opens a bundle. Given a quantised model or a checkpoint, it first makes the bundle in the cache.

    `backend="reference"` runs a quantised model or a checkpoint as it is, in float32 torch.
    `eager` makes a GPU back end run without CUDA graphs.
    `memory`, such as "4GiB", caps the process or a discrete GPU. Experts are then read as they are needed.
    With `sequences`, up to that many answers that are open at once are decoded together.
    """
    model, backend = os.fspath(path), backend and backend.lower()
    if backend and backend not in BACKENDS:
        raise MoeEdgeError(f"There is no back end '{backend}'. Choose from: {', '.join(BACKENDS)}.")
    if threads is not None:
        check_range("threads", threads, Integral, 1, MAX_THREADS)
    if sequences is not None:
        check_range("sequences", sequences, Integral, 1, MAX_SEQUENCES)
    budget = None if memory is None else parse_size(memory)
    if backend == "reference":
        if budget is not None:
            raise MoeEdgeError("The reference back end has no memory budget. Use another, or leave that out.")
        return _load_reference(model, threads, context, sequences)
    bundle = stages.as_bundle(model, backend)
    tokenizer = bundle.read_tokenizer()  # First, so that a budget counts it.

    def open_checked(backend: str) -> Model:
        try:
            opened = _open(bundle, backend, threads, context, budget, eager)
        except MemoryError:
            raise MoeEdgeError(
                f"{model} does not fit in memory. Set --memory, or a smaller context."
            ) from None
        loaded = Model(opened, tokenizer, bundle.manifest.text, sequences)
        check_bundle(bundle, loaded.context)
        return loaded

    # ONNX Runtime comes free with TensorRT's graphs, and is there to be asked for.
    rivals = [each for each in bundle.manifest.backends if each != "onnxruntime"]
    if backend or len(rivals) < 2:
        return open_checked(backend or bundle.manifest.backends[0])
    return open_fastest(bundle, rivals, open_checked)


def _open(
    bundle: Folder, backend: str, threads: int | None, context: int | None, memory: int | None, eager: bool
) -> Backend:
    longest = bundle.manifest.spec.max_positions
    longest = longest if backend in ("cpu", "cuda") else min(longest, MAX_CAPACITY)
    request = Request(choose_context(longest, context), context is None, memory)
    if backend == "cpu":
        from moeedge.backends.cpu.backend import CpuBackend

        return CpuBackend(bundle, request, threads)
    if backend == "cuda":
        from moeedge.backends.cuda.driver import on_cuda

        return on_cuda(bundle, request, eager=eager)
    from moeedge.backends.engines.loading import on_onnxruntime, on_tensorrt

    return (
        on_tensorrt(bundle, request, eager=eager)
        if backend == "tensorrt"
        else on_onnxruntime(bundle, request, threads)
    )


def _load_reference(model: str, threads: int | None, context: int | None, sequences: int | None) -> Model:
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
        spec, read, quantised=quantised, context=choose_context(spec.max_positions, context), threads=threads
    )
    return Model(backend, tokenizer, text, sequences)


def choose_context(longest: int, asked: int | None) -> int:
    if asked is None:
        return min(longest, DEFAULT_CONTEXT)
    check_range("context", asked, Integral, 2, longest)
    return asked
