"""`moeedge.load`: from a name or a folder to a model on a back end."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from numbers import Integral
from typing import cast, get_args

from moeedge import sources, stages
from moeedge.arguments import AnyPath, as_path, one_of
from moeedge.backends import Backend
from moeedge.backends.engines.index import MAX_CAPACITY
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.backends.experts.mailbox import OtherRanks
from moeedge.chat.constraints import MemoryCap, grammar_bytes
from moeedge.device.detect import find_gpu
from moeedge.errors import MoeEdgeError, explaining_os_errors, require_torch
from moeedge.language_model import Model
from moeedge.model.state import KvType
from moeedge.model.tokenizer_reader import read_text_parts
from moeedge.runtime.passes import check_unless_passed, open_and_check
from moeedge.runtime.settings import BACKENDS, MAX_SEQUENCES, MAX_THREADS, check_range, parse_size
from moeedge.store.folder import Folder

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 16384


def load(
    path: AnyPath,
    backend: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    *,
    eager: bool = False,
    memory: str | int | None = None,
    sequences: int | None = None,
    kv_cache: str | None = None,
    trust_kernels: bool = False,
) -> Model:
    """Opens a bundle. Given a quantised model or a checkpoint, it first makes the bundle in the cache.

    `backend="reference"` runs a quantised model or a checkpoint as it is, in float32 torch.
    `eager` makes a GPU back end run without CUDA graphs.
    `memory`, such as "4GiB", caps the process or a discrete GPU. Experts are then read as they are needed.
    With `sequences`, up to that many answers that are open at once are decoded together.
    `kv_cache` is "int8", which is the default on a CPU, or "float16".
    `trust_kernels` lets the machine code in a downloaded bundle run. By default only its weights are used.
    """
    # An answer may ask for a schema at any time, if the library for that is installed.
    reserve = grammar_bytes if find_spec("llguidance") else lambda vocab: 0
    return load_reserving(
        reserve, path, backend, threads, context, eager, memory, sequences, kv_cache, None, trust_kernels
    )


@explaining_os_errors()
def load_reserving(
    reserve: Callable[[int], int],
    path: AnyPath,
    backend: str | None,
    threads: int | None,
    context: int | None,
    eager: bool,
    memory: str | int | None,
    sequences: int | None,
    kv_cache: str | None = None,
    ranks: OtherRanks | None = None,
    trust_kernels: bool = False,
) -> Model:
    """`reserve` gives the bytes that a budget must leave for the caller, from the size of the vocabulary."""
    model = as_path("path", path)
    backend = None if backend is None else one_of("backend", backend, BACKENDS)
    backend = "cpu" if ranks else backend
    check_threads(threads)
    if sequences is not None:
        check_range("sequences", sequences, Integral, 1, MAX_SEQUENCES)
    kv_type = None if kv_cache is None else cast(KvType, one_of("kv_cache", kv_cache, get_args(KvType)))
    budget = None if memory is None else parse_size(memory)
    if backend == "reference":
        if budget is not None:
            raise MoeEdgeError("The reference back end has no memory budget. Use another, or leave that out.")
        if kv_type:
            raise MoeEdgeError(
                "The reference back end has a float32 KV cache. Use another, or leave that out."
            )
        return _load_reference(model, threads, context, sequences)
    bundle = stages.as_bundle(model, backend, trust_kernels)
    tokenizer = bundle.read_tokenizer()  # First, so that a budget counts it.

    def open_checked(name: str) -> Model:
        reserved = reserve(bundle.manifest.spec.vocab)
        opener = partial(open_backend, bundle, name, threads, context, budget, eager, reserved, ranks=ranks)
        opened, _ = open_and_check(bundle, opener, kv_type, check_unless_passed)
        gpu = None if name == "cpu" else find_gpu()
        cap = None
        if budget and (gpu is None or gpu.integrated):  # A discrete GPU's budget is not the host's.
            cap = MemoryCap(budget, max(0, reserved - grammar_bytes(opened.spec.vocab)))
        loaded = Model(opened, tokenizer, bundle.manifest.text, sequences, cap)
        # Graphs, engines and a GPU's KV cache load on first use, and a fault in one should stop the start.
        loaded.score([0])
        return loaded

    *preferred, last = [backend] if backend else bundle.manifest.default_backends
    for name, following in pairwise([*preferred, last]):
        try:
            return open_checked(name)
        except MoeEdgeError as error:
            logger.warning(f"The {name} back end cannot be used: {error}\nTrying {following} instead.")
        gc.collect()  # The GPU may not hold two at once.
    return open_checked(last)


def open_backend(
    bundle: Folder,
    backend: str,
    threads: int | None,
    context: int | None,
    memory: int | None,
    eager: bool,
    reserved: int = 0,
    kv_type: KvType | None = None,
    ranks: OtherRanks | None = None,
) -> Backend:
    """Opens the back end, without running the self-check."""
    if kv_type == "int8" and backend != "cpu":
        raise MoeEdgeError(
            f"The {backend} back end has no INT8 KV cache. Leave that out, or use --backend cpu."
        )
    longest = bundle.manifest.spec.max_positions
    longest = longest if backend in ("cpu", "cuda") else min(longest, MAX_CAPACITY)
    limits = MemoryLimits(choose_context(longest, context), context is None, memory, reserved, kv_type)
    try:
        return _open(bundle, backend, limits, threads, eager, ranks)
    except MemoryError:
        raise MoeEdgeError(
            f"{bundle.path} does not fit in memory. Set --memory, or a smaller context."
        ) from None


def _open(
    bundle: Folder,
    backend: str,
    limits: MemoryLimits,
    threads: int | None,
    eager: bool,
    ranks: OtherRanks | None,
) -> Backend:
    if backend == "cpu":
        from moeedge.backends.cpu.backend import CpuBackend

        return CpuBackend(bundle, limits, threads, ranks=ranks)
    if backend == "cuda":
        from moeedge.backends.cpu.worker import worker_for_gpu
        from moeedge.backends.cuda.driver import on_cuda

        return on_cuda(bundle, limits, partial(worker_for_gpu, bundle, threads), eager=eager)
    from moeedge.backends.engines.loading import on_onnxruntime, on_tensorrt

    return (
        on_tensorrt(bundle, limits, eager=eager)
        if backend == "tensorrt"
        else on_onnxruntime(bundle, limits, threads)
    )


def _load_reference(model: str, threads: int | None, context: int | None, sequences: int | None) -> Model:
    require_torch("The reference back end")
    from moeedge.backends.reference.backend import ReferenceBackend, dequantising
    from moeedge.model.checkpoint import Checkpoint

    rescored_rows = 0
    if sources.open_stored(model):
        folder = stages.as_quantised(model)
        rescored_rows = folder.manifest.rescored_rows
        spec, read = folder.manifest.spec, dequantising(folder.weight_reader())
        tokenizer, text = folder.read_tokenizer(), folder.manifest.text
    else:
        checkpoint = Checkpoint(sources.find_checkpoint(model)[0])
        spec, read = checkpoint.spec, checkpoint.read
        tokenizer, text = read_text_parts(checkpoint.files)
    backend = ReferenceBackend(
        spec,
        read,
        rescored_rows=rescored_rows,
        context=choose_context(spec.max_positions, context),
        threads=threads,
    )
    return Model(backend, tokenizer, text, sequences)


def check_threads(threads: int | None) -> None:
    if threads is not None:
        check_range("threads", threads, Integral, 1, MAX_THREADS)


def choose_context(longest: int, asked: int | None) -> int:
    if asked is None:
        return min(longest, DEFAULT_CONTEXT)
    check_range("context", asked, Integral, 2, longest)
    return asked
