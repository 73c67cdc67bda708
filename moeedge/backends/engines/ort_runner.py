"""The dispatcher's graphs on ONNX Runtime."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import llvmlite.binding as llvm

from moeedge.backends import describe_threads
from moeedge.backends.engines.dispatcher import Launch
from moeedge.backends.engines.index import Index, checked_path
from moeedge.backends.engines.paging import GRAPH_BYTES
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.device.limits import default_threads
from moeedge.device.memory import HostMemory, Memory, Tensor
from moeedge.errors import MoeEdgeError, import_extra, install_line
from moeedge.store.folder import Folder

logger = logging.getLogger(__name__)

_CUDA = "CUDAExecutionProvider"
# On a GPU every session makes its own cuBLAS and cuDNN handles. This is an allowance, not a measurement.
_GPU_SESSION_BYTES = 16 << 20


def import_onnxruntime(task: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise the import starts reports to Microsoft.
    return import_extra("onnxruntime", "onnxruntime-gpu" if detect.find_gpu() else "onnxruntime", task)


class OrtRunner:
    """FP16 graphs are made for a GPU and run on one if they can. FP32 graphs run on the CPU."""

    _pool_size: ClassVar[int] = 0

    def __init__(self, bundle: Folder, index: Index, threads: int | None) -> None:
        self._ort = ort = import_onnxruntime("The onnxruntime back end")
        self._bundle, self._index = bundle, index
        self._sessions: dict[str, Any] = {}
        self._share_threads(threads)
        self._run_options = ort.RunOptions()
        # This turns off graph capture. If it is unset, a C++ exception takes a third of an expert's time.
        self._run_options.add_run_config_entry("gpu_graph_id", "-1")
        self.memory: Memory
        gpu = detect.find_gpu() if index.precision == "fp16" else None
        if gpu and _CUDA in ort.get_available_providers():
            self.memory = cuda = Cuda("onnxruntime-gpu")
            options = {
                "user_compute_stream": str(cuda.stream),
                "arena_extend_strategy": "kSameAsRequested",
                "use_tf32": "0",  # With TF32, routers and rotations would lose 13 bits of float32.
            }
            self._device, self._provider = "cuda", (_CUDA, options)
            self.platform = detect.describe_platform(gpu)
            self.graph_bytes = _GPU_SESSION_BYTES
            where = gpu.name
            self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        else:
            if index.precision == "fp16":
                remedy = install_line("onnxruntime-gpu") if gpu else "Build with --target cpu for more speed."
                logger.warning(f"These FP16 graphs are for a GPU, and will run on the CPU. {remedy}")
            self.memory = HostMemory()
            self._device, self._provider = "cpu", ("CPUExecutionProvider", {})
            self.platform = llvm.get_host_cpu_name()
            self.graph_bytes = GRAPH_BYTES
            where = f"CPU, {describe_threads(self._pool_size)}"
        self.description = f"onnxruntime {ort.__version__} ({where}, {index.precision})"

    def prepare(self, graph: str, tensors: Mapping[str, Tensor], *, reused: bool) -> Launch:
        self.load(graph)
        session = self._sessions[graph]
        inputs = self._index.graphs[graph].inputs
        binding = session.io_binding()

        def bind(names: Iterable[str]) -> None:
            for name in names:
                tensor = tensors[name]
                attach = binding.bind_input if name in inputs else binding.bind_output
                attach(name, self._device, 0, tensor.dtype.type, tensor.shape, tensor.address)

        run = partial(session.run_with_iobinding, binding, self._run_options)
        if self._device == "cpu":
            bind(tensors)
            return run
        bind(tensors.keys() - inputs)

        def bind_and_run() -> None:
            # An operator with no CUDA kernel runs on the CPU, and binding copies its input there at once.
            self.memory.wait()
            bind(inputs)
            run()

        return bind_and_run

    def load(self, graph: str) -> None:
        if graph not in self._sessions:
            self._sessions[graph] = self.open(graph, self.options())

    def unload(self, graph: str) -> None:
        self._sessions.pop(graph, None)

    def options(self) -> Any:
        options = self._ort.SessionOptions()
        options.use_per_session_threads = False
        # Hundreds of sessions would each keep the most memory that they had ever used.
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 3
        return options

    def open(self, graph: str, options: Any) -> Any:
        path = checked_path(self._bundle, self._index.graphs[graph])
        try:
            session = self._ort.InferenceSession(path, options, [self._provider], enable_fallback=False)
        except Exception as error:  # Its errors share no narrower class.
            raise MoeEdgeError(f"ONNX Runtime cannot load {path}: {error}. Run `moeedge doctor`.") from None
        checked_path(self._bundle, self._index.graphs[graph])  # The file may have changed meanwhile.
        if session.get_providers()[0] != self._provider[0]:
            raise MoeEdgeError(
                "ONNX Runtime could not start CUDA. Install the CUDA and cuDNN that it names above."
            )
        return session

    def _share_threads(self, threads: int | None) -> None:
        """One pool serves every session. Its size is set once in a process."""
        if not OrtRunner._pool_size:
            size = threads or default_threads()
            self._ort.set_global_thread_pool_sizes(size, 1)
            OrtRunner._pool_size = size
        elif threads not in (None, self._pool_size):
            raise MoeEdgeError(
                f"ONNX Runtime already has {describe_threads(self._pool_size)} in this process. "
                "Leave out `threads`, or start a new process."
            )
