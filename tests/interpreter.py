"""Running a plan's launches in Triton's interpreter, where the driver would run their cubins."""

import dataclasses
import functools

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.build import record_plan
from moeedge.backends.cuda.compiler import find_function
from moeedge.device.memory import HostMemory, Tensor, host_view
from moeedge.language_model import Model
from moeedge.store.folder import Folder

_patch_once = functools.cache(interpreter._patch_lang)


def _call(self, *arguments, **keywords):
    """Patches the language only once. Triton does it at every nested call, which takes most of its time."""
    _patch_once(self.fn)
    return self.rewrite()(*arguments, **keywords)


interpreter.InterpretedFunction.__call__ = _call
# Triton computes its checks for integer overflow even when, as here, it does not assert them.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


def interpret(kernel, arguments, grid):
    def passed(name, kind):
        if kind == "scalar":
            return arguments[name]
        assert arguments[name] % 16 == 0, "cubins are compiled for aligned addresses"
        return torch.from_numpy(host_view(Tensor(arguments[name], (1,), np.dtype(kind))))

    with np.errstate(all="ignore"):
        find_function(kernel)[grid](
            **{name: passed(name, kind) for name, kind in kernel.types}, **dict(kernel.constants)
        )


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

    def another_stream(self):
        return self.memory

    def bind(self, kernel, arguments):
        return functools.partial(interpret, self._kernels[kernel], arguments)

    def capture(self, enqueue):
        return enqueue


def interpreted(quantised, context=700):
    folder = Folder(quantised)
    plan = record_plan(folder.manifest)
    backend = CudaBackend(folder.manifest.spec, plan, folder.read_into, Interpreter(plan), context)
    return Model(backend, folder.read_tokenizer(), folder.manifest.text)
