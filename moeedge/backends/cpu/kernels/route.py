"""Choosing each token's experts, and gathering the tokens of each expert."""

from __future__ import annotations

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
    loop,
    maximum,
    minimum,
    select,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Plan, Rows
from moeedge.backends.cpu.kernels.half_product import half_product
from moeedge.backends.cpu.kernels.maths import exponentiate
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
    renormalise = integer()
    choices = record(Choices)

    def tasks(self, isa: Isa) -> Index:
        return ceil_div(self.batch.count, isa.tile)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        source, experts = self.source, self.choices.among
        first, count = (
            self.batch.first + task * isa.tile,
            minimum(self.batch.count - task * isa.tile, isa.tile),
        )
        padded = ceil_div(experts, HALF_PANEL) * HALF_PANEL
        for expert in loop(experts, step=HALF_PANEL):
            panel, scores = self.router + expert * self.depth, scratch + expert
            half_product(
                isa, False, source.row(first), source.stride, count, panel, self.depth, scores, padded
            )
        for row in loop(count):
            scores, scale = scratch + row * padded, source.inverse_rms(isa, first + row, self.eps)
            for at in loop(padded, step=HALF_PANEL):
                scores[at] = scores.load(at, HALF_PANEL) * scale
            self._choose(isa, first + row, scores, padded, exponentiate(isa, scores, experts, padded))

    def _choose(self, isa: Isa, token: Value, weights: Pointer, padded: Value, total: Value) -> None:
        each, last = self.choices.each, self.choices.among - 1
        chosen, gates = self.choices.matrices + token * each, self.choices.gates + token * each
        kept, lanes = Variable(constant(0, F32)), constant(range(isa.lanes), I32)
        for rank in loop(each):
            peaks = Variable(constant(-1, F32, isa.lanes))
            for at in loop(padded, step=isa.lanes):
                peaks.value = maximum(weights.load(at, isa.lanes), peaks.value)
            # A NaN matches nothing and leaves the last expert, so the index is always safe.
            peak, found = peaks.value.fold(maximum), Variable(last.to(I32).splat(isa.lanes))
            for at in loop(padded, step=isa.lanes):
                earliest = minimum(found.value, lanes + at.to(I32))
                found.value = select(weights.load(at, isa.lanes).equals(peak), earliest, found.value)
            expert = found.value.fold(minimum).to(I64)
            chosen[rank], gates[rank] = expert, weights[expert]
            kept.value += weights[expert]
            weights[expert] = -1.0
        divisor = select(self.renormalise > 0, kept.value, total)
        for rank in loop(each):
            gates[rank] = gates[rank] / divisor


class Gather(Kernel):
    """Sorts a batch's choices into a plan, by counting."""

    batch = record(Batch)
    choices = record(Choices)
    plan = record(Plan)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        plan, each, matrices = self.plan, self.choices.each, self.choices.matrices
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
                plan.segment_starts[segments.value], next_slots[matrix] = tiles.value, tiles.value * isa.tile
                segments.value += 1
                for placed in loop(counts[matrix], step=isa.tile):
                    plan.tile_matrices[tiles.value] = matrix
                    plan.tile_counts[tiles.value] = minimum(counts[matrix] - placed, isa.tile)
                    tiles.value += 1
        plan.segment_starts[segments.value] = tiles.value
        plan.totals[0], plan.totals[1] = segments.value, tiles.value

        for token in loop(stop, start=first):
            for choice in loop((token + 1) * each, start=token * each):
                slot = next_slots[matrices[choice]]
                next_slots[matrices[choice]] = slot + 1
                plan.slot_tokens[slot], plan.slot_gates[slot] = token, self.choices.gates[choice]
