"""Running a plan's launches in Triton's interpreter, where the driver would run their cubins."""

import functools

import numpy as np
import triton
from triton_language import interpret_programs

from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.build import record_plan
from moeedge.backends.cuda.compiler import find_function
from moeedge.device.memory import HostMemory, Tensor, host_view
from moeedge.language_model import Model
from moeedge.store.folder import Folder

_order = np.random.default_rng(0)


def interpret(kernel, arguments, grid):
    """The programs run in a new order each time. So a join that depends on their order gives other bits."""
    assert all(kind == "scalar" or arguments[name] % 16 == 0 for name, kind in kernel.types), (
        "cubins are compiled for aligned addresses"
    )
    programs = _order.permutation(list(np.ndindex(grid))).tolist()
    values = {name: (arguments[name], kind) for name, kind in kernel.types}
    interpret_programs(find_function(kernel), values, dict(kernel.constants), grid, programs)


class GuardedMemory(HostMemory):
    """Each buffer is followed by NaNs. A read past its end gives NaN, and a write past its end is noticed."""

    GUARD = 4096

    def __init__(self):
        super().__init__()
        self._guards = {}

    def allocate(self, shape, dtype):
        size = Tensor(0, shape, dtype).nbytes
        whole = super().allocate((size + self.GUARD,), np.dtype(np.uint8))
        self._guards[whole.address] = host_view(whole)[size:]
        self._guards[whole.address][:] = 0xFF
        return Tensor(whole.address, shape, dtype)

    def free(self, tensor):
        assert (self._guards.pop(tensor.address) == 0xFF).all(), "a kernel wrote past a buffer"
        super().free(tensor)

    def download(self, tensor):
        assert all((guard == 0xFF).all() for guard in self._guards.values()), "a kernel wrote past a buffer"
        return super().download(tensor)


class Interpreter:
    description = "cuda (Triton's interpreter)"
    platform = triton.__version__

    def __init__(self, plan):
        self.memory = GuardedMemory()
        self._kernels = plan.kernels

    def pin(self, array):
        return array.ctypes.data

    def another_stream(self):
        return self.memory

    def bind(self, kernel, arguments):
        return functools.partial(interpret, self._kernels[kernel], arguments)

    def capture(self, enqueue):
        return enqueue


def interpreted(quantised, context=700, multiprocessors=1):
    folder = Folder(quantised)
    plan = record_plan(folder.manifest, multiprocessors)
    backend = CudaBackend(
        folder.manifest.spec,
        plan,
        folder.read_into,
        Interpreter(plan),
        context,
        None,
        bool(folder.manifest.spec.mtp),
    )
    return Model(backend, folder.read_tokenizer(), folder.manifest.text)
