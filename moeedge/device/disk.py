"""The context of Linux's asynchronous reads. Handing a read to a thread can take longer than the read."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import sys
import weakref
from collections.abc import Callable

# The system calls io_setup, io_destroy, io_submit and io_getevents, which the C library does not wrap.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}


class ReadQueue:
    def __init__(self, depth: int, buffers: object) -> None:
        """Raises OSError if this system has no such reads. The buffers outlive every read."""
        if sys.platform != "linux" or platform.machine() not in _CALLS:
            raise OSError(errno.ENOSYS, "this system has no read queue")
        setup, destroy, self.submit_number, self.collect_number = _CALLS[platform.machine()]
        self.syscall = syscall = ctypes.CDLL(None, use_errno=True).syscall
        syscall.argtypes, syscall.restype = [ctypes.c_long] * 3, ctypes.c_long
        context = ctypes.c_long()
        if syscall(setup, depth, ctypes.addressof(context)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.context = context.value
        weakref.finalize(self, _destroy, syscall, destroy, self.context, os.getpid(), buffers)


def _destroy(syscall: Callable[..., int], number: int, context: int, process: int, _buffers: object) -> None:
    """This waits for the reads that are under way. A forked process does not inherit the context."""
    if process == os.getpid():
        syscall(number, context, 0)
