"""Opening a bundle's graphs on either library."""

from __future__ import annotations

from moeedge.backends.engines.dispatcher import Dispatcher, Runner
from moeedge.backends.engines.index import Index, read_index
from moeedge.backends.engines.ort_runner import OrtRunner
from moeedge.backends.engines.paging import engine_needs, expert_pool
from moeedge.backends.engines.trt_build import engine_reader
from moeedge.backends.engines.trt_library import TensorRt
from moeedge.backends.engines.trt_runner import TrtRunner
from moeedge.backends.experts.budget import MemoryLimits, fit_budget
from moeedge.backends.experts.usage import memory_use
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.store.folder import Folder


def on_onnxruntime(bundle: Folder, limits: MemoryLimits, threads: int | None) -> Dispatcher:
    index = read_index(bundle)
    return _dispatch(bundle, index, OrtRunner(bundle, index, threads), limits)


def on_tensorrt(bundle: Folder, limits: MemoryLimits, *, eager: bool) -> Dispatcher:
    gpu = detect.require_gpu("tensorrt", "use --backend onnxruntime")
    target, index = bundle.manifest.target, read_index(bundle)
    library = (target if gpu.sm in target.sm else detect.detect_target()).engines
    assert library
    trt, cuda = TensorRt(library, (gpu.sm,), gpu.name), Cuda(library)
    runner = TrtRunner(trt, cuda, engine_reader(trt, bundle, index), gpu, eager=eager)
    return _dispatch(bundle, index, runner, limits)


def _dispatch(bundle: Folder, index: Index, runner: Runner, limits: MemoryLimits) -> Dispatcher:
    use = memory_use(runner.memory)
    needs = engine_needs(bundle, index, runner, use.taken_with(limits.reserved))
    context, pool_bytes, spare_bytes = fit_budget(needs, limits, use.free)
    dispatcher = Dispatcher(bundle, index, runner, context)
    dispatcher.spare_bytes = spare_bytes
    if pool_bytes is not None:
        dispatcher.pool = expert_pool(bundle, index, runner, dispatcher.expert_launches, pool_bytes)
    return dispatcher
