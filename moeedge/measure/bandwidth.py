"""Measures the memory bandwidth of the CPU or the GPU, which limits decode speed."""

from __future__ import annotations

from functools import partial
from itertools import product
from time import perf_counter

import numpy as np

from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.isa import choose_isa
from moeedge.backends.cpu.kernels.stream import TASK_WORDS, Stream
from moeedge.backends.cpu.records import Arena
from moeedge.backends.cpu.threads import Threads
from moeedge.device.cuda import Cuda

_STREAMS = (1, 2, 4, 8)
_PREFETCH_WORDS = (0, 256, 512)


class BandwidthProbe:
    """The data is random, because a virtual machine may merge identical pages into one physical page."""

    def __init__(self, threads: int, mebibytes: int = 1024) -> None:
        self._words = np.random.default_rng(0).integers(1 << 32, size=mebibytes << 18, dtype=np.uint32)
        self._checksums = np.zeros(len(self._words) // TASK_WORDS, np.uint32)
        self._expected = self._words.sum(dtype=np.uint32)
        pool = Threads(load_kernels(choose_isa()), threads, scratch_floats=1)
        self._arena = Arena()
        pack = partial(
            self._arena.pack, Stream, data=self._words, count=len(self._words), checksums=self._checksums
        )
        self._patterns = [
            pool.link([(Stream, pack(streams=streams, ahead=ahead))])
            for streams, ahead in product(_STREAMS, _PREFETCH_WORDS)
        ]

    def measure(self, passes: int = 8) -> float:
        """Bytes per second over several passes, with the fastest access pattern."""
        fastest = min(range(len(self._patterns)), key=self._time)
        return self._words.nbytes * passes / sum(self._time(fastest) for _ in range(passes))

    def _time(self, pattern: int) -> float:
        self._checksums[:] = 0
        started = perf_counter()
        self._patterns[pattern]()
        seconds = perf_counter() - started
        assert self._checksums.sum(dtype=np.uint32) == self._expected
        return seconds


def gpu_bandwidth(mebibytes: int = 256, passes: int = 32) -> float:
    """Bytes read and written per second by a copy on the device. A copy needs no compiled kernel."""
    cuda = Cuda("cuda")
    shape = (mebibytes << 20,)
    source, target = (cuda.allocate(shape, np.dtype(np.uint8)) for _ in range(2))
    cuda.upload(source, np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    for count in (1, passes):  # The first round is a warm-up.
        cuda.wait()
        started = perf_counter()
        for _ in range(count):
            cuda.copy(target, source)
    cuda.wait()
    return 2 * source.nbytes * passes / (perf_counter() - started)
