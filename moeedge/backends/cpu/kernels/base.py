"""What a kernel is, and the records that most of them read."""

from __future__ import annotations

from typing import ClassVar

from moeedge.backends.cpu.emit import F32, I8, I16, I64, Index, Pointer, Value, float_intrinsic, select, spans
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.maths import sum_of_squares
from moeedge.backends.cpu.layout import PANEL, STREAMS, stream_bytes
from moeedge.backends.cpu.records import Record, integer, pointer, record
from moeedge.store.weights import GROUP


class Kernel(Record):
    """Its fields are its arguments. Its tasks may run in any order, on any thread."""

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
    kv_cache = pointer(I16)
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
    """A float32 vector for each token, with zeros after it up to a whole group."""

    data = pointer(F32)
    stride = integer()
    width = integer()

    def row(self, token: Index) -> Pointer:
        return self.data + token * self.stride

    def inverse_rms(self, isa: Isa, token: Value, eps: Value) -> Value:
        return inverse_rms(isa, self.row(token), self.width, eps)


def inverse_rms(isa: Isa, row: Pointer, width: Value, eps: Value) -> Value:
    root = float_intrinsic("sqrt", sum_of_squares(isa, row, width) / width.to(F32) + eps)
    return select(root < float("inf"), 1.0 / root, float("nan"))  # An overflow must not pass as zeros.


def normalise(isa: Isa, run: Pointer, width: Value, gains: Pointer, eps: Value) -> None:
    scale = inverse_rms(isa, run, width, eps)
    for at, lanes in spans(width, isa.lanes):
        run[at] = run.load(at, lanes) * scale * gains.load(at, lanes)


class Matrix(Record):
    factors = pointer(F32)  # For each input: the norm's gain over the AWQ scale.
    bits = integer()
    rows = integer()
    groups = integer()
    biased = integer()
    column = integer()  # Where its outputs start, in a row that several matrices fill.

    def streams(self, row: Index) -> list[Pointer]:
        """Where this row's panel starts in each stream of codes."""
        return [
            self._stream(stream) + self._blocks(row) * stream_bytes(self.bits) for stream in range(STREAMS)
        ]

    def scales(self, row: Index) -> Pointer:
        return self._stream(STREAMS).view(I16) + self._blocks(row) * PANEL

    def biases(self, row: Index) -> Pointer:
        return self.scales(self.rows).view(F32) + row

    def _stream(self, stream: int) -> Pointer:
        length = self._blocks(self.rows) * stream_bytes(self.bits)
        return (self.factors + self.groups * GROUP).view(I8) + stream * length

    def _blocks(self, rows: Index) -> Value:
        return rows // PANEL * self.groups


class Dispatch(Record):
    """Which tokens each matrix of a bank multiplies.

    Each pair of a token and a matrix has a slot. A tile is `isa.tile` slots with one matrix, and a
    segment is all of one matrix's tiles. Segments are in the order of their matrices.
    """

    totals = pointer(I64)  # Segments, then tiles.
    span_starts = pointer(I64)  # Each one's first tile, and one more entry for the end.
    tile_matrices = pointer(I64)
    tile_counts = pointer(I64)
    slot_tokens = pointer(I64)
    slot_gates = pointer(F32)

    @property
    def segments(self) -> Value:
        return self.totals[0]

    @property
    def tiles(self) -> Value:
        return self.totals[1]

    def matrix_of(self, segment: Value) -> Value:
        return self.tile_matrices[self.span_starts[segment]]
