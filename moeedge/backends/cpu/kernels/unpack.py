"""From bit planes to one byte for each code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import I32, Index, Pointer, Value, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Matrix
from moeedge.store.planes import EACH_BYTE, LINE_BYTES, LINE_WORDS, PANEL, PLANES, STEPS, STREAMS, Plane

# 8-bit codes are left out. Sums of 16 bits need their two planes apart.
UNPACKED_WIDTHS = 2, 3, 4, 5, 6
UNPACKED_BYTES = 1 << 20  # The room for unpacked codes in each thread's scratch memory.
STEP_WORDS = 2 * LINE_WORDS  # An unpacked step has a line for each half of the panel.


class PackedBlock:
    """A block's codes, as they are stored."""

    def __init__(self, isa: Isa, bits: int, streams: Sequence[Pointer], index: Value) -> None:
        self._isa = isa
        self._bits = bits
        self._streams = [stream + index * (bits * LINE_BYTES) for stream in streams]

    def prefetch(self, step: int) -> None:
        turn, stream = divmod(step, STREAMS)
        ahead = self._isa.bytes_ahead * max(self._bits, 4) // 4  # Narrow codes need as many bytes on the way.
        for line in range(turn * self._bits // 4, (turn + 1) * self._bits // 4):
            (self._streams[stream] + (line * LINE_BYTES + ahead)).prefetch()

    def load(self, planes: Sequence[Plane], step: int, half: int, row: Index) -> Value:
        """Returns a register of codes, with each plane's bits at their place in a byte."""
        turn, stream = divmod(step, STREAMS)
        fields = []
        for plane in planes:
            line, shift = plane.locate(turn)
            words = self._streams[stream].view(I32).load(row + line * LINE_WORDS, self._isa.lanes)
            distance = shift + 4 * half - plane.place
            moved = words >> distance if distance >= 0 else words << -distance
            fields.append(moved & ((1 << plane.width) - 1 << plane.place) * EACH_BYTE)
        return reduce(or_, fields)


class UnpackedBlock:
    """A block's codes, as `unpack_rows` leaves them."""

    def __init__(self, isa: Isa, unpacked: Pointer, index: Value) -> None:
        self._isa = isa
        self._words = unpacked.view(I32) + index * (STEPS * STEP_WORDS)

    def prefetch(self, step: int) -> None:
        """They are in the core's cache already."""

    def load(self, planes: Sequence[Plane], step: int, half: int, row: Index) -> Value:
        return self.at(step, half).load(row, self._isa.lanes)

    def at(self, step: int, half: int) -> Pointer:
        return self._words + (step * STEP_WORDS + half * LINE_WORDS)


def planes_for(isa: Isa, planes: Sequence[Plane]) -> Sequence[Plane]:
    """Sums of 16 bits take the codes without their low zero bits, so that more steps fit in them."""
    return planes if isa.wide_sums else [each._replace(place=each.place - planes[0].place) for each in planes]


@emit.subroutine
def unpack_rows(isa: Isa, record: Pointer, row: Value, rows: Value, unpacked: Pointer) -> None:
    """Unpacks `rows` rows of a `Matrix` that start at `row`, so that many tiles can use them."""
    matrix = Matrix(record)
    streams = matrix.streams(row)
    for bits in UNPACKED_WIDTHS:
        with when(matrix.bits.equals(bits)):
            planes = planes_for(isa, PLANES[bits])
            for index in loop(rows // PANEL * matrix.groups):
                source, target = PackedBlock(isa, bits, streams, index), UnpackedBlock(isa, unpacked, index)
                for first in loop(LINE_WORDS, step=isa.lanes):
                    for step in range(STEPS):
                        source.prefetch(step)
                        for half in range(2):
                            target.at(step, half)[first] = source.load(planes, step, half, first)
