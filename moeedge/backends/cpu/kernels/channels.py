"""Work on rows in place, channel by channel."""

from __future__ import annotations

from typing import get_args

from moeedge.backends.cpu.emit import (
    F32,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    fma,
    loop,
    minimum,
    spans,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, normalise
from moeedge.backends.cpu.kernels.maths import sigmoid, zeros
from moeedge.backends.cpu.records import integer, pointer, real, record
from moeedge.model.decoder import Activation

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
_CHANNELS = 512  # In a task of `Convolve`.


def _activate(x: Value, activation: Value) -> Value:
    result = Variable(x)
    with when(activation.equals(ACTIVATIONS.index("sigmoid"))):
        result.value = sigmoid(x)
    with when(activation.equals(ACTIVATIONS.index("silu"))):
        result.value = x * sigmoid(x)
    return result.value


class Normalise(Kernel):
    batch = record(Batch)
    rows = record(Rows)
    gains = pointer(F32)
    run_width = integer()
    eps = real()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        for at in loop(self.rows.width, step=self.run_width):
            normalise(isa, self.rows.row(self.batch.first + task) + at, self.run_width, self.gains, self.eps)


class Gate(Kernel):
    batch = record(Batch)
    rows = record(Rows)
    by = record(Rows)
    activation = integer()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        row = self.rows.row(self.batch.first + task)
        by = self.by.row(self.batch.first + task)
        activation = self.activation
        for at, lanes in spans(self.rows.width, 2 * isa.lanes):
            row[at] = row.load(at, lanes) * _activate(by.load(at, lanes), activation)


class Convolve(Kernel):
    batch = record(Batch)
    rows = record(Rows)
    taps = pointer(F32)  # [length + 1, channels]
    length = integer()
    history = integer()  # Where the last `length` inputs lie in the state.
    activation = integer()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.segment_count * ceil_div(self.rows.width, _CHANNELS)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        segment, block = self.batch.split(task)
        width, start, length, activation = self.rows.width, block * _CHANNELS, self.length, self.activation
        taps, history = self.taps + start, segment.recurrent_state + (self.history + start)
        for token in loop(segment.stop, start=segment.first):
            row = self.rows.row(token) + start
            (row + self.rows.stride).prefetch(_CHANNELS)
            for at, lanes in spans(minimum(width - start, _CHANNELS), 2 * isa.lanes):
                total, later = Variable(zeros(lanes)), Variable(row.load(at, lanes))
                for back in loop(length):  # Each input takes the place of the one before it.
                    place = (length - 1 - back) * width + at
                    total.value = fma(later.value, taps.load(place + width, lanes), total.value)
                    history[place], later.value = later.value, history.load(place, lanes)
                row[at] = _activate(fma(later.value, taps.load(at, lanes), total.value), activation)
