"""Integer rows times an INT8 panel: the inner loop of attention over an INT8 KV cache."""

from __future__ import annotations

from itertools import product

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import I16, I32, Pointer, Value, Variable, loop
from moeedge.backends.cpu.isa import Isa
from moeedge.store.planes import PANEL


def key_offset(isa: Isa) -> int:
    """What is added to the codes of a panel that is multiplied by bytes."""
    return 0 if isa.signed_codes else 128


@emit.subroutine
def int8_product(
    isa: Isa,
    run: int,
    lda: int,
    a: Pointer,
    m: Value,
    b: Pointer,
    k: Value,
    c: Pointer,
    ldc: Value,
    ahead: Pointer,
) -> None:
    """Computes c[m, PANEL] = a[m, run * k] @ b[run * k, PANEL], in 32-bit integers.

    A word of `a` has a `run` of 4 bytes or of 2 larger integers. A line of `b` has as many bytes for each
    column. `lda` and `ldc` are row strides in words. It may read and write rows past `m`, up to a whole tile.
    Meanwhile it prefetches from `ahead`.
    """
    for size in emit.rounded_up_to(m, isa.tile_sizes):
        registers = min(PANEL // isa.lanes, 4 if 2 * size <= isa.tile else 2)
        for column in loop(PANEL, step=registers * isa.lanes):
            places = list(product(range(size), range(registers)))
            sums = {place: Variable(emit.constant(0, I32, isa.lanes)) for place in places}
            for step in loop(k):
                (ahead + step * run * PANEL).prefetch(run * PANEL)
                line, width = b + run * (step * PANEL + column), run * isa.lanes
                codes = [line.load(width * each, width) for each in range(registers)]
                codes = [each.view(I32) if run == 4 else each.to(I16) for each in codes]
                for row in range(size):
                    word = a[step + row * lda].splat(isa.lanes)
                    for each in range(registers):
                        add = _add_bytes if run == 4 else type(isa).dot_pairs
                        sums[row, each].value = add(isa, sums[row, each].value, codes[each], word)
            for row, each in places:
                c[row * ldc + column + each * isa.lanes] = sums[row, each].value


def _add_bytes(isa: Isa, total: Value, codes: Value, word: Value) -> Value:
    if isa.wide_sums:
        return isa.dot([total], [codes], word)[0]
    if isa.largest_byte < 64:
        return total + isa.widen(isa.dot([emit.constant(0, I32, isa.lanes)], [codes], word)[0], 1)
    codes, word = codes.view(I16), word.view(I16)
    total = isa.dot_pairs(total, codes & 0xFF, (word << 8).shift_signed(8))
    return isa.dot_pairs(total, codes >> 8, word.shift_signed(8))
