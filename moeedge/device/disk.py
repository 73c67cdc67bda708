"""Linux's asynchronous reads. Handing a read to another thread can take longer than the read itself."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import struct
import sys
import weakref
from collections.abc import Callable
from itertools import count

import numpy as np
from numpy.typing import NDArray

# The system calls io_setup, io_destroy, io_submit and io_getevents, which the C library does not wrap.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
# `struct iocb` for a read: a tag, the file, the buffer's address and length, and the offset.
_REQUEST = struct.Struct("=Q12xIQQq16x")
_DEPTH = 64


class ReadQueue:
    def __init__(self) -> None:
        """Raises OSError if this system has no asynchronous reads."""
        if sys.platform != "linux" or platform.machine() not in _CALLS:
            raise OSError(errno.ENOSYS, "this system has no read queue")
        self._setup, self._destroy, self._submit, self._collect = _CALLS[platform.machine()]
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.argtypes, self._syscall.restype = [ctypes.c_long] * 6, ctypes.c_long
        self._request = ctypes.create_string_buffer(_REQUEST.size)
        self._requests = ctypes.pointer(self._request)
        self._tags = count(1)
        self._process = 0
        self._ensure_queue()

    def _ensure_queue(self) -> None:
        """Creates the kernel's queue, unless this process has one already.

        A forked process does not inherit the queue. There, reads that were under way count as empty.
        """
        if self._process == os.getpid():
            return
        context = ctypes.c_long()
        self._call(self._setup, _DEPTH, ctypes.addressof(context))
        self._process = os.getpid()
        self._context = context.value
        self._event = np.zeros(4, np.int64)
        self._buffers: dict[int, NDArray[np.uint8]] = {}  # A buffer must stay alive until its read ends.
        self._results: dict[int, int] = {}
        weakref.finalize(self, _destroy, self._syscall, self._destroy, self._context, self._buffers)

    def start(self, file: int, offset: int, buffer: NDArray[np.uint8]) -> Callable[[], int]:
        """Starts a read. The file may be closed while the read is under way.

        Returns a function that waits for the read and returns the number of bytes. Call it only once.
        """
        self._ensure_queue()
        while len(self._buffers) >= _DEPTH:
            self._wait()
        tag = next(self._tags)
        _REQUEST.pack_into(self._request, 0, tag, file, buffer.ctypes.data, len(buffer), offset)
        self._call(self._submit, self._context, 1, ctypes.addressof(self._requests))
        self._buffers[tag] = buffer

        def finish() -> int:
            self._ensure_queue()
            while tag in self._buffers:
                self._wait()
            if (result := self._results.pop(tag, 0)) < 0:
                raise OSError(-result, os.strerror(-result))
            return result

        return finish

    def _wait(self) -> None:
        """Waits for one read. Its event stays in the array until it is recorded, so Ctrl-C cannot lose it."""
        if not self._event[0]:
            with contextlib.suppress(InterruptedError):
                self._call(self._collect, self._context, 1, 1, self._event.ctypes.data)
        tag, _, result, _ = self._event.tolist()
        if tag in self._buffers:
            self._results[tag] = result
            del self._buffers[tag]
        self._event[0] = 0

    def _call(self, *words: int) -> None:
        if self._syscall(*words, *[0] * (6 - len(words))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _destroy(syscall: Callable[..., int], number: int, context: int, _buffers: object) -> None:
    """Destroys a queue. It waits for reads that are under way, and keeps `_buffers` alive until then."""
    syscall(number, context, 0, 0, 0, 0)
