"""The threads that run a program."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from moeedge.backends.cpu.compiler import Library
from moeedge.backends.cpu.kernels.base import Kernel
from moeedge.backends.cpu.kernels.schedule import SPACING, STEPS_AHEAD, Step, StepList, WorkQueue
from moeedge.backends.cpu.records import Arena, Content, Packed, aligned_zeros
from moeedge.store.weights import round_up

Call = tuple[type[Kernel], Packed]

# Polls before a helper sleeps: a few milliseconds, which outlasts the sampling between two tokens.
_PATIENCE = 100_000


class Threads:
    def __init__(self, library: Library, count: int, scratch_floats: int) -> None:
        self._library, self._arena = library, Arena()
        scratch = aligned_zeros((count, round_up(scratch_floats, 1024)), np.float32)
        counters = aligned_zeros((count + 1, SPACING), np.int64, 8 * SPACING)
        queue = self._arena.pack(
            WorkQueue,
            threads=count,
            unfinished=counters[0],
            runs=counters[1:],
            scratch=scratch,
            scratch_stride=scratch.shape[1],
            yield_core=_yield_address(),
        )
        self._queue = queue.ctypes.data
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("lead"))
        self._count, self._helpers = count, list[_Helper]()
        self._start_helpers()
        weakref.finalize(self, _dismiss, self._helpers)

    def _start_helpers(self) -> None:
        self._process = os.getpid()
        self._helpers[:] = [
            _Helper(self._library, self._arena, self._queue, n) for n in range(1, self._count)
        ]

    def link(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that runs these kernels, in order. The caller keeps their arguments alive."""
        address = cache(self._library.address)
        steps: list[dict[str, Content]] = [
            {
                "count_tasks": address(f"{kind.__name__}.tasks"),
                "run_task": address(f"{kind.__name__}.run"),
                "arguments": packed,
            }
            for kind, packed in calls
        ]
        steps += [dict.fromkeys(Step.fields, 0)] * STEPS_AHEAD
        program = self._arena.pack(
            StepList, steps=self._arena.pack_array(Step, steps), length=len(calls)
        ).ctypes.data

        def run() -> None:
            if self._process != os.getpid():  # A forked process inherits no threads.
                self._start_helpers()
            for helper in self._helpers:
                helper.wanted.set()
            self._lead(self._queue, program)

        return run


class _Helper(threading.Thread):
    def __init__(self, library: Library, arena: Arena, queue: int, thread: int) -> None:
        super().__init__(name=f"moeedge-{thread}", daemon=True)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._assist, self._arguments = signature(library.address("assist")), (queue, thread, _PATIENCE)
        self._kept = library, arena
        self.wanted, self.dismissed = threading.Event(), False
        self.start()

    def run(self) -> None:
        while self.wanted.wait():
            self.wanted.clear()
            if self.dismissed:
                return
            self._assist(*self._arguments)


def _yield_address() -> int:
    function = (
        ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    )
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _dismiss(helpers: list[_Helper]) -> None:
    """At exit, helpers must be out of the machine code before it is unloaded."""
    for helper in helpers:
        helper.dismissed = True
        helper.wanted.set()
    for helper in helpers:
        if helper is not threading.current_thread():
            helper.join()
