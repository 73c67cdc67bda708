"""The gated delta rule, token by token."""

from __future__ import annotations

from moeedge.backends.cpu.emit import (
    F32,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    float_intrinsic,
    fma,
    loop,
    minimum,
    spans,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows
from moeedge.backends.cpu.kernels.maths import exp, sigmoid, softplus, sum_of_squares, zeros
from moeedge.backends.cpu.records import integer, pointer, record
from moeedge.model.spec import UNIT_EPS


def strip_width(isa: Isa) -> int:
    return 4 * isa.lanes


class DeltaRule(Kernel):
    """A task is a strip of one head's value channels, whose memory stays in the core's cache."""

    batch = record(Batch)
    qkv = record(Rows)
    beta_decay = record(Rows)
    target = record(Rows)
    decay = pointer(F32)
    memory = integer()  # Where it lies in the state, as [heads, strips, key channels, strip].
    key_heads = integer()
    heads = integer()
    key_dim = integer()
    value_dim = integer()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.segment_count * self.heads * ceil_div(self.value_dim, strip_width(isa))

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        segment, task = self.batch.split(task)
        lanes, size = strip_width(isa), self.key_dim
        strips, keys = ceil_div(self.value_dim, lanes), self.key_heads * size
        head, start = task // strips, task % strips * lanes
        memory, column = (
            segment.recurrent_state + (self.memory + task * size * lanes),
            head * self.value_dim + start,
        )
        width = minimum(self.value_dim - start, lanes)
        scratch[0] = zeros(lanes)
        for token in loop(segment.stop, start=segment.first):
            row, beta_decay = self.qkv.row(token), self.beta_decay.row(token)
            query = row + head // (self.heads // self.key_heads) * size
            key, value = query + keys, row + (2 * keys + column)
            for upcoming in (query, key, value):
                (upcoming + self.qkv.stride).prefetch(size)
            query_scale, key_scale = (
                1.0 / float_intrinsic("sqrt", sum_of_squares(isa, each, size) + UNIT_EPS)
                for each in (query, key)
            )
            decay_rate = self.decay[head] * softplus(
                beta_decay[self.heads + head] + self.decay[self.heads + head]
            )
            kept, recalled, mixed = exp(0.0 - decay_rate), Variable(zeros(lanes)), Variable(zeros(lanes))
            for channel in loop(size):
                recalled.value = fma(memory.load(channel * lanes, lanes), key[channel], recalled.value)
            _copy(isa, scratch, value, width)
            missed = scratch.load(0, lanes) - recalled.value * (kept * key_scale)
            correction = missed * (sigmoid(beta_decay[head]) * key_scale)
            for channel in loop(size):
                memory[channel * lanes] = updated = fma(
                    correction, key[channel], memory.load(channel * lanes, lanes) * kept
                )
                mixed.value = fma(updated, query[channel], mixed.value)
            scratch[0] = mixed.value * (query_scale / float_intrinsic("sqrt", size.to(F32)))
            _copy(isa, self.target.row(token) + column, scratch, width)


def _copy(isa: Isa, target: Pointer, source: Pointer, count: Value) -> None:
    for at, lanes in spans(count, isa.lanes):
        target[at] = source.load(at, lanes)
