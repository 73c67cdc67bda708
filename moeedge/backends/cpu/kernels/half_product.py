"""Float32 rows times an FP16 panel: the inner loop of attention and of routers."""

from __future__ import annotations

from moeedge.backends.cpu.emit import Pointer, Value, Variable, fma, loop, rounded_up_to, subroutine
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.store.planes import PANEL

AHEAD = 32 * PANEL  # A panel is prefetched this many values ahead.


@subroutine
def half_product(
    isa: Isa, a: Pointer, lda: Value, m: Value, b: Pointer, k: Value, c: Pointer, ldc: Value
) -> None:
    """Computes c[m, PANEL] = a[m, k] @ b[k, PANEL]. Only `b` is FP16.

    `lda` and `ldc` are row strides. It may read and write rows past `m`, up to a whole tile.
    """
    for size in rounded_up_to(m, isa.tile_sizes):
        lanes = min(PANEL, isa.lanes * (4 if 2 * size <= isa.tile else 2))
        for column in loop(PANEL, step=lanes):
            targets = [c + (column + row * ldc) for row in range(size)]
            sums = [Variable(zeros(lanes)) for _ in targets]
            for index in loop(k):
                line = b + (index * PANEL + column)
                (line + AHEAD).prefetch()
                columns = isa.from_half(line.load(0, lanes))
                for row, total in enumerate(sums):
                    total.value = fma((a + row * lda)[index], columns, total.value)
            for each, total in zip(targets, sums, strict=True):
                each[0] = total.value
