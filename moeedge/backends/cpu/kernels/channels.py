"""Kernels that change rows in place: RMS norms, gates and short convolutions."""

from __future__ import annotations

from typing import get_args

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, rms_norm
from moeedge.backends.cpu.kernels.maths import sigmoid, zeros
from moeedge.backends.cpu.records import integer, pointer, real, record
from moeedge.model.decoder import Activation

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
_CHANNELS = 512  # A task of `Convolve` has this many.


def _activate(x: Value, activation: Value) -> Value:
    result = Variable(x)
    with when(activation.equals(ACTIVATIONS.index("sigmoid"))):
        result.value = sigmoid(x)
    with when(activation.equals(ACTIVATIONS.index("silu"))):
        result.value = x * sigmoid(x)
    return result.value


class RmsNorm(Kernel):
    batch = record(Batch)
    rows = record(Rows)
    gains = pointer(F32)
    norm_width = integer()
    eps = real()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        for at in loop(self.rows.width, step=self.norm_width):
            rms_norm(isa, self.rows.row(self.batch.first + task) + at, self.norm_width, self.gains, self.eps)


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
        for at, lanes in emit.vector_loop(self.rows.width, 2 * isa.lanes):
            row[at] = row.load(at, lanes) * _activate(by.load(at, lanes), activation)


class Convolve(Kernel):
    batch = record(Batch)
    rows = record(Rows)
    taps = pointer(F32)  # [length + 1, channels]
    length = integer()
    history = integer()  # Where the last `length` inputs lie in the recurrent state.
    activation = integer()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.segment_count * emit.ceil_div(self.rows.width, _CHANNELS)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        segment, block = self.batch.split(task)
        width = self.rows.width
        start = block * _CHANNELS
        length = self.length
        activation = self.activation
        taps = self.taps + start
        history = segment.recurrent_state + (self.history + start)
        for token in loop(segment.stop, start=segment.first):
            row = self.rows.row(token) + start
            (row + self.rows.stride).prefetch(_CHANNELS)
            for at, lanes in emit.vector_loop(emit.minimum(width - start, _CHANNELS), 2 * isa.lanes):
                total = Variable(zeros(lanes))
                later = Variable(row.load(at, lanes))
                for back in loop(length):  # Each input takes the place of the one before it.
                    place = (length - 1 - back) * width + at
                    total.value = fma(later.value, taps.load(place + width, lanes), total.value)
                    history[place], later.value = later.value, history.load(place, lanes)
                row[at] = _activate(fma(later.value, taps.load(at, lanes), total.value), activation)
