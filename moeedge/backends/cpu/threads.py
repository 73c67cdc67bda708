"""The threads that run a program."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from moeedge.backends.cpu.compiler import Library
from moeedge.backends.cpu.kernels.base import Kernel
from moeedge.backends.cpu.kernels.schedule import SPACING, STEPS_AHEAD, Step, StepList, WorkQueue
from moeedge.backends.cpu.records import Arena, Content, Packed, aligned_zeros
from moeedge.store.weights import round_up

Call = tuple[type[Kernel], Packed]

# A worker sleeps after this many polls. They take a few milliseconds, which is longer than sampling a token.
_MAX_POLLS = 100_000


class Threads:
    def __init__(self, library: Library, count: int, scratch_floats: int) -> None:
        self._library = library
        self._arena = Arena()
        scratch = aligned_zeros((count, round_up(scratch_floats, 1024)), np.float32)
        counters = aligned_zeros((count + 2, SPACING), np.int64, 8 * SPACING)
        queue = self._arena.pack(
            WorkQueue,
            threads=count,
            unfinished=counters[0],
            running=counters[1],
            ranges=counters[2:],
            scratch=scratch,
            scratch_stride=scratch.shape[1],
            yield_core=yield_address(),
        )
        self._queue = queue.ctypes.data
        self._run_main = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("run_main"))
        self._count = count
        self._workers: list[_Worker] = []
        self._start_workers()
        weakref.finalize(self, _stop_workers, self._workers)

    def _start_workers(self) -> None:
        self._process = os.getpid()
        numbers = range(1, self._count)
        self._workers[:] = [_Worker(self._library, self._arena, self._queue, number) for number in numbers]

    def link(self, calls: Sequence[Call]) -> Callable[[], None]:
        """Returns a function that runs these kernels in order. The caller keeps their arguments alive."""
        address = cache(self._library.address)
        steps: list[dict[str, Content]] = []
        for kernel, arguments in calls:
            tasks, run_task = address(f"{kernel.__name__}.tasks"), address(f"{kernel.__name__}.run")
            steps.append({"count_tasks": tasks, "run_task": run_task, "arguments": arguments})
        steps += [dict.fromkeys(Step.fields, 0)] * STEPS_AHEAD
        program = self._arena.pack(StepList, steps=self._arena.pack_array(Step, steps), length=len(calls))
        program_address = program.ctypes.data

        def run() -> None:
            if self._process != os.getpid():  # A forked process inherits no threads.
                self._start_workers()
            for worker in self._workers:
                worker.wake.set()
            self._run_main(self._queue, program_address)

        return run


class _Worker(threading.Thread):
    def __init__(self, library: Library, arena: Arena, queue: int, number: int) -> None:
        super().__init__(name=f"moeedge-{number}", daemon=True)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._work = partial(signature(library.address("run_worker")), queue, number, _MAX_POLLS)
        self._kept_alive = library, arena
        self.wake = threading.Event()
        self.stopping = False
        self.start()

    def run(self) -> None:
        while self.wake.wait():
            self.wake.clear()
            if self.stopping:
                return
            self._work()


def yield_address() -> int:
    on_windows = sys.platform == "win32"
    function = ctypes.CDLL("kernel32").SwitchToThread if on_windows else ctypes.CDLL(None).sched_yield
    return function_address(function)


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _stop_workers(workers: list[_Worker]) -> None:
    """At exit, the workers must leave the machine code before it is unloaded."""
    for worker in workers:
        worker.stopping = True
        worker.wake.set()
    for worker in workers:
        if worker is not threading.current_thread():
            worker.join()
