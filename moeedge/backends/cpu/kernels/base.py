"""What a kernel is, and the records that most of them read."""

from __future__ import annotations

import math
from typing import ClassVar

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I8, I64, Index, Pointer, Value
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.maths import sum_of_squares
from moeedge.backends.cpu.records import Record, integer, pointer, record
from moeedge.store.planes import LINE_BYTES, PANEL, STREAMS
from moeedge.store.weights import GROUP


class Kernel(Record):
    """A kernel's fields are its arguments. Its tasks may run in any order, on any thread."""

    all: ClassVar[list[type[Kernel]]] = []

    def __init_subclass__(cls) -> None:
        Kernel.all.append(cls)

    def tasks(self, isa: Isa) -> Index:
        return 1

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        """`scratch` is this thread's own float32 memory."""
        raise NotImplementedError


class SegmentRows(Record):
    """The rows of a batch that belong to one sequence, and that sequence's state."""

    first = integer()
    stop = integer()
    position = integer()  # The first row's position in its sequence.
    kv_cache = pointer(I8)
    windows = pointer(I8)  # The KV cache of the layers that keep only their sliding window.
    recurrent_state = pointer(F32)

    def position_of(self, row: Value) -> Value:
        return self.position + row - self.first


class Batch(Record):
    """The rows to work on. In the last layer they start at the first row whose logits are wanted."""

    first = integer()
    count = integer()
    longest = integer()  # The most of these rows that belong to one segment.
    segment_count = integer()
    segments = record(SegmentRows)

    def split(self, task: Value) -> tuple[SegmentRows, Value]:
        """Returns the task's segment, and the task's number within that segment."""
        return self.segments.at(task % self.segment_count), task // self.segment_count


class Rows(Record):
    """A float32 vector for each token, padded with zeros to a whole group."""

    data = pointer(F32)
    stride = integer()
    width = integer()

    def row(self, token: Index) -> Pointer:
        return self.data + token * self.stride

    def inverse_rms(self, isa: Isa, token: Value, eps: Value) -> Value:
        return inverse_rms(isa, self.row(token), self.width, eps)


def inverse_rms(isa: Isa, row: Pointer, width: Value, eps: Value) -> Value:
    root = emit.sqrt(sum_of_squares(isa, row, width) / width.to(F32) + eps)
    return emit.select(root < math.inf, 1.0 / root, math.nan)  # An overflow must not turn into zeros.


def rms_norm(isa: Isa, x: Pointer, width: Value, gains: Pointer, eps: Value) -> None:
    scale = inverse_rms(isa, x, width, eps)
    for at, lanes in emit.vector_loop(width, isa.lanes):
        x[at] = x.load(at, lanes) * scale * gains.load(at, lanes)


class Matrix(Record):
    factors = pointer(F32)  # For each input: the norm's gain divided by the AWQ scale.
    bits = integer()
    lowest_code = integer()
    scale_bytes = integer()
    rows = integer()
    groups = integer()
    biased = integer()
    rotated = integer()
    column = integer()  # Where its outputs start, in a row that several matrices fill.

    def streams(self, row: Index) -> list[Pointer]:
        """Returns where this row's panel starts in each stream of codes."""
        return [self._stream(each) + self._stream_bytes(row) for each in range(STREAMS)]

    def scales(self, row: Index) -> Pointer:
        return self._stream(STREAMS) + self._blocks(row) * PANEL * self.scale_bytes

    def biases(self, row: Index) -> Pointer:
        return self.scales(self.rows).view(F32) + row

    def _stream(self, stream: int) -> Pointer:
        return (self.factors + self.groups * GROUP).view(I8) + stream * self._stream_bytes(self.rows)

    def _stream_bytes(self, rows: Index) -> Value:
        return self._blocks(rows) * self.bits * LINE_BYTES

    def _blocks(self, rows: Index) -> Value:
        return rows // PANEL * self.groups


class Dispatch(Record):
    """Says which tokens each matrix of a set, such as a layer's experts, multiplies.

    Each pair of a token and a matrix has a slot. A tile is `isa.tile` slots with one matrix, and a
    span is all of one matrix's tiles. Spans are in the order of their matrices.
    """

    totals = pointer(I64)  # The number of spans, then the number of tiles.
    span_starts = pointer(I64)  # Each span's first tile, and one more entry for the end.
    tile_matrices = pointer(I64)
    tile_counts = pointer(I64)
    slot_tokens = pointer(I64)
    slot_gates = pointer(F32)
    slot_choices = pointer(I64)  # The slot's place among the choices of all tokens.

    @property
    def spans(self) -> Value:
        return self.totals[0]

    @property
    def tiles(self) -> Value:
        return self.totals[1]

    def matrix_of(self, span: Value) -> Value:
        return self.tile_matrices[self.span_starts[span]]
