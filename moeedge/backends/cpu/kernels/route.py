"""Choosing each token's experts, and gathering the tokens of each expert."""

from __future__ import annotations

import math

from moeedge.backends.cpu.emit import (
    F32,
    I16,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    select,
    spans,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Dispatch, Kernel, Rows
from moeedge.backends.cpu.kernels.half_product import half_product
from moeedge.backends.cpu.kernels.maths import exponentiate, sigmoid
from moeedge.backends.cpu.layout import HALF_PANEL
from moeedge.backends.cpu.records import Record, integer, pointer, real, record


class Choices(Record):
    """[tokens, each]: the matrices that every token goes to, and their gates."""

    matrices = pointer(I64)
    gates = pointer(F32)
    each = integer()
    among = integer()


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
    choices = record(Choices)

    def tasks(self, isa: Isa) -> Index:
        return ceil_div(self.batch.count, isa.tile)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        source, routed, first = self.source, self.routed, self.batch.first + task * isa.tile
        count = minimum(self.batch.count - task * isa.tile, isa.tile)
        padded = ceil_div(routed + self.shared_gate, HALF_PANEL) * HALF_PANEL
        for expert in loop(padded, step=HALF_PANEL):
            panel, scores = self.router + expert * self.depth, scratch + expert
            half_product(
                isa, False, source.row(first), source.stride, count, panel, self.depth, scores, padded
            )
        for row in loop(count):
            scores, scale = scratch + row * padded, source.inverse_rms(isa, first + row, self.eps)
            self._add_shared(first + row, select(self.shared_gate > 0, sigmoid(scores[routed] * scale), 1.0))
            for at, lanes in spans(routed, isa.lanes):
                scores[at] = fma(scores.load(at, lanes), scale, self.logit_biases.load(at, lanes))
            total = Variable(constant(1, F32))
            with when(self.use_sigmoid.equals(0)):
                total.value = exponentiate(isa, scores, routed, padded)
            with when(self.use_sigmoid > 0):
                for at in loop(padded, step=isa.lanes):
                    scores[at] = sigmoid(scores.load(at, isa.lanes))
            self._choose(isa, first + row, scores, scratch + isa.tile * padded, padded, total.value)

    def _add_shared(self, token: Value, gate: Value) -> None:
        choices = self.choices
        for rank in loop(choices.each, start=self.top_k):
            choices.matrices[token * choices.each + rank] = self.routed + rank - self.top_k
            choices.gates[token * choices.each + rank] = gate

    def _choose(
        self, isa: Isa, token: Value, scores: Pointer, keys: Pointer, padded: Value, total: Value
    ) -> None:
        each, routed = self.choices.each, self.routed
        chosen, gates = self.choices.matrices + token * each, self.choices.gates + token * each
        for at, width in spans(routed, isa.lanes):
            key = fma(self.selection_biases.load(at, width), total, scores.load(at, width))
            # A NaN ranks low but above the taken, so the choices are always distinct experts.
            keys[at] = maximum(key, -1e30)
        for at in loop(padded, start=routed):
            keys[at] = -math.inf
        kept, lanes = Variable(constant(0, F32)), constant(range(isa.lanes), I32)
        for rank in loop(self.top_k):
            peaks = Variable(constant(-math.inf, F32, isa.lanes))
            for at in loop(padded, step=isa.lanes):
                peaks.value = maximum(keys.load(at, isa.lanes), peaks.value)
            peak, found = peaks.value.fold(maximum), Variable((routed - 1).to(I32).splat(isa.lanes))
            for at in loop(padded, step=isa.lanes):
                earliest = minimum(found.value, lanes + at.to(I32))
                found.value = select(keys.load(at, isa.lanes).equals(peak), earliest, found.value)
            expert = found.value.fold(minimum).to(I64)
            chosen[rank], gates[rank] = expert, scores[expert]
            kept.value += scores[expert]
            keys[expert] = -math.inf
        divisor = select(self.renormalise > 0, fma(self.sum_eps, total, kept.value), total)
        for rank in loop(self.top_k):
            gates[rank] = gates[rank] / divisor * self.scale


class Gather(Kernel):
    """Sorts a batch's choices into a dispatch, by counting."""

    batch = record(Batch)
    choices = record(Choices)
    dispatch = record(Dispatch)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        dispatch, each, matrices = self.dispatch, self.choices.each, self.choices.matrices
        first, stop = self.batch.first, self.batch.first + self.batch.count
        counts = scratch.view(I64)
        next_slots = counts + self.choices.among
        for matrix in loop(self.choices.among):
            counts[matrix] = 0
        for choice in loop(stop * each, start=first * each):
            counts[matrices[choice]] += 1

        segments, tiles = Variable(0), Variable(0)
        for matrix in loop(self.choices.among):
            with when(counts[matrix] > 0):
                dispatch.span_starts[segments.value], next_slots[matrix] = tiles.value, tiles.value * isa.tile
                segments.value += 1
                for placed in loop(counts[matrix], step=isa.tile):
                    dispatch.tile_matrices[tiles.value] = matrix
                    dispatch.tile_counts[tiles.value] = minimum(counts[matrix] - placed, isa.tile)
                    tiles.value += 1
        dispatch.span_starts[segments.value] = tiles.value
        dispatch.totals[0], dispatch.totals[1] = segments.value, tiles.value

        for token in loop(stop, start=first):
            for choice in loop((token + 1) * each, start=token * each):
                slot = next_slots[matrices[choice]]
                next_slots[matrices[choice]] = slot + 1
                dispatch.slot_tokens[slot], dispatch.slot_gates[slot] = token, self.choices.gates[choice]
