"""Choosing each token's experts, and gathering the tokens of each expert."""

from __future__ import annotations

import math
from collections.abc import Iterator

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    fma,
    loop,
    select,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Dispatch, Kernel, Rows
from moeedge.backends.cpu.kernels.half_product import half_product
from moeedge.backends.cpu.kernels.maths import exponentiate, sigmoid
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.store.planes import PANEL


class Choices(Record):
    """The matrices that every token chose, and their gates, as [tokens, each]."""

    matrices = pointer(I64)
    gates = pointer(F32)
    each = integer()
    matrix_count = integer()

    def of_batch(self, batch: Batch) -> Iterator[Value]:
        """Yields the matrix of each of the batch's choices."""
        for choice in loop((batch.first + batch.count) * self.each, start=batch.first * self.each):
            yield self.matrices[choice]


class Route(Kernel):
    batch = record(Batch)
    source = record(Rows)
    eps = real()
    router = pointer(I16)
    depth = integer()
    routed = integer()
    top_k = integer()
    use_sigmoid = integer()
    logit_biases = pointer(F32)  # These are zeros where there are none.
    selection_biases = pointer(F32)
    renormalise = integer()
    sum_eps = real()
    scale = real()
    shared_gate = integer()
    groups = integer()
    kept_groups = integer()
    summed = integer()  # A group's score is the sum of this many of its best keys.
    choices = record(Choices)

    def tasks(self, isa: Isa) -> Index:
        return emit.ceil_div(self.batch.count, isa.tile)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        source = self.source
        routed = self.routed
        first = self.batch.first + task * isa.tile
        count = emit.minimum(self.batch.count - task * isa.tile, isa.tile)
        padded = emit.ceil_div(routed + self.shared_gate, PANEL) * PANEL
        for expert in loop(padded, step=PANEL):
            panel = self.router + expert * self.depth
            out = scratch + expert
            half_product(isa, source.row(first), source.stride, count, panel, self.depth, out, padded)
        for row in loop(count):
            scores = scratch + row * padded
            scale = source.inverse_rms(isa, first + row, self.eps)
            self._add_shared(first + row, select(self.shared_gate > 0, sigmoid(scores[routed] * scale), 1.0))
            for at, lanes in emit.vector_loop(routed, isa.lanes):
                scores[at] = fma(scores.load(at, lanes), scale, self.logit_biases.load(at, lanes))
            total = Variable(emit.constant(1, F32))
            with when(self.use_sigmoid.equals(0)):
                total.value = exponentiate(isa, scores, routed, padded)
            with when(self.use_sigmoid > 0):
                for at in loop(padded, step=isa.lanes):
                    scores[at] = sigmoid(scores.load(at, isa.lanes))
            self._top_k(isa, first + row, scores, scratch + isa.tile * padded, padded, total.value)

    def _add_shared(self, token: Value, gate: Value) -> None:
        choices = self.choices
        for rank in loop(choices.each, start=self.top_k):
            choices.matrices[token * choices.each + rank] = self.routed + rank - self.top_k
            choices.gates[token * choices.each + rank] = gate

    def _top_k(
        self, isa: Isa, token: Value, scores: Pointer, keys: Pointer, padded: Value, total: Value
    ) -> None:
        """An expert's probability is its score divided by `total`. `keys` is scratch memory."""
        each, routed = self.choices.each, self.routed
        chosen, gates = self.choices.matrices + token * each, self.choices.gates + token * each
        for at, width in emit.vector_loop(routed, isa.lanes):
            key = fma(self.selection_biases.load(at, width), total, scores.load(at, width))
            # A NaN ranks low, but above the experts already chosen, so no expert is chosen twice.
            keys[at] = emit.maximum(key, -1e30)
        for at in loop(padded, start=routed):
            keys[at] = -math.inf
        with when(self.kept_groups < self.groups):
            self._drop_groups(keys, keys + padded)
        chosen_sum = Variable(emit.constant(0, F32))
        lane_ids = emit.constant(range(isa.lanes), I32)
        for rank in loop(self.top_k):
            peaks = Variable(emit.constant(-math.inf, F32, isa.lanes))
            for at in loop(padded, step=isa.lanes):
                peaks.value = emit.maximum(keys.load(at, isa.lanes), peaks.value)
            peak = peaks.value.fold(emit.maximum)
            found = Variable((routed - 1).to(I32).splat(isa.lanes))
            for at in loop(padded, step=isa.lanes):
                earliest = emit.minimum(found.value, lane_ids + at.to(I32))
                found.value = select(keys.load(at, isa.lanes).equals(peak), earliest, found.value)
            expert = found.value.fold(emit.minimum).to(I64)
            chosen[rank], gates[rank] = expert, scores[expert]
            chosen_sum.value += scores[expert]
            keys[expert] = -math.inf
        divisor = select(self.renormalise > 0, fma(self.sum_eps, total, chosen_sum.value), total)
        for rank in loop(self.top_k):
            gates[rank] = gates[rank] / divisor * self.scale

    def _drop_groups(self, keys: Pointer, scores: Pointer) -> None:
        """Gives the lowest key to the experts outside the best groups. The first group wins a tie."""
        size = self.routed // self.groups
        for group in loop(self.groups):
            best, second = (Variable(emit.constant(-math.inf, F32)) for _ in range(2))
            for expert in loop((group + 1) * size, start=group * size):
                second.value = emit.maximum(second.value, emit.minimum(best.value, keys[expert]))
                best.value = emit.maximum(best.value, keys[expert])
            scores[group] = best.value + select(self.summed > 1, second.value, 0.0)
        for group in loop(self.groups):
            ahead = Variable(0)
            for other in loop(self.groups):
                with when(
                    select(other < group, scores[other] >= scores[group], scores[other] > scores[group])
                ):
                    ahead.value += 1
            with when(ahead.value >= self.kept_groups):
                for expert in loop((group + 1) * size, start=group * size):
                    keys[expert] = -math.inf


