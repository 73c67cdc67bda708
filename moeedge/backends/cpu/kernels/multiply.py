"""The inner loop of nearly everything: weights of any width times a tile of INT8 inputs."""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import or_

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I16, I32, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Matrix
from moeedge.backends.cpu.kernels.inputs import InputGroup
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.store.planes import EACH_BYTE, LINE_BYTES, LINE_WORDS, PANEL, PLANES, STEPS, STREAMS, Plane
from moeedge.store.weights import SCALE_SHIFT, WIDTHS

MAX_ROWS = 256  # The most rows in one call. It is also the stride of the products.
_SIGN_BITS = 0x80808080 - (1 << 32)

Sums = list[list[list[Value]]]  # Indexed as [register of rows][slot][half of the panel].


@emit.subroutine
def multiply(
    isa: Isa, matrix: Pointer, row: Value, rows: Value, inputs: Pointer, count: Value, products: Pointer
) -> None:
    """Fills products[:count, :rows], using `rows` rows of a `Matrix` that start at `row`."""
    for bits in WIDTHS:
        with when(Matrix(matrix).bits.equals(bits)):
            for slots in emit.rounded_up_to(count, isa.tile_sizes):
                _multiply_tile(isa, bits, slots, matrix, row, rows, inputs, products)


@emit.subroutine
def _multiply_tile(
    isa: Isa, bits: int, slots: int, record: Pointer, row: Value, rows: Value, inputs: Pointer, out: Pointer
) -> None:
    matrix = Matrix(record)
    groups, scale_bytes = matrix.groups, matrix.scale_bytes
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
            codes = [stream + index * (bits * LINE_BYTES) for stream in streams]
            block = _Block(isa, bits, range(slots), codes, InputGroup(isa, inputs, group))
            block.add_to(sums, scales + index * PANEL * scale_bytes, scale_bytes)


class _Block:
    """One group of a panel's columns. A word has codes for both halves of the panel, with a sum for each."""

    def __init__(self, isa: Isa, bits: int, slots: range, codes: list[Pointer], inputs: InputGroup) -> None:
        self._isa = isa
        self._bits = bits
        self._slots = slots
        self._codes = codes
        self._inputs = inputs
        self._signed = bits == 8 and isa.signed_codes  # Smaller codes are the same, signed or not.

    def add_to(self, products: Pointer, scales: Pointer, scale_bytes: Value) -> None:
        isa = self._isa
        # Few slots leave registers free to take more rows at once, which reads whole cache lines.
        together = min(LINE_WORDS, isa.lanes << (isa.tile // len(self._slots)).bit_length() - 1)
        (scales + 4 * PANEL).prefetch()
        for first in loop(LINE_WORDS, step=together):
            starts = [first + at for at in range(0, together, isa.lanes)]
            for start, by_slot in zip(starts, self._sums(starts), strict=True):
                for half in range(2):
                    row = start + half * LINE_WORDS
                    weight_scales = _load_scales(isa, scales + row * scale_bytes, scale_bytes)
                    for slot in self._slots:
                        scaled = by_slot[slot][half].to(F32) * self._inputs.scale(slot)[0]
                        at = row + slot * MAX_ROWS
                        products[at] = fma(scaled, weight_scales, products.load(at, isa.lanes))

    def _sums(self, rows: list[Value]) -> Sums:
        isa, planes = self._isa, PLANES[self._bits]
        zero = emit.constant(0, I32, isa.lanes)
        starts = [zero if self._signed else self._inputs.start(x)[0].splat(isa.lanes) for x in self._slots]
        totals = [[[start, start] for start in starts] for _ in rows]
        if isa.wide_sums:
            return self._add_steps(totals, rows, planes, range(STEPS))

        # These sums have 16 bits. They cannot hold even one step of 8-bit codes, so each plane goes alone.
        for part in [planes] if self._bits < 8 else [(plane,) for plane in planes]:
            place = part[0].place
            lowered = tuple(plane._replace(place=plane.place - place) for plane in part)
            run = _steps_without_overflow(sum(plane.width for plane in part))
            for first in range(0, STEPS, run):
                empty = [[[zero, zero] for _ in starts] for _ in rows]
                sums = self._add_steps(empty, rows, lowered, range(first, first + run))
                for row, slot, half in product(range(len(rows)), self._slots, range(2)):
                    totals[row][slot][half] += isa.widen(sums[row][slot][half], 1 << place)
        return totals

    def _add_steps(self, sums: Sums, rows: list[Value], planes: tuple[Plane, ...], steps: range) -> Sums:
        isa = self._isa
        for step in steps:
            turn, lines = step // STREAMS, self._codes[step % STREAMS]
            for line in range(turn * self._bits // 4, (turn + 1) * self._bits // 4):
                (lines + (line * LINE_BYTES + isa.bytes_ahead * self._bits // 4)).prefetch()
            for row, by_slot in zip(rows, sums, strict=True):
                codes = [self._unpack(lines.view(I32) + row, planes, turn, half) for half in range(2)]
                for slot in self._slots:
                    quad = self._inputs.codes(slot).view(I32)[step].splat(isa.lanes)
                    by_slot[slot] = isa.dot(by_slot[slot], codes, quad)
        return sums

    def _unpack(self, lines: Pointer, planes: tuple[Plane, ...], turn: int, half: int) -> Value:
        """Moves each plane's bits to their place in a byte."""
        fields = []
        for plane in planes:
            line, shift = plane.locate(turn)
            words = lines.load(line * LINE_WORDS, self._isa.lanes)
            distance = shift + 4 * half - plane.place
            moved = words >> distance if distance >= 0 else words << -distance
            fields.append(moved & ((1 << plane.width) - 1 << plane.place) * EACH_BYTE)
        codes: Value = reduce(or_, fields)
        return codes ^ _SIGN_BITS if self._signed else codes


def _steps_without_overflow(bits: int) -> int:
    """A step adds two products to a 16-bit sum. Eight steps of 4-bit codes reach 8 * 2 * 15 * 127 < 2^15."""
    return min(STEPS, 128 >> bits)


def _load_scales(isa: Isa, scales: Pointer, scale_bytes: Value) -> Value:
    halves = Variable((scales.load(0, isa.lanes).to(I16) & 0xFF) << SCALE_SHIFT)
    with when(scale_bytes > 1):
        halves.value = scales.view(I16).load(0, isa.lanes)
    return isa.from_half(halves.value)
