"""Causal attention over an FP16 cache."""

from __future__ import annotations

import math

from moeedge.backends.cpu.emit import (
    F32,
    Index,
    Pointer,
    Value,
    ceil_div,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    spans,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, SegmentRows, normalise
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
    """The extra row makes it enough for any router too."""
    return (isa.tile + 1) * (2 * _HEAD_STRIDE + _SKEW + context + 2 * HALF_PANEL + _SKEW)


class Heads(Record):
    """One layer's heads. In a page, each has its keys in panels of positions, then its values in
    panels of channels, so that both products are `half_product`."""

    offset = integer()  # In a page.
    page_stride = integer()
    kv_heads = integer()
    gqa_group = integer()  # Query heads for each key/value head.
    head_dim = integer()
    padded_dim = integer()

    def keys(self, segment: SegmentRows, head: Value, position: Value) -> Pointer:
        """The panel that holds this position."""
        return (
            self._page(segment, head, position) + position % PAGE // HALF_PANEL * HALF_PANEL * self.head_dim
        )

    def values(self, segment: SegmentRows, head: Value, position: Value, channel: Value) -> Pointer:
        panel = (
            self._page(segment, head, position) + (self.head_dim + channel // HALF_PANEL * HALF_PANEL) * PAGE
        )
        return panel + (position % PAGE * HALF_PANEL + channel % HALF_PANEL)

    def _page(self, segment: SegmentRows, head: Value, position: Value) -> Pointer:
        within = self.offset + head * (self.head_dim + self.padded_dim) * PAGE
        return segment.kv_cache + (position // PAGE * self.page_stride + within)


class RopeAndCache(Kernel):
    """Normalises and turns the queries and keys in place, and adds the keys and values to the cache."""

    batch = record(Batch)
    heads = record(Heads)
    queries = record(Rows)
    keys = record(Rows)
    values = record(Rows)
    angles = pointer(F32)  # For each position: cosines, then sines.
    rotary_dim = integer()
    query_gains = pointer(F32)
    key_gains = pointer(F32)
    eps = real()  # 0 if heads are not normalised.

    def tasks(self, isa: Isa) -> Index:
        return self.batch.segment_count * self.heads.kv_heads

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        heads, size = self.heads, self.heads.head_dim
        segment, kv_head = self.batch.split(task)
        for token in loop(segment.stop, start=segment.first):
            position = segment.position_of(token)
            angles = self.angles + position * self.rotary_dim
            for head in loop((kv_head + 1) * heads.gqa_group, start=kv_head * heads.gqa_group):
                self._apply_rope(isa, self.queries.row(token) + head * size, self.query_gains, angles)
            key, value = self.keys.row(token) + kv_head * size, self.values.row(token) + kv_head * size
            self._apply_rope(isa, key, self.key_gains, angles)
            column = heads.keys(segment, kv_head, position) + position % HALF_PANEL
            for channel, lanes in spans(size, isa.lanes):
                heads.values(segment, kv_head, position, channel)[0] = isa.to_half(value.load(channel, lanes))
                halves = isa.to_half(key.load(channel, lanes))
                for lane in range(lanes):
                    column[(channel + lane) * HALF_PANEL] = halves.pick([lane])

    def _apply_rope(self, isa: Isa, head: Pointer, gains: Pointer, angles: Pointer) -> None:
        with when(self.eps > 0):
            normalise(isa, head, self.heads.head_dim, gains, self.eps)
        half = self.rotary_dim // 2
        for at, lanes in spans(half, isa.lanes):
            first, second = head.load(at, lanes), head.load(at + half, lanes)
            cos, sin = angles.load(at, lanes), angles.load(at + half, lanes)
            head[at], head[at + half] = first * cos - second * sin, fma(second, cos, first * sin)


class Attend(Kernel):
    """A task is a tile of the queries that share one key/value head, so the cache is read once for all."""

    batch = record(Batch)
    heads = record(Heads)
    queries = record(Rows)
    target = record(Rows)
    scale = real()
    window = integer()
    sinks = pointer(F32)  # Minus infinity where there are none.

    def tasks(self, isa: Isa) -> Index:
        return self.batch.segment_count * self.heads.kv_heads * self._tiles(isa)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        segment, task = self.batch.split(task)
        head, first = task // self._tiles(isa), task % self._tiles(isa) * isa.tile
        first_token = maximum(segment.first, self.batch.first)
        count = minimum((segment.stop - first_token) * self.heads.gqa_group - first, isa.tile)
        with when(count > 0):  # Every segment gets as many tiles as the longest one needs.
            self._run_tile(isa, segment, head, first_token, first, count, scratch)

    def _run_tile(
        self,
        isa: Isa,
        segment: SegmentRows,
        head: Value,
        first_token: Value,
        first: Value,
        count: Value,
        scratch: Pointer,
    ) -> None:
        """The tile has `count` queries, from number `first` on. A token has one for each head."""
        heads, size = self.heads, self.heads.head_dim
        queries, mixed = scratch, scratch + isa.tile * _HEAD_STRIDE
        totals = mixed + isa.tile * _HEAD_STRIDE
        scores = totals + isa.tile * _SKEW

        def query_head(row: Value) -> Value:
            return head * heads.gqa_group + (first + row) % heads.gqa_group

        def place(rows: Rows, row: Value) -> Pointer:
            return rows.row(first_token + (first + row) // heads.gqa_group) + query_head(row) * size

        def sight(row: Value) -> tuple[Value, Value]:
            """The first position that the row sees, and the one after its last."""
            stop = segment.position_of(first_token + (first + row) // heads.gqa_group) + 1
            return maximum(stop - self.window, 0), stop

        for row in loop(count):
            query, scale = place(self.queries, row), self.scale
            for at, lanes in spans(size, isa.lanes):
                queries[row * _HEAD_STRIDE + at] = query.load(at, lanes) * scale
            for at in loop(heads.padded_dim, step=HALF_PANEL):
                mixed[row * _HEAD_STRIDE + at] = zeros(HALF_PANEL)

        start, stop = sight(constant(0))[0] // HALF_PANEL * HALF_PANEL, sight(count - 1)[1]
        padded = ceil_div(stop - start, HALF_PANEL) * HALF_PANEL
        stride, head_stride = padded + _SKEW, constant(_HEAD_STRIDE)
        for position in loop(stop, start, HALF_PANEL):
            keys, target = heads.keys(segment, head, position), scores + (position - start)
            half_product(isa, False, queries, head_stride, count, keys, size, target, stride)
        for channel in loop(size, step=HALF_PANEL):
            heads.values(segment, head, start, channel).prefetch(AHEAD)
        for row in loop(count):
            own, (lowest, highest) = scores + row * stride, sight(row)
            for index in loop(lowest - start):
                own[index] = -math.inf
            totals[row] = exponentiate(isa, own, highest - start, padded, self.sinks[query_head(row)])
        for page in loop(stop, start // PAGE * PAGE, PAGE):
            position = maximum(page, start)
            odds, depth = scores + (position - start), minimum(page + PAGE, stop) - position
            for channel in loop(size, step=HALF_PANEL):
                values = heads.values(segment, head, position, channel)
                half_product(isa, True, odds, stride, count, values, depth, mixed + channel, head_stride)

        for row in loop(count):
            target, scale = place(self.target, row), 1.0 / totals[row]
            for at, lanes in spans(size, isa.lanes):
                target[at] = mixed.load(row * _HEAD_STRIDE + at, lanes) * scale

    def _tiles(self, isa: Isa) -> Value:
        return ceil_div(self.batch.longest * self.heads.gqa_group, isa.tile)
