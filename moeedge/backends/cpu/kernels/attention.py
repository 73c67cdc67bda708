"""Causal attention over an FP16 cache."""

from __future__ import annotations

from moeedge.backends.cpu.emit import (
    F32,
    I16,
    Index,
    Pointer,
    Value,
    ceil_div,
    constant,
    fma,
    loop,
    minimum,
    spans,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, inverse_rms
from moeedge.backends.cpu.kernels.half_product import AHEAD, half_product
from moeedge.backends.cpu.kernels.maths import exponentiate, zeros
from moeedge.backends.cpu.layout import HALF_PANEL
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.model.spec import MAX_HEAD_DIM

# The cache grows by this many positions, for all layers together.
PAGE = 256

# Keeps a tile's rows out of each other's cache sets.
_SKEW = 16
_HEAD_STRIDE = MAX_HEAD_DIM + _SKEW


def scratch_floats(isa: Isa, context: int) -> int:
    return isa.tile * (2 * _HEAD_STRIDE + _SKEW + context + HALF_PANEL + _SKEW)


class Heads(Record):
    """One layer's heads. In a page, each has its keys in panels of positions, then its values in
    panels of channels, so that both products are `half_product`."""

    cache = pointer(I16)
    page_stride = integer()
    kv_heads = integer()
    sharing = integer()  # Query heads for each key/value head.
    head_dim = integer()
    padded_dim = integer()

    def keys(self, head: Value, position: Value) -> Pointer:
        """The panel that holds this position."""
        return self._page(head, position) + position % PAGE // HALF_PANEL * HALF_PANEL * self.head_dim

    def values(self, head: Value, position: Value, channel: Value) -> Pointer:
        panel = self._page(head, position) + (self.head_dim + channel // HALF_PANEL * HALF_PANEL) * PAGE
        return panel + (position % PAGE * HALF_PANEL + channel % HALF_PANEL)

    def _page(self, head: Value, position: Value) -> Pointer:
        return self.cache + (
            position // PAGE * self.page_stride + head * (self.head_dim + self.padded_dim) * PAGE
        )


class Remember(Kernel):
    """Normalises and turns the queries and keys in place, and adds the keys and values to the cache."""

    batch = record(Batch)
    heads = record(Heads)
    queries = record(Rows)
    keys = record(Rows)
    values = record(Rows)
    angles = pointer(F32)  # For each position: cosines, then sines.
    query_gains = pointer(F32)
    key_gains = pointer(F32)
    eps = real()  # 0 if heads are not normalised.
    biased = integer()
    query_biases = pointer(F32)
    key_biases = pointer(F32)
    value_biases = pointer(F32)

    def tasks(self, isa: Isa) -> Index:
        return self.heads.kv_heads

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        heads, size = self.heads, self.heads.head_dim
        for token in loop(self.batch.count):
            position = self.batch.position + token
            angles = self.angles + position * size
            with when(self.biased > 0):
                _add(isa, self.queries.row(token), self.query_biases, task, heads.sharing * size)
                _add(isa, self.keys.row(token), self.key_biases, task, size)
                _add(isa, self.values.row(token), self.value_biases, task, size)
            for head in loop((task + 1) * heads.sharing, start=task * heads.sharing):
                self._turn(isa, self.queries.row(token) + head * size, self.query_gains, angles)
            key, value = self.keys.row(token) + task * size, self.values.row(token) + task * size
            self._turn(isa, key, self.key_gains, angles)
            column = heads.keys(task, position) + position % HALF_PANEL
            for channel, lanes in spans(size, isa.lanes):
                heads.values(task, position, channel)[0] = isa.to_half(value.load(channel, lanes))
                halves = isa.to_half(key.load(channel, lanes))
                for lane in range(lanes):
                    column[(channel + lane) * HALF_PANEL] = halves.pick([lane])

    def _turn(self, isa: Isa, head: Pointer, gains: Pointer, angles: Pointer) -> None:
        size = self.heads.head_dim
        with when(self.eps > 0):
            scale = inverse_rms(isa, head, size, self.eps)
            for at, lanes in spans(size, isa.lanes):
                head[at] = head.load(at, lanes) * scale * gains.load(at, lanes)
        half = size // 2
        for at, lanes in spans(half, isa.lanes):
            first, second = head.load(at, lanes), head.load(at + half, lanes)
            cos, sin = angles.load(at, lanes), angles.load(at + half, lanes)
            head[at], head[at + half] = first * cos - second * sin, fma(second, cos, first * sin)


def _add(isa: Isa, row: Pointer, biases: Pointer, part: Value, size: Value) -> None:
    row, biases = row + part * size, biases + part * size
    for at, lanes in spans(size, isa.lanes):
        row[at] = row.load(at, lanes) + biases.load(at, lanes)


class Attend(Kernel):
    """A task is a tile of the queries that share one key/value head, so the cache is read once for all."""

    batch = record(Batch)
    heads = record(Heads)
    queries = record(Rows)
    target = record(Rows)
    scale = real()

    def tasks(self, isa: Isa) -> Index:
        return self.heads.kv_heads * self._tiles(isa)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        heads, size = self.heads, self.heads.head_dim
        head, first = task // self._tiles(isa), task % self._tiles(isa) * isa.tile
        count = minimum(self.batch.count * heads.sharing - first, isa.tile)
        queries, mixed = scratch, scratch + isa.tile * _HEAD_STRIDE
        totals = mixed + isa.tile * _HEAD_STRIDE
        scores = totals + isa.tile * _SKEW

        def token(row: Value) -> Value:
            return self.batch.first + (first + row) // heads.sharing

        def place(rows: Rows, row: Value) -> Pointer:
            return rows.row(token(row)) + (head * heads.sharing + (first + row) % heads.sharing) * size

        for row in loop(count):
            query, scale = place(self.queries, row), self.scale
            for at, lanes in spans(size, isa.lanes):
                queries[row * _HEAD_STRIDE + at] = query.load(at, lanes) * scale
            for at in loop(heads.padded_dim, step=HALF_PANEL):
                mixed[row * _HEAD_STRIDE + at] = zeros(HALF_PANEL)

        visible = self.batch.position + token(count - 1) + 1
        padded = ceil_div(visible, HALF_PANEL) * HALF_PANEL
        stride, head_stride = padded + _SKEW, constant(_HEAD_STRIDE)
        for position in loop(visible, step=HALF_PANEL):
            keys = heads.keys(head, position)
            half_product(isa, False, queries, head_stride, count, keys, size, scores + position, stride)
        for channel in loop(size, step=HALF_PANEL):
            heads.values(head, constant(0), channel).prefetch(AHEAD)
        for row in loop(count):
            totals[row] = exponentiate(
                isa, scores + row * stride, self.batch.position + token(row) + 1, padded
            )
        for position in loop(visible, step=PAGE):
            depth = minimum(visible - position, PAGE)
            for channel in loop(size, step=HALF_PANEL):
                values = heads.values(head, position, channel)
                half_product(
                    isa, True, scores + position, stride, count, values, depth, mixed + channel, head_stride
                )

        for row in loop(count):
            target, scale = place(self.target, row), 1.0 / totals[row]
            for at, lanes in spans(size, isa.lanes):
                target[at] = mixed.load(row * _HEAD_STRIDE + at, lanes) * scale

    def _tiles(self, isa: Isa) -> Value:
        return ceil_div(self.batch.count * self.heads.sharing, isa.tile)
