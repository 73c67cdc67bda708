"""The gated delta rule, token by token."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, Index, Pointer, Value, Variable, fma, loop
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows
from moeedge.backends.cpu.kernels.maths import exp, sigmoid, softplus, sum_of_squares, zeros
from moeedge.backends.cpu.records import integer, pointer, record
from moeedge.model.spec import UNIT_EPS


def strip_width(isa: Isa) -> int:
    return 4 * isa.lanes


class DeltaRule(Kernel):
    """A task is a strip of one head's value channels, whose state stays in the core's cache."""

    batch = record(Batch)
    qkv = record(Rows)
    beta_decay = record(Rows)
    target = record(Rows)
    decay = pointer(F32)
    memory = integer()  # Where the matrices lie in the recurrent state, as [heads, strips, key_dim, strip].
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
        scratch[0] = zeros(lanes)
        for token in loop(segment.stop, start=segment.first):
            row, beta_decay = self.qkv.row(token), self.beta_decay.row(token)
            query = row + head // (self.heads // self.key_heads) * key_dim
            key, value = query + key_width, row + (2 * key_width + column)
            for vector in (query, key, value):
                (vector + self.qkv.stride).prefetch(key_dim)
            query_scale = 1.0 / emit.sqrt(sum_of_squares(isa, query, key_dim) + UNIT_EPS)
            key_scale = 1.0 / emit.sqrt(sum_of_squares(isa, key, key_dim) + UNIT_EPS)
            rate = self.decay[head] * softplus(beta_decay[self.heads + head] + self.decay[self.heads + head])
            decay = exp(0.0 - rate)
            predicted, output = Variable(zeros(lanes)), Variable(zeros(lanes))
            for channel in loop(key_dim):
                predicted.value = fma(state.load(channel * lanes, lanes), key[channel], predicted.value)
            _copy(isa, scratch, value, width)
            error = scratch.load(0, lanes) - predicted.value * (decay * key_scale)
            delta = error * (sigmoid(beta_decay[head]) * key_scale)
            for channel in loop(key_dim):
                updated = fma(delta, key[channel], state.load(channel * lanes, lanes) * decay)
                state[channel * lanes] = updated
                output.value = fma(updated, query[channel], output.value)
            scratch[0] = output.value * (query_scale / emit.sqrt(key_dim.to(F32)))
            _copy(isa, self.target.row(token) + column, scratch, width)


def _copy(isa: Isa, target: Pointer, source: Pointer, count: Value) -> None:
    for at, lanes in emit.vector_loop(count, isa.lanes):
        target[at] = source.load(at, lanes)
