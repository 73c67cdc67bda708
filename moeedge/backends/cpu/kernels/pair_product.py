"""16-bit rows times an INT8 panel: the inner loop of attention over an INT8 KV cache."""

from __future__ import annotations

from itertools import product

from moeedge.backends.cpu.emit import (
    I16,
    I32,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    rounded_up_to,
    subroutine,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.store.planes import PANEL


@subroutine
def pair_product(
    isa: Isa, lda: int, a: Pointer, m: Value, b: Pointer, pairs: Value, c: Pointer, ldc: Value, ahead: Pointer
) -> None:
    """Computes c[m, PANEL] = a[m, 2 * pairs] @ b[2 * pairs, PANEL], in 32-bit integers.

    A word of `a` is a pair, and a line of `b` has a pair for each column. `lda` and `ldc` are row strides in
    words. It may read and write rows past `m`, up to a whole tile. Meanwhile it prefetches from `ahead`.
    """
    for size in rounded_up_to(m, isa.tile_sizes):
        registers = min(PANEL // isa.lanes, 4 if 2 * size <= isa.tile else 2)
        for column in loop(PANEL, step=registers * isa.lanes):
            places = list(product(range(size), range(registers)))
            sums = {place: Variable(constant(0, I32, isa.lanes)) for place in places}
            for pair in loop(pairs):
                (ahead + pair * 2 * PANEL).prefetch()
                line = b + 2 * (pair * PANEL + column)
                codes = [line.load(2 * isa.lanes * each, 2 * isa.lanes).to(I16) for each in range(registers)]
                for row in range(size):
                    own = a[pair + row * lda].splat(isa.lanes)
                    for each in range(registers):
                        sums[row, each].value = isa.dot_pairs(sums[row, each].value, codes[each], own)
            for row, each in places:
                c[row * ldc + column + each * isa.lanes] = sums[row, each].value
