"""The INT8 tables: looking up embeddings, and rescoring the coarse head's best rows."""

from __future__ import annotations

import math

from moeedge.backends.cpu.emit import (
    F32,
    I8,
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
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.store.head import CLASSES, RESCORED_ROWS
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
        token, target = self.tokens[task], self.target.row(task)
        codes, scale = self.table.row(token), self.table.scale(token) * self.scale
        for at in loop(self.table.columns, step=GROUP):
            target[at] = codes.load(at, GROUP).to(F32) * scale


def _rank(x: Value) -> Value:
    """An integer that orders as the float does."""
    bits = x.view(I32)
    return bits ^ bits.shift_signed(31) >> 1


class Shortlist(Kernel):
    """Finds a rank that at least the RESCORED_ROWS best logits of each token reach."""

    batch = record(Batch)
    logits = record(Rows)
    thresholds = pointer(I32)

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        logits = self.logits.row(task)
        vocab = self.logits.width
        maxima = scratch.view(I32)
        lanes = 4 * isa.lanes
        padded = ceil_div(vocab, CLASSES) * CLASSES
        for index in loop(padded, start=vocab):
            logits[index] = -math.inf
        for at in loop(CLASSES, step=lanes):
            maxima[at] = _rank(logits.load(at, lanes))
        for index in loop(padded, start=CLASSES, step=lanes):
            maxima[index % CLASSES] = maximum(
                maxima.load(index % CLASSES, lanes), _rank(logits.load(index, lanes))
            )

        threshold = Variable(constant(-(1 << 31), I32))
        for bit in loop(32):  # A binary search, from the top bit down.
            trial = threshold.value + (constant(1 << 31) >> bit).to(I32)
            reached = Variable(constant(0, I32, lanes))
            for at in loop(CLASSES, step=lanes):
                reached.value -= (maxima.load(at, lanes) >= trial).to(I32)
            threshold.value = select(reached.value.fold() >= RESCORED_ROWS, trial, threshold.value)
        self.thresholds[task] = threshold.value


class Rescore(Kernel):
    batch = record(Batch)
    source = record(Rows)
    eps = real()
    gains = pointer(F32)
    table = record(Table)
    logits = record(Rows)
    thresholds = pointer(I32)

    def tasks(self, isa: Isa) -> Index:
        return self.batch.count * ceil_div(self.table.rows, CLASSES)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        table, parts, lanes = self.table, ceil_div(self.table.rows, CLASSES), 4 * isa.lanes
        token, first = task // parts, task % parts * CLASSES
        logits, threshold = self.logits.row(token), self.thresholds[token]
        shortlist, found = scratch.view(I64), Variable(0)
        for start in loop(first + CLASSES, start=first, step=isa.lanes):
            with when(_rank(logits.load(start, isa.lanes)).fold(maximum) >= threshold):
                for index in loop(minimum(start + isa.lanes, table.rows), start=start):
                    shortlist[found.value] = index
                    found.value -= (_rank(logits[index]) >= threshold).to(I64)

        x, gains, scale = self.source.row(token), self.gains, self.source.inverse_rms(isa, token, self.eps)
        for entry in loop(found.value):
            index, total = shortlist[entry], Variable(zeros(lanes))
            codes, upcoming = table.row(index), table.row(shortlist[minimum(entry + 1, found.value - 1)])
            upcoming.prefetch(table.columns)
            for at in loop(table.columns, step=lanes):
                total.value = fma(
                    codes.load(at, lanes).to(F32), x.load(at, lanes) * gains.load(at, lanes), total.value
                )
            logits[index] = total.value.fold() * scale * table.scale(index)
