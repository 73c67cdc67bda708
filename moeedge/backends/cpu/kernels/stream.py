"""A kernel that only reads memory, to measure the bandwidth."""

from __future__ import annotations

from moeedge.backends.cpu.emit import I32, Index, Pointer, Value, Variable, constant, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Kernel
from moeedge.backends.cpu.records import integer, pointer

TASK_WORDS = 1 << 20
_LINE_WORDS, _STEP_WORDS = 16, 64


class Stream(Kernel):
    data = pointer(I32)
    count = integer()
    streams = integer()  # Each thread interleaves this many streams. It is a power of two.
    ahead = integer()  # Words to prefetch ahead, or 0 to leave it to the processor.
    checksums = pointer(I32)  # One for each task, so that every word must really be read.

    def tasks(self, isa: Isa) -> Index:
        return self.count // TASK_WORDS

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        words = self.data + task * TASK_WORDS
        streams, ahead = self.streams, self.ahead
        length = constant(TASK_WORDS) // streams
        total = Variable(constant(0, I32, _LINE_WORDS))
        for at in loop(length, step=_STEP_WORDS):
            for stream in loop(streams):
                lines = [words + (stream * length + at + line) for line in range(0, _STEP_WORDS, _LINE_WORDS)]
                with when(ahead > 0):
                    for line in lines:
                        (line + ahead).prefetch()
                for line in lines:
                    total.value += line.load(0, _LINE_WORDS)
        self.checksums[task] = total.value.fold()
