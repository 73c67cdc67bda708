"""A strict stand-in for TensorRT, whose "engines" are graphs that ONNX Runtime runs.

It enforces the rules in TensorRT's headers. test_nvidia_bindings.py holds its names to the real ones.
"""

import enum
import json
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from moeedge.device.memory import Tensor, host_view

RTX_ONLY = {
    "REQUIRE_USER_ALLOCATION",
    "ComputeCapability",
    "DynamicShapesKernelSpecializationStrategy",
    "IRuntimeConfig",
    "create_runtime_config",
    "num_compute_capabilities",
    "set_compute_capability",
}


def make_tensorrt(driver, version, *, rtx):
    TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
    ExecutionContextAllocationStrategy = enum.Enum("Strategy", "USER_MANAGED")
    DynamicShapesKernelSpecializationStrategy = enum.Enum("Specialisation", "EAGER NONE")
    # Values differ by version.
    NetworkDefinitionCreationFlag = enum.IntEnum("Creation", {"STRONGLY_TYPED": 3})
    BuilderFlag = enum.Enum("BuilderFlag", "REQUIRE_USER_ALLOCATION TF32")
    ComputeCapability = enum.Enum("ComputeCapability", "SM86 SM89 SM120")

    class ILogger:
        Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR")

    class IOptimizationProfile:
        def __init__(self):
            self._ranges = {}

        def set_shape(self, input, min, opt, max):
            assert all(least <= usual <= most for least, usual, most in zip(min, opt, max, strict=True))
            self._ranges[input] = min, max

    class IBuilderConfig:
        __slots__ = ("_flags", "_profile", "max_aux_streams", "num_compute_capabilities")

        def __init__(self):
            self._flags = {BuilderFlag.TF32}

        def add_optimization_profile(self, profile):
            self._profile = profile

        def create_timing_cache(self, serialized_timing_cache):
            return object()

        def set_timing_cache(self, cache, ignore_mismatch):
            assert cache

        def set_flag(self, flag):
            self._flags.add(flag)

        def clear_flag(self, flag):
            self._flags.remove(flag)

        def set_compute_capability(self, compute_capability, index):
            assert rtx and index < self.num_compute_capabilities

    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, model):
            self._network.model = onnx.load(model)
            return True

    class Builder:
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags):
            assert flags == 8
            return SimpleNamespace()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def create_builder_config(self):
            return IBuilderConfig()

        def build_serialized_network(self, network, config):
            assert BuilderFlag.TF32 not in config._flags, "float32 products would be rounded"
            if network.model.graph.name == api.failing_graph:
                self._logger.log(ILogger.Severity.ERROR, "Error Code 10: no tactic fits")
                return None
            driver.calls["build"] += 1
            assert set(config._profile._ranges) == {port.name for port in network.model.graph.input}
            header = {
                "version": version,
                "ranges": config._profile._ranges,
                "capturable": BuilderFlag.REQUIRE_USER_ALLOCATION in config._flags or not rtx,
            }
            return memoryview(json.dumps(header).encode() + b"\n" + network.model.SerializeToString())

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, serialized_engine):
            header, _, model = serialized_engine.partition(b"\n")
            assert json.loads(header)["version"] == version, "a stale engine was loaded"
            driver.calls["load"] += 1
            return ICudaEngine(self, json.loads(header), model)

    class IRuntimeConfig:
        __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return IOptimizationProfile()  # Any object that can be weakly held.

        def set_runtime_cache(self, cache):
            self._cache = weakref.ref(cache)

    class ICudaEngine:
        def __init__(self, runtime, header, model):
            options = onnxruntime.SessionOptions()
            options.use_per_session_threads = False
            options.add_session_config_entry("session.disable_quant_qdq", "1")  # TensorRT has no INT8 inputs.
            self._runtime, self._header = weakref.ref(runtime), header
            self._session = onnxruntime.InferenceSession(model, options)
            self._outputs = [port.name for port in self._session.get_outputs()]
            types = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(int32)": "i4"}
            ports = [*self._session.get_inputs(), *self._session.get_outputs()]
            self._types = {port.name: np.dtype(types[port.type]) for port in ports}

        def get_tensor_mode(self, name):
            assert name in self._types
            return TensorIOMode.OUTPUT if name in self._outputs else TensorIOMode.INPUT

        def create_runtime_config(self):
            assert rtx
            return IRuntimeConfig()

        def create_execution_context(self, strategy):
            if isinstance(strategy, IRuntimeConfig):
                assert strategy._cache()
                strategy = strategy._strategy
            assert strategy == ExecutionContextAllocationStrategy.USER_MANAGED
            return IExecutionContext(self)

    class IExecutionContext:
        def __init__(self, engine):
            self._engine, self._shapes, self._addresses = weakref.ref(engine), {}, {}
            self._scratch, self._changes, self._warmed_at = None, 0, None

        def set_input_shape(self, name, shape):
            self._shapes[name], self._changes = tuple(shape), self._changes + 1
            least, most = self._engine()._header["ranges"][name]
            return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

        def set_tensor_address(self, name, memory):
            self._addresses[name], self._changes = memory, self._changes + 1
            return memory % 256 == 0

        def update_device_memory_size_for_shapes(self):
            assert set(self._shapes) == set(self._engine()._header["ranges"])
            # So that long prompts outgrow the buffer.
            return max(shape[0] for shape in self._shapes.values()) << 16

        def set_device_memory(self, memory, size):
            self._scratch, self._changes = (memory, size), self._changes + 1

        def execute_async_v3(self, stream_handle):
            engine, capturing, changes = self._engine(), driver.captured is not None, self._changes
            assert set(self._addresses) == set(engine._types)
            assert self._scratch[1] >= self.update_device_memory_size_for_shapes()
            assert not capturing or (self._warmed_at == changes and engine._header["capturable"])
            self._warmed_at = changes
            driver.calls["enqueue"] += 1
            shapes, addresses, scratch = dict(self._shapes), dict(self._addresses), self._scratch
            context, owner = weakref.ref(self), weakref.ref(engine)

            def run():
                assert context() and owner() and owner()._runtime(), "destroyed while it had work queued"
                assert not capturing or context()._changes == changes, "changed since it was captured"
                driver.check(*scratch)
                _execute(driver, owner(), shapes, addresses)

            driver.submit(stream_handle, run)
            return True

    found = {name: value for name, value in locals().items() if isinstance(value, type)}
    offered = {name: value for name, value in found.items() if rtx or name not in RTX_ONLY}
    api = SimpleNamespace(**offered, __version__=version, failing_graph=None)
    return api


def _execute(driver, engine, shapes, addresses):
    def view(name, shape):
        tensor = Tensor(addresses[name], shape, engine._types[name])
        driver.check(tensor.address, tensor.nbytes)
        return host_view(tensor)

    inputs = {name: view(name, shape) for name, shape in shapes.items()}
    taken = list(inputs.values())
    for name, result in zip(engine._outputs, engine._session.run(None, inputs), strict=True):
        target = view(name, result.shape)
        assert not any(np.may_share_memory(target, other) for other in taken), (
            f"{name} overlaps another tensor"
        )
        target[...] = result
        taken.append(target)
