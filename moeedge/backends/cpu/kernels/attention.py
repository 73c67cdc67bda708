"""Causal attention, one page of the KV cache at a time.

A query's parts are always merged in the order of the pages. So its result is the same whether one thread
takes all its pages, or several share them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows
from moeedge.backends.cpu.kernels.kv_cache import KvLayout
from moeedge.backends.cpu.kernels.maths import exp2, zeros
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS
from moeedge.backends.cpu.kernels.page_attention import (
    HEAD_STRIDE,
    HEADER,
    NO_SCORE,
    PEAK,
    TOTAL,
    HalfAttention,
    Int8Attention,
    Page,
)
from moeedge.backends.cpu.kernels.unpack import UNPACKED_BYTES
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.model.state import PAGE
from moeedge.store.planes import PANEL

TILES_PER_THREAD = 2  # With fewer tiles than this for each thread, the threads share each tile's pages.
_LOG2_E = math.log2(math.e)
_MOST_ROUTER_ROWS = 1024 + PANEL


def scratch_floats(isa: Isa) -> int:
    attention = 2 * isa.tile * HEAD_STRIDE + HalfAttention.scratch_floats(isa)
    products = isa.tile * MAX_ROWS + UNPACKED_BYTES // 4 * isa.unpacks_once
    return max(attention, products, (isa.tile + 2) * _MOST_ROUTER_ROWS)


class Attending(Record):
    """A layer's attention, in tiles of the queries that share one KV head and so read it together."""

    batch = record(Batch)
    heads = record(KvLayout)
    queries = record(Rows)
    target = record(Rows)
    scale = real()
    window = integer()
    sinks = pointer(F32)  # Minus infinity where there are none.
    threads = integer()
    shared_parts = pointer(F32)  # [tiles, most_pages, tile, HEADER + value_dim]
    most_pages = integer()

    def tiles_per_head(self, isa: Isa) -> Value:
        return emit.ceil_div(self.batch.longest * self.heads.gqa_group, isa.tile)

    def tiles(self, isa: Isa) -> Value:
        return self.batch.segment_count * self.heads.kv_heads * self.tiles_per_head(isa)

    def splits(self, isa: Isa) -> Value:
        """Returns how many tasks share each tile."""
        positions = Variable(0)
        for number in loop(self.batch.segment_count):
            positions.value = emit.maximum(positions.value, self.batch.segments.at(number).position)
        tiles, enough = emit.maximum(self.tiles(isa), 1), TILES_PER_THREAD * self.threads
        pages = emit.minimum(positions.value, self.window) // PAGE
        wanted = emit.minimum(emit.ceil_div(2 * enough, tiles), pages)
        return emit.select((tiles < enough) & (self.threads > 1), emit.maximum(wanted, 1), 1)


