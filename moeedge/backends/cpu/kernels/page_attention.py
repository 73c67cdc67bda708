"""A tile of queries attending to one page of the KV cache, in FP16 or in INT8.

Each query gets a part: its highest score in the page, the sum of its weights, and its weighted values. Scores
are in base 2. A query's part does not depend on the others in its tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I8, I16, I32, Pointer, Value, Variable, fma, loop, select, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.half_product import AHEAD, half_product
from moeedge.backends.cpu.kernels.inputs import hadamard
from moeedge.backends.cpu.kernels.int8_product import int8_product, key_offset
from moeedge.backends.cpu.kernels.kv_cache import KvLayout, key_scales, rotate, value_scales
from moeedge.backends.cpu.kernels.maths import ROUNDER, exp2, zeros
from moeedge.model.mixers import MAX_HEAD_DIM, MAX_LATENT_ROTARY_DIM
from moeedge.model.state import PAGE
from moeedge.store.planes import PANEL
from moeedge.store.weights import GROUP

# A part's values follow this many floats. It also keeps a tile's rows in different sets of the cache.
HEADER = 16
PEAK, TOTAL, _FACTOR = range(3)
_MAX_KEY_DIM = MAX_HEAD_DIM + MAX_LATENT_ROTARY_DIM
HEAD_STRIDE, _SCORE_STRIDE = _MAX_KEY_DIM + HEADER, PAGE + HEADER
NO_SCORE = -1e30  # It is finite, so that a page with nothing to see gives no NaN.
_LARGEST_WEIGHT = 32767


class Page(NamedTuple):
    data: Pointer
    following: Pointer  # The page that will be read next.
    position: Value  # That of its first place.
    start: Value  # The places that any query of the tile sees. They start with a whole panel.
    stop: Value


class HalfAttention:
    """Its scratch memory has the queries, the scores, and the range of positions that each query sees."""

    def __init__(self, isa: Isa, heads: KvLayout, count: Value, scratch: Pointer) -> None:
        self._isa, self._heads, self._count = isa, heads, count
        self._queries = scratch
        self._scores = self._queries + isa.tile * HEAD_STRIDE
        self._ranges = (self._scores + isa.tile * _SCORE_STRIDE).view(I32)
        self._more = self._ranges.view(F32) + 2 * HEADER

    @staticmethod
    def scratch_floats(isa: Isa) -> int:
        return isa.tile * (HEAD_STRIDE + 2 * _SCORE_STRIDE) + 2 * HEADER + _MAX_KEY_DIM + 2 * PAGE

    def set_query(self, row: Value, query: Pointer, scale: Value, start: Value, stop: Value) -> None:
        self._ranges[2 * row], self._ranges[2 * row + 1] = start.to(I32), stop.to(I32)
        self._store_query(self._queries + row * HEAD_STRIDE, query, scale)

    def attend(self, page: Page, parts: Pointer, stride: Value) -> None:
        isa, heads, count = self._isa, self._heads, self._count
        query_stride, score_stride = emit.constant(HEAD_STRIDE), emit.constant(_SCORE_STRIDE)
        for at in loop(page.stop, page.start, PANEL):
            keys, target = heads.keys(page.data, at).view(I16), self._scores + at
            half_product(isa, self._queries, query_stride, count, keys, heads.head_dim, target, score_stride)
        heads.values(page.data, 0, page.start).view(I16).prefetch(AHEAD)  # These load while the softmax runs.
        for row, visible in self._rows(page):
            scores, part = self._scores + row * _SCORE_STRIDE, parts + row * stride
            peaks, totals = Variable(zeros(PANEL) + NO_SCORE), Variable(zeros(PANEL))
            for at in loop(page.stop, page.start, PANEL):
                peaks.value = emit.maximum(peaks.value, visible(at, scores.load(at, PANEL), NO_SCORE))
            part[PEAK] = peak = peaks.value.fold(emit.maximum)
            for at in loop(page.stop, page.start, PANEL):
                scores[at] = weights = visible(at, exp2(scores.load(at, PANEL) - peak), 0.0)
                totals.value += weights
            part[TOTAL] = totals.value.fold()
        for channel in loop(heads.value_dim, step=PANEL):
            values, target = (
                heads.values(page.data, channel, page.start).view(I16),
                parts + (HEADER + channel),
            )
            weights_at, depth = self._scores + page.start, page.stop - page.start
            half_product(isa, weights_at, score_stride, count, values, depth, target, stride)

    @staticmethod
    def restore(heads: KvLayout, values: Pointer) -> None:
        """Undoes whatever was done to the values as they were stored."""

    def _store_query(self, target: Pointer, query: Pointer, scale: Value) -> None:
        for at, lanes in emit.vector_loop(self._heads.head_dim, self._isa.lanes):
            target[at] = query.load(at, lanes) * scale

    def _rows(self, page: Page) -> Iterator[tuple[Value, Visible]]:
        """Most queries see the whole page. The body is emitted once for those, and once with a mask."""
        for row in loop(self._count):
            start, stop = (self._ranges[2 * row + end] - page.position.to(I32) for end in range(2))
            sees_all = (start <= 0) & (stop >= PAGE)
            with when(sees_all):
                yield row, Visible(None)
            with when(sees_all.equals(0)):
                yield row, Visible((start, stop))


class Visible(NamedTuple):
    """Replaces the lanes for the places that a query does not see."""

    places: tuple[Value, Value] | None

    def __call__(self, first: Value, seen: Value, unseen: float) -> Value:
        if not self.places:
            return seen
        place = emit.constant(range(seen.lanes), I32) + first.to(I32)
        return select((place >= self.places[0]) & (place < self.places[1]), seen, unseen)


class Int8Attention(HalfAttention):
    """Queries are bytes too. Weights have 16 bits, as one strong position must not round the rest to zero."""

    def attend(self, page: Page, parts: Pointer, stride: Value) -> None:
        isa, heads, count = self._isa, self._heads, self._count
        queries, scores = self._queries.view(I32), self._scores.view(I32)
        scales, weights = self._more + _MAX_KEY_DIM, (self._more + (_MAX_KEY_DIM + 2 * PAGE)).view(I32)
        steps, ldc = heads.key_dim // 4, emit.constant(_SCORE_STRIDE)
        for at in loop(page.stop, page.start, PANEL):
            for number, stored in enumerate((key_scales(page.data), value_scales(page.data))):
                scales[number * PAGE + at] = (stored.load(at, PANEL).to(I32) << 16).view(F32)
            keys, ahead = heads.keys(page.data, at), heads.keys(page.data, at + PAGE)
            int8_product(isa, 4, HEAD_STRIDE, queries, count, keys, steps, scores + at, ldc, ahead)
        page.following.view(I16).prefetch(2 * PAGE)
        # These are two loops, so that the processor can go on to the next row while it waits for a maximum.
        for row, visible in self._rows(page):
            self._find_peaks(page, row, visible, scales, parts + row * stride)
        for row, visible in self._rows(page):
            self._weigh(page, row, visible, scales, weights + row * _SCORE_STRIDE, parts + row * stride)

        steps, first = emit.ceil_div(page.stop - page.start, 2), weights + page.start // 2
        for channel in loop(heads.value_dim, step=PANEL):
            values, target = heads.values(page.data, channel, page.start), (parts + HEADER).view(I32)
            ahead = heads.keys(page.following, 0) + channel * PAGE
            int8_product(isa, 2, _SCORE_STRIDE, first, count, values, steps, target + channel, stride, ahead)
        for row in loop(count):
            part = parts + row * stride
            for at in loop(HEADER + heads.value_dim, HEADER, GROUP):
                part[at] = part.view(I32).load(at, GROUP).to(F32) * part[_FACTOR]

    @staticmethod
    def restore(heads: KvLayout, values: Pointer) -> None:
        for at in loop(heads.value_dim, step=GROUP):
            values[at] = hadamard(values.load(at, GROUP)) * (1 / GROUP)

    def _store_query(self, target: Pointer, query: Pointer, scale: Value) -> None:
        """After the room for its codes come its scale, and what undoes the keys' offset."""
        largest, total = self._isa.largest_byte, Variable(emit.constant(0, I32, GROUP))
        peak = rotate(query, self._heads.head_dim, self._more) + 1e-30
        for at in loop(self._heads.key_dim, step=GROUP):
            codes = fma(self._more.load(at, GROUP), largest / peak, ROUNDER).view(I32).to(I8)
            target.view(I8)[at] = codes
            total.value += codes.to(I32)
        target[_MAX_KEY_DIM] = peak * scale * (1 / (largest * GROUP))
        target.view(I32)[_MAX_KEY_DIM + 1] = total.value.fold() * -key_offset(self._isa)

    def _find_peaks(self, page: Page, row: Value, visible: Visible, scales: Pointer, part: Pointer) -> None:
        scores, about = self._scores + row * _SCORE_STRIDE, self._queries + (row * HEAD_STRIDE + _MAX_KEY_DIM)
        scale, correction = about[0], about.view(I32)[1]
        peaks, largest = Variable(zeros(PANEL) + NO_SCORE), Variable(emit.constant(1 << 23, I32, PANEL))
        for at in loop(page.stop, page.start, PANEL):
            own = (scores.view(I32).load(at, PANEL) + correction).to(F32) * scales.load(at, PANEL) * scale
            scores[at], peaks.value = own, emit.maximum(peaks.value, visible(at, own, NO_SCORE))
            value_scale = visible(at, scales.load(PAGE + at, PANEL), 0.0).view(I32)
            largest.value = emit.maximum(largest.value, value_scale)  # As an integer, NaN is the largest.
        part[PEAK] = peaks.value.fold(emit.maximum)
        part[_FACTOR] = largest.value.fold(emit.maximum).view(F32) * (1 / _LARGEST_WEIGHT) + 1e-35

    def _weigh(
        self, page: Page, row: Value, visible: Visible, scales: Pointer, weights: Pointer, part: Pointer
    ) -> None:
        """A weight includes its value's scale, so the second product can be in integers too."""
        scores, peak, inverse = self._scores + row * _SCORE_STRIDE, part[PEAK], 1.0 / part[_FACTOR]
        totals = Variable(zeros(PANEL))
        for at in loop(page.stop, page.start, PANEL):
            odds = exp2(scores.load(at, PANEL) - peak)
            totals.value += visible(at, odds, 0.0)
            weight = visible(at, odds * scales.load(PAGE + at, PANEL), 0.0)
            weights.view(I16)[at] = fma(weight, inverse, ROUNDER).view(I32).to(I16)
        part[TOTAL] = totals.value.fold()
