"""The inner loop of nearly everything: INT4 or INT8 weights times a tile of INT8 inputs."""

from __future__ import annotations

from moeedge.backends.cpu.emit import (
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    builder,
    fma,
    loop,
    rounded_up_to,
    subroutine,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.inputs import InputGroup
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.backends.cpu.layout import PANEL, group_bytes
from moeedge.backends.cpu.records import CACHE_LINE
from moeedge.store.weights import GROUP

STRIP = 4 * PANEL  # The most rows in one call, and the stride of its products.

_STEPS = GROUP // 4
_GROUPS_AHEAD, _INPUTS_AHEAD = 1, 2


@subroutine
def multiply(
    isa: Isa,
    bits: Value,
    weights: Pointer,
    rows: Value,
    groups: Value,
    inputs: Pointer,
    count: Value,
    products: Pointer,
    upcoming: Pointer,
) -> None:
    """products[slot, row], for a strip of a matrix. `upcoming` is the strip to be read after this one."""
    for width in (4, 8):
        with when(bits.equals(width)):
            for slots in rounded_up_to(count, isa.tile_sizes):
                _multiply_strip(isa, width, slots, weights, rows // PANEL, groups, inputs, products, upcoming)


@subroutine
def _multiply_strip(
    isa: Isa,
    bits: int,
    slots: int,
    weights: Pointer,
    panels: Value,
    groups: Value,
    inputs: Pointer,
    products: Pointer,
    upcoming: Pointer,
) -> None:
    size = group_bytes(bits)
    for panel in loop(panels):
        for slot in range(slots):
            products[slot * STRIP + panel * PANEL] = zeros(PANEL)
    # Panels take turns, as several streams at once draw more from memory than one.
    for group in loop(groups):
        tile = InputGroup(isa, inputs, group)
        for at in range(0, slots * InputGroup.SLOT_BYTES + CACHE_LINE - 8, CACHE_LINE):
            (InputGroup(isa, inputs, group + _INPUTS_AHEAD).codes(0) + at).prefetch()
        later = group + _GROUPS_AHEAD
        choices = weights + later * size, upcoming + (later - groups) * size
        ahead = Pointer(builder().select((later < groups).ir, *(choice.ir for choice in choices)), I8)
        for panel in loop(panels):
            start = panel * groups * size
            _multiply_group(
                isa,
                bits,
                slots,
                weights + (start + group * size),
                tile,
                products + panel * PANEL,
                ahead + start,
            )


def _multiply_group(
    isa: Isa, bits: int, slots: int, codes: Pointer, tile: InputGroup, products: Pointer, ahead: Pointer
) -> None:
    """Each pass keeps two registers of sums for every slot."""
    size = group_bytes(bits)
    by_nibbles = bits == 8 and not isa.wide_sums  # Narrow sums cannot hold INT8's products.
    passes = (PANEL if by_nibbles else PANEL // 2) // isa.lanes
    scales = (codes + (size - 2 * PANEL)).view(I16)
    for index in loop(passes):
        row = index * isa.lanes
        lines = [ahead + index * (size // passes) + at for at in range(0, size // passes, CACHE_LINE)]
        sums = _sums(isa, bits, slots, codes + row * 4, tile, lines)
        for half in range(1 if by_nibbles else 2):
            first = row + half * PANEL // 2
            weight_scales = isa.from_half(scales.load(first, isa.lanes))
            for slot in range(slots):
                total = isa.total(sums[slot][half])
                if by_nibbles:
                    total += (isa.total(sums[slot][1]) << 4) - isa.total(
                        tile.start_word(slot)[0].splat(isa.lanes)
                    )
                at = first + slot * STRIP
                products[at] = fma(
                    total.to(F32) * tile.scale(slot)[0], weight_scales, products.load(at, isa.lanes)
                )


def _sums(
    isa: Isa, bits: int, slots: int, codes: Pointer, tile: InputGroup, lines_ahead: list[Pointer]
) -> list[list[Value]]:
    """[slot][plane], where the planes are the low and high nibbles, or two sets of INT8 rows."""
    whole_bytes = bits == 8 and isa.wide_sums
    starts = [
        (tile.start_word(slot)[0] * (16 if whole_bytes else 1)).splat(isa.lanes) for slot in range(slots)
    ]
    sums = [[start, start] for start in starts]
    words = codes.view(I32)
    for step in range(_STEPS):
        for line in lines_ahead[step::_STEPS]:
            line.prefetch()
        at = step * PANEL * bits // 8
        packed = words.load(at, isa.lanes)
        if whole_bytes:
            planes = packed, words.load(at + PANEL // 2, isa.lanes)
        else:
            planes = packed & 0x0F0F0F0F, packed >> 4 & 0x0F0F0F0F
        for slot in range(slots):
            quad = tile.codes(slot).view(I32)[step].splat(isa.lanes)
            sums[slot] = isa.dot(sums[slot], planes, quad)
    return sums
