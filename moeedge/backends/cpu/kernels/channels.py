"""Kernels that treat a row channel by channel: RMS norms, gates and short convolutions."""

from __future__ import annotations

from typing import get_args

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, rms_norm
from moeedge.backends.cpu.kernels.maths import copy, sigmoid
from moeedge.backends.cpu.records import integer, pointer, real, record
from moeedge.model.operations import Activation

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
    gain_count = integer()
    norm_width = integer()
    eps = real()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        row = self.rows.row(self.batch.first + task)
        for at in loop(self.rows.width, step=self.norm_width):
            rms_norm(isa, row + at, self.norm_width, self.gains + at % self.gain_count, self.eps)


class AddNormalised(Kernel):
    batch = record(Batch)
    branches = record(Rows)
    branch_count = integer()
    gains = pointer(F32)
    eps = real()
    scale = pointer(F32)
    target = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        token, width, scale = self.batch.first + task, self.target.width, self.scale[0]
        total, target = self.branches.row(token), self.target.row(token)
        for branch in loop(self.branch_count, start=1):
            other = self.branches.at(branch).row(token)
            for at, lanes in emit.vector_loop(width, isa.lanes):
                total[at] = total.load(at, lanes) + other.load(at, lanes)
        rms_norm(isa, total, width, self.gains, self.eps)
        for at, lanes in emit.vector_loop(width, isa.lanes):
            target[at] = (target.load(at, lanes) + total.load(at, lanes)) * scale


class JoinHeads(Kernel):
    """Each head of the target is that of the first rows, and then that of the second."""

    batch = record(Batch)
    parts = record(Rows)
    heads = integer()
    target = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        token, filled = self.batch.first + task, Variable(0)
        for head in loop(self.heads):
            for part in map(self.parts.at, range(2)):
                width = part.width // self.heads
                copy(isa, self.target.row(token) + filled.value, part.row(token) + head * width, width)
                filled.value += width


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
    biases = pointer(F32)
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
        taps, biases = self.taps + start, self.biases + start
        history = segment.recurrent_state + (self.history + start)
        for token in loop(segment.stop, start=segment.first):
            row = self.rows.row(token) + start
            (row + self.rows.stride).prefetch(_CHANNELS)
            for at, lanes in emit.vector_loop(emit.minimum(width - start, _CHANNELS), 2 * isa.lanes):
                total = Variable(biases.load(at, lanes))
                later = Variable(row.load(at, lanes))
                for back in loop(length):  # Each input takes the place of the one before it.
                    place = (length - 1 - back) * width + at
                    total.value = fma(later.value, taps.load(place + width, lanes), total.value)
                    history[place], later.value = later.value, history.load(place, lanes)
                row[at] = _activate(fma(later.value, taps.load(at, lanes), total.value), activation)
