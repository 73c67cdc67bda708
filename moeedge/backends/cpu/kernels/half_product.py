"""Float32 rows times an FP16 panel: the inner loop of attention and of routers."""

from __future__ import annotations

from moeedge.backends.cpu.emit import Pointer, Value, Variable, fma, loop, rounded_up_to, subroutine
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.maths import zeros
from moeedge.backends.cpu.layout import HALF_PANEL

# How far a panel is prefetched, in values.
AHEAD = 32 * HALF_PANEL


@subroutine
def half_product(
    isa: Isa,
    add: bool,
    rows: Pointer,
    row_stride: Value,
    count: Value,
    panel: Pointer,
    depth: Value,
    target: Pointer,
    target_stride: Value,
) -> None:
    """target[count, HALF_PANEL] = (or +=) rows[count, depth] @ panel[depth, HALF_PANEL].

    It may read and write rows past `count`, up to a whole tile.
    """
    for size in rounded_up_to(count, isa.tile_sizes):
        lanes = min(HALF_PANEL, isa.lanes * (4 if 2 * size <= isa.tile else 2))
        for column in loop(HALF_PANEL, step=lanes):
            targets = [target + (column + row * target_stride) for row in range(size)]
            sums = [Variable(each.load(0, lanes) if add else zeros(lanes)) for each in targets]
            for index in loop(depth):
                line = panel + (index * HALF_PANEL + column)
                (line + AHEAD).prefetch()
                columns = isa.from_half(line.load(0, lanes))
                for row, total in enumerate(sums):
                    total.value = fma((rows + row * row_stride)[index], columns, total.value)
            for each, total in zip(targets, sums, strict=True):
                each[0] = total.value
