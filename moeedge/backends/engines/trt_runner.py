"""The dispatcher's graphs on TensorRT, with a CUDA graph for each launch that is reused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moeedge.backends.engines.dispatcher import Launch
from moeedge.backends.engines.paging import GRAPH_BYTES
from moeedge.backends.engines.trt_library import TensorRt
from moeedge.device.cuda import Cuda
from moeedge.device.detect import Gpu, describe_platform
from moeedge.device.memory import Tensor
from moeedge.store.weights import round_up

_SCRATCH_STEP = 16 << 20
_REMEDY = "Try --eager, or --backend onnxruntime, and report the fault."


class TrtRunner:
    graph_bytes = GRAPH_BYTES

    def __init__(
        self, trt: TensorRt, cuda: Cuda, read_engine: Callable[[str], bytes], gpu: Gpu, *, eager: bool
    ) -> None:
        self.memory = cuda
        self._trt = trt
        self._read_engine = read_engine
        self._eager = eager
        mode = "eager" if eager else "CUDA graphs"
        self.description = f"{trt.stamp.library} {trt.stamp.version} ({gpu.name}, {mode})"
        self.platform = describe_platform(gpu)
        self._runtime = trt.api.Runtime(trt.logger)
        self._engines: dict[str, Any] = {}
        self._shared_contexts: dict[str, Any] = {}
        self._kernel_cache: Any = None
        self._configs: dict[tuple[str, bool], Any] = {}
        # Engines never run at once, so one buffer serves them all.
        self._scratch = cuda.allocate((_SCRATCH_STEP,), np.dtype(np.uint8))

    def prepare(self, graph: str, tensors: Mapping[str, Tensor], *, reused: bool) -> Launch:
        # A captured graph refers to its context's state, so nothing else may use that context.
        context = self._shared_contexts.get(graph) if not reused else None
        context = context or self._new_context(graph, one_shape=reused)
        if not reused:
            self._shared_contexts[graph] = context
        for name, tensor in tensors.items():
            is_input = self._engines[graph].get_tensor_mode(name) == self._trt.api.TensorIOMode.INPUT
            shaped = not is_input or context.set_input_shape(name, tensor.shape)
            bound = shaped and context.set_tensor_address(name, tensor.address)
            self._check(bound, f"bind {name} of {graph}")
        self._reserve(context.update_device_memory_size_for_shapes())
        scratch: Tensor | None = None
        replay: Launch | None = None

        def enqueue() -> None:
            self._check(context.execute_async_v3(self.memory.stream), f"run {graph}")

        def launch() -> None:
            nonlocal scratch, replay
            if scratch is not self._scratch:  # This is the first call, or the buffer has moved since.
                scratch, replay = self._scratch, None
                context.set_device_memory(scratch.address, scratch.nbytes)
            if replay:
                return replay()
            enqueue()  # It is also the warm-up that capture needs.
            if reused and not self._eager:
                replay = self.memory.capture(enqueue)

        return launch

    def load(self, graph: str) -> None:
        if graph not in self._engines:
            engine = self._runtime.deserialize_cuda_engine(self._read_engine(graph))
            self._engines[graph] = self._check(engine, f"load {graph}")

    def unload(self, graph: str) -> None:
        """Contexts must be freed before their engine."""
        self._shared_contexts.pop(graph, None)
        for one_shape in (False, True):
            self._configs.pop((graph, one_shape), None)
        self._engines.pop(graph, None)

    def _new_context(self, graph: str, *, one_shape: bool) -> Any:
        api = self._trt.api
        self.load(graph)
        engine = self._engines[graph]
        managed = api.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._trt.is_rtx and (graph, one_shape) not in self._configs:
            # TensorRT-RTX compiles its kernels now. Experts are alike, so they share them.
            config = self._configs[graph, one_shape] = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(managed)
            kinds = api.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = kinds.EAGER if one_shape else kinds.NONE
            self._kernel_cache = self._kernel_cache or config.create_runtime_cache()
            config.set_runtime_cache(self._kernel_cache)
        context = engine.create_execution_context(self._configs.get((graph, one_shape), managed))
        return self._check(context, f"start {graph}")

    def _reserve(self, size: int) -> None:
        if size > self._scratch.nbytes:
            old = self._scratch
            grown = round_up(size * 5 // 4, _SCRATCH_STEP)
            self._scratch = self.memory.allocate((grown,), np.dtype(np.uint8))
            self.memory.free(old)

    def _check(self, result: Any, what: str) -> Any:
        if result is None or result is False:
            raise self._trt.failure(what, _REMEDY)
        return result
