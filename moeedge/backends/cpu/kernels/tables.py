"""The INT8 tables: looking up embeddings, and rescoring the coarse head's best rows."""

from __future__ import annotations

import math

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I8, I32, I64, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows
from moeedge.backends.cpu.kernels.maths import sigmoid, zeros
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.store.head import CLASSES
from moeedge.store.weights import GROUP


class Table(Record):
    codes = pointer(I8)
    rows = integer()
    columns = integer()

    def row(self, index: Value) -> Pointer:
        return self.codes + index * self.columns

    def scale(self, index: Value) -> Value:
        return self.row(self.rows).view(F32)[index]


class Embed(Kernel):
    batch = record(Batch)
    tokens = pointer(I64)
    table = record(Table)
    scale = real()
    target = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        token = self.tokens[self.batch.first + task]
        target = self.target.row(self.batch.first + task)
        codes, scale = self.table.row(token), self.table.scale(token) * self.scale
        for at in loop(self.table.columns, step=GROUP):
            target[at] = codes.load(at, GROUP).to(F32) * scale


def _sort_key(x: Value) -> Value:
    """Returns an integer that sorts in the same order as the float."""
    bits = x.view(I32)
    return bits ^ bits.shift_signed(31) >> 1


class Shortlist(Kernel):
    """Finds the threshold of `store.head.shortlist` for each token, as a sort key."""

    batch = record(Batch)
    logits = record(Rows)
    thresholds = pointer(I32)
    count = integer()

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        logits = self.logits.row(task)
        vocab = self.logits.width
        maxima = scratch.view(I32)
        lanes = 4 * isa.lanes
        padded = emit.ceil_div(vocab, CLASSES) * CLASSES
        for index in loop(padded, start=vocab):
            logits[index] = -math.inf
        for at in loop(CLASSES, step=lanes):
            maxima[at] = _sort_key(logits.load(at, lanes))
        for index in loop(padded, start=CLASSES, step=lanes):
            best = maxima.load(index % CLASSES, lanes)
            maxima[index % CLASSES] = emit.maximum(best, _sort_key(logits.load(index, lanes)))

        threshold = Variable(emit.constant(-(1 << 31), I32))
        for bit in loop(32):  # A binary search, from the top bit down.
            trial = threshold.value + (emit.constant(1 << 31) >> bit).to(I32)
            reached = Variable(emit.constant(0, I32, lanes))
            for at in loop(CLASSES, step=lanes):
                reached.value -= (maxima.load(at, lanes) >= trial).to(I32)
            threshold.value = emit.select(reached.value.fold() >= self.count.to(I32), trial, threshold.value)
        self.thresholds[task] = threshold.value


class Rescore(Kernel):
    batch = record(Batch)
    source = record(Rows)
    eps = real()
    cap = real()  # The logits' soft cap, or 0.
    gains = pointer(F32)
    table = record(Table)
    logits = record(Rows)
    thresholds = pointer(I32)

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count * emit.ceil_div(self.table.rows, CLASSES)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        table = self.table
        parts = emit.ceil_div(self.table.rows, CLASSES)
        token, first = task // parts, task % parts * CLASSES
        logits = self.logits.row(token)
        threshold = self.thresholds[token]
        shortlist = scratch.view(I64)
        found = Variable(0)
        for start in loop(first + CLASSES, start=first, step=isa.lanes):
            with when(_sort_key(logits.load(start, isa.lanes)).fold(emit.maximum) >= threshold):
                for index in loop(emit.minimum(start + isa.lanes, table.rows), start=start):
                    shortlist[found.value] = index
                    found.value -= (_sort_key(logits[index]) >= threshold).to(I64)

        x, gains = self.source.row(token), self.gains
        scale = self.source.inverse_rms(isa, token, self.eps)
        lanes = 4 * isa.lanes
        for entry in loop(found.value):
            index = shortlist[entry]
            total = Variable(zeros(lanes))
            codes = table.row(index)
            table.row(shortlist[emit.minimum(entry + 3, found.value - 1)]).prefetch(table.columns)
            for at in loop(table.columns, step=lanes):
                weights = codes.load(at, lanes).to(F32)
                total.value = fma(weights, x.load(at, lanes) * gains.load(at, lanes), total.value)
            logits[index] = total.value.fold() * scale * table.scale(index)
        with when(self.cap > 0):
            cap = self.cap
            for at in loop(first + CLASSES, start=first, step=lanes):
                logits[at] = fma(sigmoid(logits.load(at, lanes) * (2.0 / cap)), 2.0 * cap, 0.0 - cap)
