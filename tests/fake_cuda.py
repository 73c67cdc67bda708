"""A strict stand-in for the CUDA driver, on host memory.

Work is only queued until something waits for the stream, so a missing wait reads stale data. Any use of
memory that is not allocated fails. Enums and structures are the real bindings' own.
"""

import collections
import ctypes
import threading

import numpy as np
from cuda.bindings import driver as real
from interpreter import interpret

OK = real.CUresult.CUDA_SUCCESS
STREAM, CONTEXT = 71, 5


class Driver:
    CUDA_MEMCPY2D, CUmemorytype = real.CUDA_MEMCPY2D, real.CUmemorytype
    CU_MEMHOSTREGISTER_DEVICEMAP = real.CU_MEMHOSTREGISTER_DEVICEMAP
    CUfunction_attribute = real.CUfunction_attribute
    CUstream_flags, CUstreamCaptureMode = real.CUstream_flags, real.CUstreamCaptureMode

    def __init__(self):
        self.calls = collections.Counter()
        self.blocks, self.graphs, self.limit = {}, {}, 1 << 40
        self.pinned = {}
        self.kernels, self.skipped = {}, None  # By cubin: its Triton function, and what was read from it.
        self.queue, self.captured = [], None
        self._captures = 0
        self._freed = []  # Kept, so that no address is ever handed out twice.
        self._thread = threading.local()

    def check(self, address, size):
        inside = (
            start <= address and address + size <= start + length
            for start, (length, _) in (self.blocks | self.pinned).items()
        )
        assert any(inside), "this memory is not allocated"
        return address

    def submit(self, stream, work):
        assert int(stream) == STREAM
        self._require_context()
        (self.queue if self.captured is None else self.captured).append(work)
        return (OK,)

    def _require_context(self):
        assert getattr(self._thread, "context", None) == CONTEXT, "this thread has no context"

    def cuInit(self, Flags):
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return OK, real.CUdevice(ordinal)

    def cuDevicePrimaryCtxRetain(self, dev):
        return OK, real.CUcontext(CONTEXT)

    def cuCtxSetCurrent(self, ctx):
        self._thread.context = int(ctx)
        return (OK,)

    def cuStreamCreate(self, Flags):
        self._require_context()
        return OK, real.CUstream(STREAM)

    def cuStreamDestroy(self, hStream):
        assert not self.queue
        return (OK,)

    def cuStreamSynchronize(self, hStream):
        assert self.captured is None, "a capture cannot wait"
        self.calls["wait"] += 1
        while self.queue:
            self.queue.pop(0)()
        return (OK,)

    def cuMemAlloc(self, bytesize):
        self._require_context()
        assert bytesize and self.captured is None
        if bytesize + sum(length for length, _ in self.blocks.values()) > self.limit:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        block = np.full(bytesize + 256, 0xFF, np.uint8)  # NaN, in any float type.
        address = block.ctypes.data + -block.ctypes.data % 256
        self.blocks[address] = bytesize, block
        return OK, real.CUdeviceptr(address)

    def cuMemHostRegister(self, p, bytesize, Flags):
        self._require_context()
        assert Flags == real.CU_MEMHOSTREGISTER_DEVICEMAP and p not in self.pinned
        self.pinned[p] = bytesize, None
        return (OK,)

    def cuMemHostGetDevicePointer(self, p, Flags):
        assert p in self.pinned and not Flags
        return OK, real.CUdeviceptr(p)

    def cuMemHostUnregister(self, p):
        del self.pinned[p]
        return (OK,)

    def cuMemGetInfo(self):
        self._require_context()
        return OK, 1 << 40, 1 << 40

    def cuMemFree(self, dptr):
        self._freed.append(self.blocks.pop(dptr))
        return (OK,)

    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        return self.submit(hStream, lambda: ctypes.memset(self.check(dstDevice, N), uc, N))

    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        self.calls["uploaded bytes"] += ByteCount
        staged = ctypes.string_at(srcHost, ByteCount)
        return self.submit(
            hStream, lambda: ctypes.memmove(self.check(dstDevice, ByteCount), staged, ByteCount)
        )

    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        self.calls["download"] += 1
        return self.submit(
            hStream, lambda: ctypes.memmove(dstHost, self.check(srcDevice, ByteCount), ByteCount)
        )

    def cuMemcpyDtoDAsync(self, dstDevice, srcDevice, ByteCount, hStream):
        self.calls["copied bytes"] += ByteCount
        to, at = (self.check(address, ByteCount) for address in (dstDevice, srcDevice))
        return self.submit(hStream, lambda: ctypes.memmove(to, at, ByteCount))

    def cuMemcpy2DAsync(self, pCopy, hStream):
        assert pCopy.srcMemoryType == pCopy.dstMemoryType == real.CUmemorytype.CU_MEMORYTYPE_DEVICE
        width = pCopy.WidthInBytes
        assert 0 < width <= min(pCopy.srcPitch, pCopy.dstPitch)
        self.calls["copied bytes"] += width * pCopy.Height
        rows = [
            (int(pCopy.dstDevice) + row * pCopy.dstPitch, int(pCopy.srcDevice) + row * pCopy.srcPitch)
            for row in range(pCopy.Height)
        ]
        return self.submit(
            hStream,
            lambda: [ctypes.memmove(self.check(to, width), self.check(at, width), width) for to, at in rows],
        )

    def cuModuleLoadData(self, image):
        self._require_context()
        return OK, self.kernels[image]

    def cuModuleUnload(self, hmod):
        assert not self.queue
        return (OK,)

    def cuModuleGetFunction(self, hmod, name):
        assert name == hmod[1].symbol.encode()
        return OK, {"module": hmod, "shared": 48 << 10}

    def cuFuncSetAttribute(self, hfunc, attrib, value):
        if attrib == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            hfunc["shared"] = value
        return (OK,)

    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        """Reads the arguments as the cubin's own list of parameters says, and interprets the kernel."""
        (kernel, cubin), grid = f["module"], (gridDimX, gridDimY, gridDimZ)
        assert (blockDimX, blockDimY, blockDimZ, extra) == (cubin.threads, 1, 1, 0)
        assert (
            cubin.shared_bytes == sharedMemBytes <= f["shared"] and min(grid) > 0 and max(grid[1:]) < 1 << 16
        )
        self.calls["launch"] += 1
        pointers = (ctypes.c_uint64 * len(cubin.parameters)).from_address(kernelParams)
        arguments = {
            name: int.from_bytes(ctypes.string_at(pointer, size), "little")
            for (name, size), pointer in zip(cubin.parameters, pointers, strict=True)
        }
        assert not arguments.pop(None, 0)

        def run():
            for name, kind in kernel.types:
                assert kind == "scalar" or self.check(arguments[name], 1)
            if kernel.function != self.skipped:
                interpret(kernel, arguments, grid)

        return self.submit(hStream, run)

    def cuStreamBeginCapture(self, hStream, mode):
        assert self.captured is None
        self.captured = []
        return (OK,)

    def cuStreamEndCapture(self, hStream):
        self.calls["capture"] += 1
        self._captures += 1
        graph, self.captured = self.captured, None
        return OK, graph

    def cuGraphInstantiate(self, hGraph, flags):
        assert hGraph
        self.graphs[self._captures] = list(hGraph)
        return OK, self._captures

    def cuGraphDestroy(self, hGraph):
        hGraph.clear()
        return (OK,)

    def cuGraphLaunch(self, hGraphExec, hStream):
        self.calls["replay"] += 1
        steps = self.graphs[hGraphExec]
        return self.submit(hStream, lambda: [step() for step in steps])

    def cuGraphExecDestroy(self, hGraphExec):
        del self.graphs[hGraphExec]
        return (OK,)