class Gather(Kernel):
    """Sorts a batch's choices into a dispatch, with a counting sort."""

    batch = record(Batch)
    choices = record(Choices)
    included = pointer(I8)  # For each matrix, whether its choices are taken.
    dispatch = record(Dispatch)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        dispatch, included = self.dispatch, self.included
        each, matrices = self.choices.each, self.choices.matrices
        first, stop = self.batch.first, self.batch.first + self.batch.count
        counts = scratch.view(I64)
        next_slots = counts + self.choices.matrix_count
        for matrix in loop(self.choices.matrix_count):
            counts[matrix] = 0
        for matrix in self.choices.of_batch(self.batch):
            counts[matrix] += included[matrix].to(I64)

        spans, tiles = Variable(0), Variable(0)
        for matrix in loop(self.choices.matrix_count):
            with when(counts[matrix] > 0):
                dispatch.span_starts[spans.value], next_slots[matrix] = tiles.value, tiles.value * isa.tile
                spans.value += 1
                for placed in loop(counts[matrix], step=isa.tile):
                    dispatch.tile_matrices[tiles.value] = matrix
                    dispatch.tile_counts[tiles.value] = emit.minimum(counts[matrix] - placed, isa.tile)
                    tiles.value += 1
        dispatch.span_starts[spans.value] = tiles.value
        dispatch.totals[0], dispatch.totals[1] = spans.value, tiles.value

        for token in loop(stop, start=first):
            for choice in loop((token + 1) * each, start=token * each):
                with when(included[matrices[choice]] > 0):
                    slot = next_slots[matrices[choice]]
                    next_slots[matrices[choice]] = slot + 1
                    dispatch.slot_tokens[slot], dispatch.slot_choices[slot] = token, choice
                    dispatch.slot_gates[slot] = self.choices.gates[choice]
