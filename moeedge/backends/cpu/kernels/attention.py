"""Causal attention over an FP16 KV cache."""

from __future__ import annotations

import math

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, Index, Pointer, Value, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, SegmentRows, rms_norm
from moeedge.backends.cpu.kernels.half_product import AHEAD, half_product
from moeedge.backends.cpu.kernels.maths import exponentiate, zeros
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS
from moeedge.backends.cpu.kernels.unpack import UNPACKED_BYTES
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.model.spec import MAX_HEAD_DIM
from moeedge.model.state import PAGE
from moeedge.store.planes import PANEL

# This padding keeps a tile's rows in different sets of the processor's cache.
_SKEW = 16
_HEAD_STRIDE = MAX_HEAD_DIM + _SKEW


def scratch_floats(isa: Isa, context: int) -> int:
    """The extra row makes the scratch memory large enough for any router too."""
    attention = (isa.tile + 1) * (2 * _HEAD_STRIDE + _SKEW + context + 2 * PANEL + _SKEW)
    return max(attention, isa.tile * MAX_ROWS + UNPACKED_BYTES // 4 * isa.unpacks_once)


class KvLayout(Record):
    """One layer's KV heads. In a page, a head has its keys in panels of positions, and then its values in
    panels of channels. So `half_product` serves for both of attention's products."""

    offset = integer()  # Where this layer starts in a page.
    page_stride = integer()
    kv_heads = integer()
    gqa_group = integer()  # Query heads for each key/value head.
    head_dim = integer()
    padded_dim = integer()

    def keys(self, segment: SegmentRows, head: Value, position: Value) -> Pointer:
        """Returns the panel that holds this position."""
        page = self._page(segment, head, position)
        return page + position % PAGE // PANEL * PANEL * self.head_dim

    def values(self, segment: SegmentRows, head: Value, position: Value, channel: Value) -> Pointer:
        page = self._page(segment, head, position)
        panel = page + (self.head_dim + channel // PANEL * PANEL) * PAGE
        return panel + (position % PAGE * PANEL + channel % PANEL)

    def _page(self, segment: SegmentRows, head: Value, position: Value) -> Pointer:
        within = self.offset + head * (self.head_dim + self.padded_dim) * PAGE
        return segment.kv_cache + (position // PAGE * self.page_stride + within)


class RopeAndCache(Kernel):
    """Applies the QK norm and RoPE in place, and writes the keys and values to the KV cache."""

    batch = record(Batch)
    heads = record(KvLayout)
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
            column = heads.keys(segment, kv_head, position) + position % PANEL
            for channel, lanes in emit.vector_loop(size, isa.lanes):
                heads.values(segment, kv_head, position, channel)[0] = isa.to_half(value.load(channel, lanes))
                halves = isa.to_half(key.load(channel, lanes))
                for lane in range(lanes):
                    column[(channel + lane) * PANEL] = halves.pick([lane])

    def _apply_rope(self, isa: Isa, head: Pointer, gains: Pointer, angles: Pointer) -> None:
        with when(self.eps > 0):
            rms_norm(isa, head, self.heads.head_dim, gains, self.eps)
        half = self.rotary_dim // 2
        for at, lanes in emit.vector_loop(half, isa.lanes):
            first, second = head.load(at, lanes), head.load(at + half, lanes)
            cos, sin = angles.load(at, lanes), angles.load(at + half, lanes)
            head[at], head[at + half] = first * cos - second * sin, fma(second, cos, first * sin)


class Attend(Kernel):
    """A task is a tile of the queries that share one KV head, so the KV cache is read once for them all."""

    batch = record(Batch)
    heads = record(KvLayout)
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
        first_token = emit.maximum(segment.first, self.batch.first)
        count = emit.minimum((segment.stop - first_token) * self.heads.gqa_group - first, isa.tile)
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
        """The tile has `count` queries, from number `first` on. A token has one for each query head."""
        heads, size = self.heads, self.heads.head_dim
        queries, output = scratch, scratch + isa.tile * _HEAD_STRIDE
        totals = output + isa.tile * _HEAD_STRIDE
        scores = totals + isa.tile * _SKEW

        def query_head(row: Value) -> Value:
            return head * heads.gqa_group + (first + row) % heads.gqa_group

        def vector_in(rows: Rows, row: Value) -> Pointer:
            return rows.row(first_token + (first + row) // heads.gqa_group) + query_head(row) * size

        def visible(row: Value) -> tuple[Value, Value]:
            """Returns the first position that the row attends to, and the one after its last."""
            stop = segment.position_of(first_token + (first + row) // heads.gqa_group) + 1
            return emit.maximum(stop - self.window, 0), stop

        for row in loop(count):
            query = vector_in(self.queries, row)
            scale = self.scale
            for at, lanes in emit.vector_loop(size, isa.lanes):
                queries[row * _HEAD_STRIDE + at] = query.load(at, lanes) * scale
            for at in loop(heads.padded_dim, step=PANEL):
                output[row * _HEAD_STRIDE + at] = zeros(PANEL)

        start, stop = visible(emit.constant(0))[0] // PANEL * PANEL, visible(count - 1)[1]
        padded = emit.ceil_div(stop - start, PANEL) * PANEL
        stride = padded + _SKEW
        head_stride = emit.constant(_HEAD_STRIDE)
        for position in loop(stop, start, PANEL):
            keys = heads.keys(segment, head, position)
            target = scores + (position - start)
            half_product(isa, False, queries, head_stride, count, keys, size, target, stride)
        for channel in loop(size, step=PANEL):  # These values load while the softmax runs.
            heads.values(segment, head, start, channel).prefetch(AHEAD)
        for row in loop(count):
            own = scores + row * stride
            lowest, highest = visible(row)
            for index in loop(lowest - start):
                own[index] = -math.inf
            totals[row] = exponentiate(isa, own, highest - start, padded, self.sinks[query_head(row)])
        for page in loop(stop, start // PAGE * PAGE, PAGE):
            position = emit.maximum(page, start)
            probs = scores + (position - start)
            depth = emit.minimum(page + PAGE, stop) - position
            for channel in loop(size, step=PANEL):
                values = heads.values(segment, head, position, channel)
                half_product(isa, True, probs, stride, count, values, depth, output + channel, head_stride)

        for row in loop(count):
            target = vector_in(self.target, row)
            scale = 1.0 / totals[row]
            for at, lanes in emit.vector_loop(size, isa.lanes):
                target[at] = output.load(row * _HEAD_STRIDE + at, lanes) * scale

    def _tiles(self, isa: Isa) -> Value:
        return emit.ceil_div(self.batch.longest * self.heads.gqa_group, isa.tile)
