"""The gated delta rule and Mamba-2's scan, token by token."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows
from moeedge.backends.cpu.kernels.maths import copy, exp, sigmoid, softplus, sum_of_squares, zeros
from moeedge.backends.cpu.records import integer, pointer, record
from moeedge.model.mixers import UNIT_EPS


def strip_width(isa: Isa) -> int:
    return 4 * isa.lanes


class Scan(Kernel):
    """A task is a strip of one head's value channels, whose state stays in the core's cache."""

    batch = record(Batch)
    qkv = record(Rows)
    rates = record(Rows)
    target = record(Rows)
    decay = pointer(F32)
    memory = integer()  # Where the matrices lie in the recurrent state, as [heads, strips, key_dim, strip].
    is_delta_rule = integer()
    key_heads = integer()
    heads = integer()
    key_dim = integer()
    value_dim = integer()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.segment_count * self.heads * emit.ceil_div(self.value_dim, strip_width(isa))

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        segment, task = self.batch.split(task)
        lanes = strip_width(isa)
        key_dim = self.key_dim
        strips = emit.ceil_div(self.value_dim, lanes)
        key_width = self.key_heads * key_dim
        head, start = task // strips, task % strips * lanes
        state = segment.recurrent_state + (self.memory + task * key_dim * lanes)
        column = head * self.value_dim + start
        width = emit.minimum(self.value_dim - start, lanes)
        time_step_at = self.heads * self.is_delta_rule + head
        scratch[0] = zeros(lanes)
        for token in loop(segment.stop, start=segment.first):
            row, rates = self.qkv.row(token), self.rates.row(token)
            query = row + head // (self.heads // self.key_heads) * key_dim
            key, value = query + key_width, row + (2 * key_width + column)
            for vector in (query, key, value):
                (vector + self.qkv.stride).prefetch(key_dim)
            time_step = softplus(rates[time_step_at] + self.decay[self.heads + head])
            decay = exp(0.0 - self.decay[head] * time_step)
            copy(isa, scratch, value, width)
            delta, output = Variable(scratch.load(0, lanes) * time_step), Variable(zeros(lanes))
            query_scale = Variable(emit.constant(1, F32))
            with when(self.is_delta_rule.equals(0)):
                output.value = scratch.load(0, lanes) * self.decay[2 * self.heads + head]
            with when(self.is_delta_rule > 0):
                query_scale.value = _inverse_length(isa, query, key_dim) / emit.sqrt(key_dim.to(F32))
                key_scale, predicted = _inverse_length(isa, key, key_dim), Variable(zeros(lanes))
                for channel in loop(key_dim):
                    predicted.value = fma(state.load(channel * lanes, lanes), key[channel], predicted.value)
                error = scratch.load(0, lanes) - predicted.value * (decay * key_scale)
                delta.value = error * (sigmoid(rates[head]) * key_scale)
            for channel in loop(key_dim):
                updated = fma(delta.value, key[channel], state.load(channel * lanes, lanes) * decay)
                state[channel * lanes] = updated
                output.value = fma(updated, query[channel], output.value)
            scratch[0] = output.value * query_scale.value
            copy(isa, self.target.row(token) + column, scratch, width)


def _inverse_length(isa: Isa, vector: Pointer, width: Value) -> Value:
    return 1.0 / emit.sqrt(sum_of_squares(isa, vector, width) + UNIT_EPS)