class _Tile:
    """A token has one query for each query head. The tile has `count` of them, which may be none."""

    def __init__(self, isa: Isa, layer: Attending, number: Value) -> None:
        self._isa, self._layer, self._heads, self._number = isa, layer, layer.heads, number
        self._segment, own = layer.batch.split(number)
        per_head = layer.tiles_per_head(isa)
        self._head, self._first = own // per_head, own % per_head * isa.tile
        self._first_token = emit.maximum(self._segment.first, layer.batch.first)
        queries = (self._segment.stop - self._first_token) * self._heads.gqa_group
        self.count = emit.minimum(queries - self._first, isa.tile)
        self.start, self.stop = self.visible(emit.constant(0))[0], self.visible(self.count - 1)[1]
        self.first_page, self.pages = self.start // PAGE, emit.ceil_div(self.stop, PAGE) - self.start // PAGE
        self.stride = HEADER + self._heads.value_dim

    def vector_in(self, rows: Rows, row: Value, channels: Value) -> Pointer:
        return rows.row(self._token(row)) + self._query_head(row) * channels

    def visible(self, row: Value) -> tuple[Value, Value]:
        """Returns the first position that the row attends to, and the one after its last."""
        stop = self._segment.position_of(self._token(row)) + 1
        return emit.maximum(stop - self._layer.window, 0), stop

    def page(self, index: Value) -> Page:
        position = (self.first_page + index) * PAGE
        following = emit.minimum(position + PAGE, self.stop - 1)
        data = (self._heads.page(self._segment, self._head, each) for each in (position, following))
        start = emit.maximum(self.start - position, 0) // PANEL * PANEL
        return Page(next(data), next(data), position, start, emit.minimum(self.stop - position, PAGE))

    def shared_parts(self, index: Value) -> Pointer:
        layer = self._layer
        return layer.shared_parts + (self._number * layer.most_pages + index) * self._isa.tile * self.stride

    def begin(self, sums: Pointer) -> None:
        """A sink is one more score, which has no value."""
        for row in loop(self.count):
            own, sink = sums + row * self.stride, self._layer.sinks[self._query_head(row)] * _LOG2_E
            own[PEAK], own[TOTAL] = emit.maximum(sink, NO_SCORE), emit.select(sink > NO_SCORE, _one(), 0.0)
            for at in loop(self.stride, HEADER, PANEL):
                own[at] = zeros(PANEL)

    def merge(self, sums: Pointer, parts: Pointer) -> None:
        for row in loop(self.count):
            own, part = sums + row * self.stride, parts + row * self.stride
            peak = emit.maximum(own[PEAK], part[PEAK])
            kept, added = exp2(own[PEAK] - peak), exp2(part[PEAK] - peak)
            own[PEAK], own[TOTAL] = peak, fma(part[TOTAL], added, own[TOTAL] * kept)
            for at in loop(self.stride, HEADER, PANEL):
                own[at] = fma(part.load(at, PANEL), added, own.load(at, PANEL) * kept)

    def finish(self, sums: Pointer, kind: type[HalfAttention]) -> None:
        channels = self._heads.value_head_dim
        for row in loop(self.count):
            own, target = sums + row * self.stride, self.vector_in(self._layer.target, row, channels)
            kind.restore(self._heads, own + HEADER)
            scale = 1.0 / own[TOTAL]
            for at, lanes in emit.vector_loop(channels, self._isa.lanes):
                target[at] = own.load(HEADER + at, lanes) * scale

    def _token(self, row: Value) -> Value:
        return self._first_token + (self._first + row) // self._heads.gqa_group

    def _query_head(self, row: Value) -> Value:
        return self._head * self._heads.gqa_group + (self._first + row) % self._heads.gqa_group


def _one() -> Value:
    return emit.constant(1, F32)


def _for_each_kind(layer: Attending, tile: _Tile) -> Iterator[type[HalfAttention]]:
    """Every segment gets as many tiles as the longest one needs, so some tiles are empty."""
    for kind, is_int8 in ((HalfAttention, 0), (Int8Attention, 1)):
        with when((tile.count > 0) & layer.heads.is_int8.equals(is_int8)):
            yield kind


class Attend(Kernel):
    layer = record(Attending)

    def tasks(self, isa: Isa) -> Index:
        return self.layer.tiles(isa) * self.layer.splits(isa)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        layer, splits = self.layer, self.layer.splits(isa)
        tile, split, is_whole = _Tile(isa, layer, task // splits), task % splits, splits.equals(1)
        sums, own_parts = scratch, scratch + isa.tile * HEAD_STRIDE
        for kind in _for_each_kind(layer, tile):
            attention = kind(isa, layer.heads, tile.count, own_parts + isa.tile * HEAD_STRIDE)
            for row in loop(tile.count):
                query = tile.vector_in(layer.queries, row, layer.heads.head_dim)
                attention.set_query(row, query, layer.scale * _LOG2_E, *tile.visible(row))
            tile.begin(sums)
            for index in loop(tile.pages * (split + 1) // splits, tile.pages * split // splits):
                parts = emit.select_pointer(is_whole, own_parts, tile.shared_parts(index))
                attention.attend(tile.page(index), parts, tile.stride)
                with when(is_whole):
                    tile.merge(sums, parts)
            with when(is_whole):
                tile.finish(sums, kind)


class JoinSplits(Kernel):
    layer = record(Attending)

    def tasks(self, isa: Isa) -> Index:
        return emit.select(self.layer.splits(isa) > 1, self.layer.tiles(isa), 0)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        tile = _Tile(isa, self.layer, task)
        for kind in _for_each_kind(self.layer, tile):
            tile.begin(scratch)
            for index in loop(tile.pages):
                tile.merge(scratch, tile.shared_parts(index))
            tile.finish(scratch, kind)
