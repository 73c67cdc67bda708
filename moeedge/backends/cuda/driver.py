"""Launching a bundle's cubins. This is the only part of the back end that needs a GPU."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.paging import DeviceSlots
from moeedge.backends.cuda.plan import CUBINS, PLAN, Architecture, Plan, cubin_file
from moeedge.backends.cuda.runner import Launcher, PlanRunner
from moeedge.backends.cuda.split import SplitBackend
from moeedge.backends.cuda.version1 import Version1Backend
from moeedge.backends.experts.budget import FREE_SHARE, MemoryLimits, fit_budget
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import OpenWorker
from moeedge.backends.experts.pool import READERS
from moeedge.backends.experts.usage import memory_use
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.device.limits import free_memory
from moeedge.errors import MoeEdgeError
from moeedge.store.folder import Folder
from moeedge.store.layout import WeightEntry
from moeedge.store.migration import CUDA_WEIGHTS

logger = logging.getLogger(__name__)


def on_cuda(
    bundle: Folder, limits: MemoryLimits, open_worker: OpenWorker | None, *, eager: bool
) -> PlanRunner:
    plan = msgspec.json.decode(bundle.read(PLAN), type=Plan)
    return open_plan(bundle, plan, DriverLauncher(bundle, eager=eager), limits, open_worker)


def open_plan(
    bundle: Folder,
    plan: Plan,
    launcher: Launcher,
    limits: MemoryLimits,
    open_worker: OpenWorker | None = None,
) -> PlanRunner:
    """With no worker, experts that do not fit are copied to the GPU as tokens need them."""
    spec = bundle.manifest.spec
    files = LayerFiles(bundle.manifest)
    if CUDA_WEIGHTS in bundle.manifest.files:  # This plan's kernels read files of their own.
        entries = msgspec.json.decode(bundle.read(CUDA_WEIGHTS), type=dict[str, WeightEntry])
        files = LayerFiles(bundle.manifest, entries, "cuda")
    use = memory_use(launcher.memory)
    states = plan.states(spec)
    buffers = [each for name, each in plan.buffers.items() if name not in states and not each.file]
    working = sum(each.nbytes for each in buffers if not each.per_position)
    if not use.discrete:  # On a Jetson, the experts that pass through the host count too.
        working += READERS * max(size for layer in files.sizes for size in [0, *layer])
    cos_sin = sum(each.nbytes for each in buffers if each.per_position)
    needs = files.needs(use.taken_with(limits.reserved) + working, states, cos_sin)
    context, pool_bytes, spare_bytes = allocation = fit_budget(needs, limits, use.free)
    runner = Version1Backend if plan.version == 1 else CudaBackend
    common = spec, plan, bundle.read_into, launcher, context
    backend: PlanRunner
    if pool_bytes is None:
        backend = runner(*common, None, files.has_room_for_mtp(allocation))
    elif use.discrete and open_worker and "split batch" in plan.programs:
        staging = max(map(sum, files.sizes)) // 2  # A prompt streams up to half of a layer's experts.
        slots = DeviceSlots(bundle, plan, files, pool_bytes, launcher.another_stream(), staging)
        backend = SplitBackend(*common, slots, open_worker)
    else:
        on_host = use.discrete and needs.all_experts < FREE_SHARE * free_memory()
        logger.info(f"The other experts will be copied from {'host memory' if on_host else 'the disk'}.")
        if use.discrete and open_worker:
            logger.warning(
                f"Computing them on the CPU should be faster. For that, build {bundle.path} again."
            )
        slots = DeviceSlots(bundle, plan, files, pool_bytes, launcher.another_stream())
        backend = runner(*common, slots)
        backend.pool = slots.paged(on_host=on_host)
    backend.spare_bytes = spare_bytes
    return backend


class DriverLauncher:
    def __init__(self, bundle: Folder, *, eager: bool) -> None:
        gpu = detect.require_gpu("cuda", "build for --target cpu")
        self._cubins = _architecture(bundle, gpu).cubins
        self._eager = eager
        self.description = f"cuda ({gpu.name}, SM {gpu.sm}, {'eager' if eager else 'CUDA graphs'})"
        self.platform = detect.describe_platform(gpu)
        self.memory = Cuda("cuda")
        self._functions: dict[str, Any] = {
            key: self.memory.load_function(
                bundle.read(cubin_file(gpu.sm, key)), cubin.symbol, cubin.shared_bytes, cubin.overlaps
            )
            for key, cubin in self._cubins.items()
        }

    def pin(self, array: NDArray[np.uint8]) -> int:
        return self.memory.pin(array)

    def another_stream(self) -> Cuda:
        return Cuda("cuda")

    def bind(self, kernel: str, arguments: Mapping[str, int]) -> Callable[[tuple[int, ...]], None]:
        cubin = self._cubins[kernel]
        assert set(arguments) == {name for name, _ in cubin.parameters if name}
        values = np.array([arguments[name] if name else 0 for name, _ in cubin.parameters], np.uint64)
        return self.memory.bind(
            self._functions[kernel], values, cubin.threads, cubin.shared_bytes, cubin.overlaps
        )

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
