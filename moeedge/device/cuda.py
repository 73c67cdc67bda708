"""One stream on the GPU, with its memory, kernels and CUDA graphs, through the driver's API."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.device.memory import Tensor
from moeedge.errors import MoeEdgeError, import_extra

_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Close other programs that use the GPU, or use a smaller model or context.",
    "CUDA_ERROR_INVALID_IMAGE": "The driver is probably too old for these kernels. Update it.",
    "CUDA_ERROR_NO_DEVICE": "Check CUDA_VISIBLE_DEVICES, or build for --target cpu.",
}
# A Jetson can refuse one large allocation although it has the memory. So we map large ones in pieces.
_LARGEST_ALLOCATION = 1 << 30
_PIECE_BYTES = 128 << 20
# Kernels that overlap all ask for one split between shared memory and L1, so that they can share an SM.
_SHARED_PERCENT, _SMALL_SHARED_BYTES = 50, 24 << 10


class Cuda:
    def __init__(self, extra: str) -> None:
        self._driver = driver = import_extra("cuda.bindings.driver", extra, "Running on a GPU")
        self._call(driver.cuInit, 0)
        self._device = self._call(driver.cuDeviceGet, 0)
        self._context = self._call(driver.cuDevicePrimaryCtxRetain, self._device)
        self.enter()
        # The default stream cannot be captured.
        self._stream = self._call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.stream = int(self._stream)
        self._allocated: dict[int, ExitStack] = {}  # For each address, the calls that free it.
        self._modules: list[Any] = []
        weakref.finalize(self, _release, driver, self._context, self._stream, self._allocated, self._modules)

    def enter(self) -> None:
        self._call(self._driver.cuCtxSetCurrent, self._context)

    def wait(self) -> None:
        self._call(self._driver.cuStreamSynchronize, self._stream)

    def free_bytes(self) -> int:
        return int(self._call(self._driver.cuMemGetInfo))

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        size = Tensor(0, shape, dtype).nbytes
        with ExitStack() as undo:
            if size > _LARGEST_ALLOCATION and self._maps_memory():
                address = self._map_pieces(size, undo)
            else:
                address = int(self._call(self._driver.cuMemAlloc, size))
                undo.callback(self._driver.cuMemFree, address)
            self._allocated[address] = undo.pop_all()
        self._call(self._driver.cuMemsetD8Async, address, 0, size, self._stream)
        return Tensor(address, shape, dtype)

    def pin(self, array: NDArray[np.uint8]) -> int:
        """Returns the address at which kernels reach this host memory. Uploads from it no longer wait."""
        driver, host = self._driver, array.ctypes.data
        self._call(driver.cuMemHostRegister, host, array.nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        self._allocated[host] = undo = ExitStack()
        undo.callback(lambda: driver.cuMemHostUnregister(array.ctypes.data))  # This keeps the array alive.
        return int(self._call(driver.cuMemHostGetDevicePointer, host, 0))

    def free(self, tensor: Tensor) -> None:
        self.wait()
        self._allocated.pop(tensor.address).close()

    def upload(self, tensor: Tensor, array: NDArray[Any]) -> Tensor:
        part = tensor.shaped(*array.shape)
        # The driver copies pageable memory before it returns, so `source` need not outlive this call.
        source = np.ascontiguousarray(array, tensor.dtype)
        self._call(
            self._driver.cuMemcpyHtoDAsync, part.address, source.ctypes.data, part.nbytes, self._stream
        )
        return part

    def download(self, tensor: Tensor) -> NDArray[Any]:
        array = np.empty(tensor.shape, tensor.dtype)
        self._call(
            self._driver.cuMemcpyDtoHAsync, array.ctypes.data, tensor.address, array.nbytes, self._stream
        )
        self.wait()
        return array

    def copy(self, target: Tensor, source: Tensor) -> None:
        self._call(
            self._driver.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, self._stream
        )

    def copy_positions(self, target: Tensor, start: int, source: Tensor, count: int) -> None:
        heads, _, channels = target.shape
        row = channels * target.dtype.itemsize
        copy = self._driver.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = self._driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch = source.address, source.shape[1] * row
        copy.dstDevice, copy.dstPitch = target.address + start * row, target.shape[1] * row
        copy.WidthInBytes, copy.Height = count * row, heads
        self._call(self._driver.cuMemcpy2DAsync, copy, self._stream)

    def load_function(self, cubin: bytes, symbol: str, shared_bytes: int, overlaps: bool) -> Any:
        driver, attributes = self._driver, self._driver.CUfunction_attribute
        self._modules.append(self._call(driver.cuModuleLoadData, cubin))
        function = self._call(driver.cuModuleGetFunction, self._modules[-1], symbol.encode())
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(driver.cuFuncSetAttribute, function, limit, shared_bytes)
        if overlaps and shared_bytes <= _SMALL_SHARED_BYTES:
            carve_out = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            self._call(driver.cuFuncSetAttribute, function, carve_out, _SHARED_PERCENT)
        return function

    def bind(
        self, function: Any, values: NDArray[np.uint64], threads: int, shared_bytes: int, overlaps: bool
    ) -> Callable[[tuple[int, ...]], None]:
        """Gives a function that queues the kernel on a grid. The driver reads a small value's low bytes."""
        pointers = np.arange(len(values), dtype=np.uint64) * 8 + np.uint64(values.ctypes.data)
        driver = self._driver

        @lru_cache(maxsize=1)
        def configure(grid: tuple[int, ...]) -> Any:
            config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
            config.sharedMemBytes, config.hStream = shared_bytes, self._stream
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
            return config

        def launch(grid: tuple[int, ...], _alive: object = (values, pointers)) -> None:
            arguments = pointers.ctypes.data, 0
            if overlaps:
                self._call(driver.cuLaunchKernelEx, configure(grid), function, *arguments)
            else:
                shape = *grid, threads, 1, 1, shared_bytes
                self._call(driver.cuLaunchKernel, function, *shape, self._stream, *arguments)

        return launch

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records what `enqueue` puts on the stream, without running it. Gives a function that replays it."""
        driver, call = self._driver, self._call
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(driver.cuStreamBeginCapture, self._stream, mode)
        try:
            enqueue()
        finally:
            graph = call(driver.cuStreamEndCapture, self._stream)
        executable = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)
        replay = partial(call, driver.cuGraphLaunch, executable, self._stream)
        weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def _maps_memory(self) -> bool:
        attribute = self._driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        return bool(self._call(self._driver.cuDeviceGetAttribute, attribute, self._device))

    def _map_pieces(self, size: int, undo: ExitStack) -> int:
        """Maps many small allocations into one range of addresses."""
        driver, call = self._driver, self._call
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = int(self._device)
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size += -size % call(driver.cuMemGetAllocationGranularity, properties, smallest)
        address = int(call(driver.cuMemAddressReserve, size, 0, 0, 0))
        undo.callback(driver.cuMemAddressFree, address, size)
        for offset in range(0, size, _PIECE_BYTES):
            length = min(_PIECE_BYTES, size - offset)
            piece = call(driver.cuMemCreate, length, properties, 0)
            undo.callback(driver.cuMemRelease, piece)
            call(driver.cuMemMap, address + offset, length, 0, piece, 0)
            undo.callback(driver.cuMemUnmap, address + offset, length)
        call(driver.cuMemSetAccess, address, size, [access], 1)
        return address

    @staticmethod
    def _call(function: Callable[..., Any], *arguments: object) -> Any:
        status, *results = function(*arguments)
        if status.value:
            remedy = _REMEDIES.get(status.name, "Run `moeedge doctor` to check the driver.")
            raise MoeEdgeError(f"CUDA's {function.__name__} failed with {status.name}. {remedy}")
        return results[0] if results else None


def _release(
    driver: Any, context: Any, stream: Any, allocated: dict[int, ExitStack], modules: list[Any]
) -> None:
    driver.cuCtxSetCurrent(context)
    driver.cuStreamSynchronize(stream)
    for undo in allocated.values():
        undo.close()
    for module in modules:
        driver.cuModuleUnload(module)
    driver.cuStreamDestroy(stream)
