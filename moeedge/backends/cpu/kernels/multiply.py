"""The inner loop of nearly everything: INT4 or INT8 weights times a tile of INT8 inputs."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I32, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Matrix
from moeedge.backends.cpu.kernels.inputs import InputGroup
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.backends.cpu.layout import PANEL, STEPS, STREAMS, stream_bytes

MAX_ROWS = 256  # The most rows in one call. It is also the stride of the products.
_SIGN_BITS = 0x80808080 - (1 << 32)


@emit.subroutine
def multiply(
    isa: Isa, matrix: Pointer, row: Value, rows: Value, inputs: Pointer, count: Value, products: Pointer
) -> None:
    """Fills products[:count, :rows], using `rows` rows of a `Matrix` that start at `row`."""
    for bits in (4, 8):
        with when(Matrix(matrix).bits.equals(bits)):
            for slots in emit.rounded_up_to(count, isa.tile_sizes):
                _multiply_tile(isa, bits, slots, matrix, row, rows, inputs, products)


@emit.subroutine
def _multiply_tile(
    isa: Isa, bits: int, slots: int, record: Pointer, row: Value, rows: Value, inputs: Pointer, out: Pointer
) -> None:
    matrix = Matrix(record)
    groups = matrix.groups
    streams, scales = matrix.streams(row), matrix.scales(row)
    for panel in loop(rows // PANEL):
        sums = out + panel * PANEL
        bias = Variable(zeros(PANEL))
        with when(matrix.biased > 0):
            bias.value = matrix.biases(row).load(panel * PANEL, PANEL)
        for slot in range(slots):
            sums[slot * MAX_ROWS] = bias.value
        for group in loop(groups):
            index = panel * groups + group
            codes = [stream + index * stream_bytes(bits) for stream in streams]
            block = _Block(isa, bits, range(slots), codes, InputGroup(isa, inputs, group))
            block.add_to(sums, scales + index * PANEL)


class _Block:
    """One group of a panel's columns. A register of codes gives two planes, and each has its own sums.

    The planes are the low and the high nibbles. For INT8 with wide sums, they are two sets of rows.
    """

    def __init__(self, isa: Isa, bits: int, slots: range, codes: list[Pointer], inputs: InputGroup) -> None:
        self._isa = isa
        self._bits = bits
        self._slots = slots
        self._codes = codes
        self._inputs = inputs
        self._whole_bytes = bits == 8 and isa.wide_sums
        self._split_bytes = bits == 8 and not isa.wide_sums  # Narrow sums cannot hold INT8's products.

    def add_to(self, products: Pointer, scales: Pointer) -> None:
        rows = PANEL if self._split_bytes else PANEL // 2
        # Few slots leave registers free to take more rows at once, which reads whole cache lines.
        together = min(rows, self._isa.lanes << (self._isa.tile // len(self._slots)).bit_length() - 1)
        (scales + 2 * PANEL).prefetch()
        for first in loop(rows, step=together):
            starts = [first + at for at in range(0, together, self._isa.lanes)]
            for row, sums in zip(starts, self._sums(starts), strict=True):
                for plane in range(1 if self._split_bytes else 2):
                    shift = plane * PANEL // 2
                    self._scale(sums, plane, products + (row + shift), scales + (row + shift))

    def _sums(self, rows: list[Value]) -> list[list[list[Value]]]:
        """Returns the integer sums, indexed as [register of rows][slot][plane]."""
        isa = self._isa
        step_bytes = PANEL * self._bits // 2
        # A start word makes up for codes that are 8 too high. Whole bytes are 128 too high, unless signed.
        excess = 1 if not self._whole_bytes else 0 if isa.signed_planes else 16
        words = [self._inputs.start_word(slot)[0] * excess for slot in self._slots]
        sums = [[[word.splat(isa.lanes)] * 2 for word in words] for _ in rows]
        for step in range(STEPS):
            codes = self._codes[step % STREAMS] + step // STREAMS * step_bytes
            (codes + isa.bytes_ahead * self._bits // 4).prefetch(step_bytes)
            for row, by_slot in zip(rows, sums, strict=True):
                planes = self._planes(codes.view(I32) + row)
                for slot in self._slots:
                    quad = self._inputs.codes(slot).view(I32)[step].splat(isa.lanes)
                    by_slot[slot] = isa.dot(by_slot[slot], planes, quad)
        return sums

    def _planes(self, codes: Pointer) -> tuple[Value, Value]:
        packed = codes.load(0, self._isa.lanes)
        if self._whole_bytes:
            planes = packed, codes.load(PANEL // 2, self._isa.lanes)
            return (planes[0] ^ _SIGN_BITS, planes[1] ^ _SIGN_BITS) if self._isa.signed_planes else planes
        return packed & 0x0F0F0F0F, packed >> 4 & 0x0F0F0F0F

    def _scale(self, sums: list[list[Value]], plane: int, products: Pointer, scales: Pointer) -> None:
        isa = self._isa
        weight_scales = isa.from_half(scales.load(0, isa.lanes))
        for slot in self._slots:
            total = isa.total(sums[slot][plane])
            if self._split_bytes:  # Both nibbles' sums began with the offset, which only the high one needs.
                offset = isa.total(self._inputs.start_word(slot)[0].splat(isa.lanes))
                total += (isa.total(sums[slot][1]) << 4) - offset
            scaled = total.to(F32) * self._inputs.scale(slot)[0]
            products[slot * MAX_ROWS] = fma(scaled, weight_scales, products.load(slot * MAX_ROWS, isa.lanes))
