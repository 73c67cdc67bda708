"""The inner loop of nearly everything: weights of any width times a tile of INT8 inputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I16, I32, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Matrix
from moeedge.backends.cpu.kernels.inputs import InputGroup
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.backends.cpu.kernels.unpack import UNPACKED_WIDTHS, PackedBlock, UnpackedBlock, planes_for
from moeedge.store.planes import LINE_WORDS, PANEL, PLANES, STEPS, Plane
from moeedge.store.weights import SCALE_SHIFT, WIDTHS

MAX_ROWS = 256  # The most rows in one call. It is also the stride of the products.
_LEAST_SUMS = 8  # A core can have about this many dot products under way.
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
                _multiply_tile(isa, bits, slots, matrix, row, rows, inputs, products, None)


@emit.subroutine
def multiply_unpacked(
    isa: Isa, matrix: Pointer, row: Value, rows: Value, inputs: Pointer, products: Pointer, unpacked: Pointer
) -> None:
    """Does the same for a whole tile, with the codes from `unpack_rows`."""
    for bits in UNPACKED_WIDTHS:
        with when(Matrix(matrix).bits.equals(bits)):
            # With wide sums, unpacked codes of every width are alike, so one function serves for all.
            _multiply_tile(
                isa, 4 if isa.wide_sums else bits, isa.tile, matrix, row, rows, inputs, products, unpacked
            )


@emit.subroutine
def _multiply_tile(
    isa: Isa,
    bits: int,
    slots: int,
    record: Pointer,
    row: Value,
    rows: Value,
    inputs: Pointer,
    out: Pointer,
    unpacked: Pointer | None,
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
            codes = (
                UnpackedBlock(isa, unpacked, index) if unpacked else PackedBlock(isa, bits, streams, index)
            )
            block = _Block(isa, bits, range(slots), codes, InputGroup(isa, inputs, group))
            block.add_to(sums, scales + index * PANEL * scale_bytes, scale_bytes)


class _Block:
    """One group of a panel's columns. A word has codes for both halves of the panel, with a sum for each."""

    def __init__(
        self, isa: Isa, bits: int, slots: range, codes: PackedBlock | UnpackedBlock, inputs: InputGroup
    ) -> None:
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
        indices = list(product(range(len(rows)), self._slots, range(2)))

        def empty() -> Sums:
            return [[[zero, zero] for _ in starts] for _ in rows]

        if isa.wide_sums:
            # With few sums, each dot product would wait for the one before it. So the steps take turns.
            chains = [totals, *(empty() for _ in range(_LEAST_SUMS // len(indices) - 1))]
            for step in range(STEPS):
                self._add_steps(chains[step % len(chains)], rows, planes, [step])
            for sums, (row, slot, half) in product(chains[1:], indices):
                totals[row][slot][half] += sums[row][slot][half]
            return totals

        # These sums have 16 bits. They cannot hold even one step of 8-bit codes, so each plane goes alone.
        for part in [planes] if self._bits < 8 else [(plane,) for plane in planes]:
            run = _steps_without_overflow(sum(plane.width for plane in part))
            for first in range(0, STEPS, run):
                self._add_steps(sums := empty(), rows, planes_for(isa, part), range(first, first + run))
                for row, slot, half in indices:
                    totals[row][slot][half] += isa.widen(sums[row][slot][half], 1 << part[0].place)
        return totals

    def _add_steps(
        self, sums: Sums, rows: list[Value], planes: Sequence[Plane], steps: Sequence[int]
    ) -> None:
        isa = self._isa
        for step in steps:
            self._codes.prefetch(step)
            for row, by_slot in zip(rows, sums, strict=True):
                codes = [self._codes.load(planes, step, half, row) for half in range(2)]
                if self._signed:
                    codes = [each ^ _SIGN_BITS for each in codes]
                for slot in self._slots:
                    quad = self._inputs.codes(slot).view(I32)[step].splat(isa.lanes)
                    by_slot[slot] = isa.dot(by_slot[slot], codes, quad)


def _steps_without_overflow(bits: int) -> int:
    """A step adds two products to a 16-bit sum. Eight steps of 4-bit codes reach 8 * 2 * 15 * 127 < 2^15."""
    return min(STEPS, 128 >> bits)


def _load_scales(isa: Isa, scales: Pointer, scale_bytes: Value) -> Value:
    """Loads the scales in both forms, because a branch here would make LLVM spill the sums."""
    from_bytes = (scales.load(0, isa.lanes).to(I16) & 0xFF) << SCALE_SHIFT
    # With one-byte scales this load is not used. It then starts earlier, so that it stays in the matrix.
    halves = (scales + (scale_bytes - 2) * isa.lanes).view(I16).load(0, isa.lanes)
    return isa.from_half(emit.select(scale_bytes > 1, halves, from_bytes))
