"""Opening a bundle's graphs on either library."""

from __future__ import annotations

from moeedge.backends.engines.dispatcher import Dispatcher
from moeedge.backends.engines.index import read_index
from moeedge.backends.engines.ort_runner import OrtRunner
from moeedge.backends.engines.trt_build import engine_reader
from moeedge.backends.engines.trt_library import TensorRt
from moeedge.backends.engines.trt_runner import TrtRunner
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.store.folder import Folder


def on_onnxruntime(bundle: Folder, context: int, threads: int | None) -> Dispatcher:
    index = read_index(bundle)
    return Dispatcher(bundle, index, OrtRunner(bundle, index, threads), context)


def on_tensorrt(bundle: Folder, context: int, *, eager: bool) -> Dispatcher:
    gpu = detect.require_gpu("tensorrt", "use --backend onnxruntime")
    target, index = bundle.manifest.target, read_index(bundle)
    library = (target if gpu.sm in target.sm else detect.detect_target()).engines
    assert library
    trt, cuda = TensorRt(library, (gpu.sm,), gpu.name), Cuda(library)
    runner = TrtRunner(trt, cuda, engine_reader(trt, bundle, index), gpu.name, eager=eager)
    return Dispatcher(bundle, index, runner, context)
