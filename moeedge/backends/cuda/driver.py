"""Launching a bundle's cubins. This is the only part of the back end that needs a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.plan import CUBINS, PLAN, Architecture, Plan, cubin_file
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.errors import MoeEdgeError
from moeedge.store.folder import Folder


def on_cuda(bundle: Folder, context: int, *, eager: bool) -> CudaBackend:
    plan = msgspec.json.decode(bundle.read(PLAN), type=Plan)
    return CudaBackend(
        bundle.manifest.spec, plan, bundle.read_into, DriverLauncher(bundle, eager=eager), context
    )


class DriverLauncher:
    def __init__(self, bundle: Folder, *, eager: bool) -> None:
        gpu = detect.require_gpu("cuda", "build for --target cpu")
        self._cubins, self._eager = _architecture(bundle, gpu).cubins, eager
        self.description = f"cuda ({gpu.name}, SM {gpu.sm}, {'eager' if eager else 'CUDA graphs'})"
        self.memory = Cuda("cuda")
        self._functions: dict[str, Any] = {
            key: self.memory.load_function(
                bundle.read(cubin_file(gpu.sm, key)), cubin.symbol, cubin.shared_bytes
            )
            for key, cubin in self._cubins.items()
        }

    def bind(self, kernel: str, arguments: Mapping[str, int]) -> Callable[[tuple[int, ...]], None]:
        cubin = self._cubins[kernel]
        assert set(arguments) == {name for name, _ in cubin.parameters if name}
        values = np.array([arguments[name] if name else 0 for name, _ in cubin.parameters], np.uint64)
        return self.memory.bind(self._functions[kernel], values, cubin.threads, cubin.shared_bytes)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue if self._eager else self.memory.capture(enqueue)


def _architecture(bundle: Folder, gpu: detect.Gpu) -> Architecture:
    built = msgspec.json.decode(bundle.read(CUBINS), type=dict[int, Architecture])
    if gpu.sm not in built:
        raise MoeEdgeError(
            f"{bundle.path} has kernels for SM {'/'.join(map(str, built))}, and {gpu.name} is SM {gpu.sm}. "
            f"Build the quantised model again, for this machine's target: '{detect.detect_target().name}'."
        )
    if (needed := built[gpu.sm].cuda_major) > gpu.driver_cuda[0]:
        raise MoeEdgeError(
            f"These kernels need a driver for CUDA {needed}, and this one is for CUDA {gpu.driver_cuda[0]}. "
            "Update the NVIDIA driver or JetPack."
        )
    return built[gpu.sm]
