"""The KV cache's layout, and the kernel that fills it."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I8, I16, I32, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel, Rows, SegmentRows, rms_norm
from moeedge.backends.cpu.kernels.inputs import hadamard
from moeedge.backends.cpu.kernels.int8_product import key_offset
from moeedge.backends.cpu.kernels.maths import ROUNDER, magnitudes, zeros
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.model.state import PAGE
from moeedge.store.planes import PANEL
from moeedge.store.weights import GROUP

SCALE_BYTES = 4  # In INT8, a position's key and its value each have a scale: the top half of a float.


class KvLayout(Record):
    """One layer's KV heads.

    In a page, a head has any scales, then its keys in panels of positions, and then its values in panels of
    channels. So one kind of product serves for both. In INT8, keys and values are rotated, and a panel's
    lines hold four channels of each key, or two positions of each channel of the values.
    """

    offset = integer()  # The bytes before this layer, in a page or among the windows.
    page_stride = integer()
    ring_pages = integer()  # A layer that keeps only its window uses this many pages in turn. Others have 0.
    element_bytes = integer()
    kv_heads = integer()
    gqa_group = integer()  # Query heads for each key/value head.
    head_dim = integer()
    value_head_dim = integer()
    key_dim = integer()  # These two include padding.
    value_dim = integer()

    @property
    def is_int8(self) -> Value:
        return self.element_bytes.equals(1)

    def page(self, segment: SegmentRows, head: Value, position: Value) -> Pointer:
        is_ring, number = self.ring_pages > 0, position // PAGE
        number = emit.select(is_ring, number % emit.maximum(self.ring_pages, 1), number)
        tensor = emit.select_pointer(is_ring, segment.windows, segment.kv_cache)
        head_bytes = self._scale_bytes + (self.key_dim + self.value_dim) * self.element_bytes * PAGE
        return tensor + (self.offset + number * self.page_stride + head * head_bytes)

    def keys(self, page: Pointer, first: Index) -> Pointer:
        """Returns the panel that starts at this place in the page."""
        return page + (self._scale_bytes + first * self.key_dim * self.element_bytes)

    def values(self, page: Pointer, channel: Index, first: Index) -> Pointer:
        """Returns a line of the panel that starts at this channel."""
        return self.keys(page, PAGE) + (channel * PAGE + first * PANEL) * self.element_bytes

    @property
    def _scale_bytes(self) -> Value:
        return emit.select(self.is_int8, SCALE_BYTES * PAGE, 0)


def key_scales(page: Pointer) -> Pointer:
    return page.view(I16)


def value_scales(page: Pointer) -> Pointer:
    return page.view(I16) + PAGE


def rotate(source: Pointer, channels: Value, target: Pointer) -> Value:
    """Pads a head with zeros, and rotates each group. Returns the largest size of a result."""
    for at in loop(channels, start=channels // GROUP * GROUP, step=GROUP):
        target[at] = zeros(GROUP)
    for at, lanes in emit.vector_loop(channels, GROUP):
        target[at] = source.load(at, lanes)
    peaks = Variable(emit.constant(0, I32, GROUP))
    for at in loop(channels, step=GROUP):
        target[at] = rotated = hadamard(target.load(at, GROUP))
        peaks.value = emit.maximum(peaks.value, magnitudes(rotated))
    return peaks.value.fold(emit.maximum).view(F32)


def _write_int8(
    isa: Isa, heads: KvLayout, page: Pointer, at: Value, key: Pointer, value: Pointer, scratch: Pointer
) -> None:
    def prepare(source: Pointer, channels: Value, scales: Pointer) -> Value:
        """The scale is rounded up, so no code passes 127."""
        bits = emit.minimum((rotate(source, channels, scratch) * (1 / 127) + 1e-30).view(I32), 0x7FC00000)
        scales[at] = (bits + 0xFFFF >> 16).to(I16)
        return 1.0 / (bits + 0xFFFF & -0x10000).view(F32)

    def codes(channel: Value, inverse: Value) -> Value:
        return fma(scratch.load(channel, PANEL), inverse, ROUNDER).view(I32)

    inverse = prepare(key, heads.head_dim, key_scales(page))
    column = heads.keys(page, at // PANEL * PANEL).view(I32) + at % PANEL
    for channel in loop(heads.key_dim, step=PANEL):
        words = (codes(channel, inverse) + key_offset(isa)).to(I8).view(I32)
        for word in range(PANEL // 4):
            column[(channel // 4 + word) * PANEL] = words.pick([word])

    inverse = prepare(value, heads.value_head_dim, value_scales(page))
    for channel in loop(heads.value_dim, step=PANEL):
        line, own = heads.values(page, channel, at & -2).view(I16), codes(channel, inverse).to(I16)
        line[0] = emit.select((at & 1) > 0, line.load(0, PANEL) & 0xFF | own << 8, own & 0xFF)


def _write_halves(isa: Isa, heads: KvLayout, page: Pointer, at: Value, key: Pointer, value: Pointer) -> None:
    column = heads.keys(page, at // PANEL * PANEL).view(I16) + at % PANEL
    for channel, lanes in emit.vector_loop(heads.value_head_dim, isa.lanes):
        line = heads.values(page, channel // PANEL * PANEL, at).view(I16)
        line[channel % PANEL] = isa.to_half(value.load(channel, lanes))
    for channel, lanes in emit.vector_loop(heads.head_dim, isa.lanes):
        halves = isa.to_half(key.load(channel, lanes))
        for lane in range(lanes):
            column[(channel + lane) * PANEL] = halves.pick([lane])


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
            key = self.keys.row(token) + kv_head * size
            value = self.values.row(token) + kv_head * heads.value_head_dim
            self._apply_rope(isa, key, self.key_gains, angles)
            page = heads.page(segment, kv_head, position)
            with when(heads.is_int8):
                _write_int8(isa, heads, page, position % PAGE, key, value, scratch)
            with when(heads.is_int8.equals(0)):
                _write_halves(isa, heads, page, position % PAGE, key, value)

    def _apply_rope(self, isa: Isa, head: Pointer, gains: Pointer, angles: Pointer) -> None:
        with when(self.eps > 0):
            rms_norm(isa, head, self.heads.head_dim, gains, self.eps)
        half = self.rotary_dim // 2
        for at, lanes in emit.vector_loop(half, isa.lanes):
            first, second = head.load(at, lanes), head.load(at + half, lanes)
            cos, sin = angles.load(at, lanes), angles.load(at + half, lanes)
            head[at], head[at + half] = first * cos - second * sin, fma(second, cos, first * sin)
