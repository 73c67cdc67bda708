"""The one quantised product, for a single token, a batch or a prompt. It uses the INT8 tensor cores.

A warp takes 64 rows of a matrix. A stored word is already what a tensor core wants in a register, so weights
go from memory to the tensor cores with no stop in shared memory, and the loop has no barrier. Each group's
sums are exact integers, and are then scaled and added in a fixed order. So a token's result does not depend
on the other tokens, or on their number.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda import state
from moeedge.backends.cuda.kernels import ptx
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.inputs import RECORD, ROUNDER, ROUNDER_BITS, SCALES, TILE, find_record
from moeedge.backends.cuda.kernels.weights import (
    LINE,
    find_matrix,
    high_row_factor,
    load_scales,
    lowest_code,
    unpack,
    unpack_scales,
)

BLOCK_ROWS = tl.constexpr(state.BLOCK_ROWS)
_ROW_BYTES = tl.constexpr(4 * state.BLOCK_ROWS)  # In shared memory, what a warp has for one token.


@triton.jit
def multiply(
    weights: tl.tensor,
    bank: tl.tensor,
    matrix: tl.tensor,
    first_block: tl.tensor,
    inputs: tl.tensor,
    first_slot: tl.tensor,
    count: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    WARPS: tl.constexpr,
    SPLIT: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiplies blocks of rows by the inputs in `count` slots, which is at most TOKENS.

    SPLIT warps share each block's groups. It gives the shared memory in which `load_result` finds the sums,
    and the matrix's biases.
    """
    TILES: tl.constexpr = (TOKENS + TILE - 1) // TILE
    bits, codes, stream_words, scales, biases = find_matrix(weights, bank, matrix, GROUPS, SCALE_BITS)
    thread = tl.arange(0, 32 * WARPS)
    warp, stream, four_rows = thread // 32, thread % 4, thread // 4 % 4
    first_group = warp % SPLIT
    panel = 2 * (first_block + warp // SPLIT) + thread // 16 % 2
    codes += stream * stream_words + panel * bits * (GROUPS * LINE) + 4 * four_rows
    scales += panel * (GROUPS * SCALE_BITS) + four_rows * (SCALE_BITS // 8)
    # With one tile, the lanes of an empty slot read the last token again, which costs the L2 cache nothing.
    slot = tl.minimum(thread // 4 % TILE, count - 1) if TILES == 1 else thread // 4 % TILE
    records = find_record(inputs, first_slot, 0, GROUPS)
    x = records + slot * 16 + 4 * stream, records + SCALES + 4 * stream

    zero = tl.zeros(thread.shape, tl.float32)
    totals = ((zero,) * 16,) * TILES
    for index in tl.static_range(len(WIDTHS)):
        if len(WIDTHS) == 1 or bits == WIDTHS[index]:
            totals = _sum_groups(
                codes, scales, x, first_group, count, WIDTHS[index], GROUPS, SCALE_BITS, SPLIT, TILES
            )

    shared = ptx.allocate_shared(WARPS * TILES * TILE * BLOCK_ROWS)
    for tile in tl.static_range(TILES):
        # Odd results are for odd tokens, and the last two for the high rows. Unused sums cost nothing.
        for column in tl.static_range(0, 4, 2 if TOKENS == 1 else 1):
            token = 2 * stream + (tile * TILE + column % 2)
            quad = thread // 16 % 2 * 8 + four_rows + column // 2 * 4
            sums = totals[tile]
            rows = sums[column], sums[4 + column], sums[8 + column], sums[12 + column]
            ptx.store_four_shared(_place(shared, warp, token, quad, TILES), rows)
    tl.debug_barrier()
    return shared, biases


@triton.jit
def load_result(
    shared: tl.tensor, block: tl.constexpr, token: tl.tensor, SPLIT: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """Sixteen threads take each token. Each gets four neighbouring rows of one of the program's blocks."""
    TILES: tl.constexpr = (TOKENS + TILE - 1) // TILE
    quad = tl.arange(0, token.shape[0]) % 16
    at = _place(shared, block * SPLIT, token & (TOKENS - 1), quad, TILES)
    y = ptx.load_four_shared(at)
    for warp in tl.static_range(1, SPLIT):
        part = ptx.load_four_shared(at + warp * TILES * TILE * _ROW_BYTES)
        y = y[0] + part[0], y[1] + part[1], y[2] + part[2], y[3] + part[3]
    return y


@triton.jit
def _place(
    shared: tl.tensor, warp: tl.tensor, token: tl.tensor, quad: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """The XOR puts the tokens that are stored together in different banks."""
    return shared + (token + warp * (TILES * TILE)) * _ROW_BYTES + (quad ^ token & 6) * 16


@triton.jit
def _sum_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tuple,
    first_group: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    SPLIT: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """Each turn asks for the next group's weights and scales before it multiplies its own.

    With one tile they come into registers. Several tiles need those for their sums, so they use the L2 cache.
    """
    zero = tl.zeros(first_group.shape, tl.float32)
    totals = ((zero,) * 16,) * TILES
    own = tl.minimum(first_group, GROUPS - 1) if SPLIT > GROUPS else first_group
    codes, scales, x = codes + own * (BITS * LINE), scales + own * SCALE_BITS, _advance(x, own * RECORD)
    if TILES == 1:
        lines, scale_words = _load_group(codes, scales, first_group, BITS, GROUPS, SCALE_BITS, SPLIT)
        wait_for_previous_kernel()
        for turn in tl.range(SPLIT, GROUPS, SPLIT, loop_unroll_factor=1):
            operands, row_scales = _unpack_group(lines, BITS), unpack_scales(scale_words)
            ahead = tl.where(first_group + turn < GROUPS, SPLIT, 0) if GROUPS % SPLIT else SPLIT
            codes, scales = codes + ahead * (BITS * LINE), scales + ahead * SCALE_BITS
            lines, scale_words = _load_group(
                codes, scales, first_group + turn, BITS, GROUPS, SCALE_BITS, SPLIT
            )
            totals = _add_group(totals, operands, row_scales, x, count, BITS, GROUPS)
            x = _advance(x, ahead * RECORD)
        totals = _add_group(
            totals, _unpack_group(lines, BITS), unpack_scales(scale_words), x, count, BITS, GROUPS
        )
    else:
        wait_for_previous_kernel()
        for turn in tl.range(0, GROUPS, SPLIT, loop_unroll_factor=1):
            lines, scale_words = _load_group(
                codes, scales, first_group + turn, BITS, GROUPS, SCALE_BITS, SPLIT
            )
            ahead = tl.where(first_group + turn + SPLIT < GROUPS, SPLIT, 0)
            codes, scales = codes + ahead * (BITS * LINE), scales + ahead * SCALE_BITS
            ptx.prefetch_line(scales)
            for line in tl.static_range(BITS):
                ptx.prefetch_line(codes + line * LINE)
            totals = _add_group(
                totals, _unpack_group(lines, BITS), unpack_scales(scale_words), x, count, BITS, GROUPS
            )
            x = _advance(x, ahead * RECORD)

    if high_row_factor(BITS) > 1:
        corrected: tl.tuple = ()
        for tile in tl.static_range(TILES):
            sums: tl.tuple = ()
            for index in tl.static_range(16):
                sums += (totals[tile][index] * (1 / 16) if index % 4 >= 2 else totals[tile][index],)
            corrected += (sums,)
        totals = corrected
    return totals


@triton.jit
def _advance(x: tl.tuple, words: tl.tensor) -> tl.tuple:
    return x[0] + words, x[1] + words


@triton.jit
def _load_group(
    codes: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """A warp that has run out of groups takes its last one again, with scales of zero."""
    lines: tl.tuple = ()
    for line in tl.static_range(BITS):
        lines += (ptx.load_weights(codes + line * LINE),)
    return lines, load_scales(scales, group < GROUPS if GROUPS % SPLIT else None, SCALE_BITS)


@triton.jit
def _unpack_group(lines: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """Gives the first operand of each of a tile's eight instructions."""
    operands: tl.tuple = ()
    for word in tl.static_range(4):
        for step in tl.static_range(0, 4, 2):
            operands += (unpack(lines, BITS, step, word) + unpack(lines, BITS, step + 1, word),)
    return operands


@triton.jit
def _add_group(
    totals: tl.tuple,
    operands: tl.tuple,
    row_scales: tl.tuple,
    x: tl.tuple,
    count: tl.tensor,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    updated: tl.tuple = ()
    for tile in tl.static_range(len(totals)):
        sums = totals[tile]
        if tile == 0 or count > tile * TILE:
            codes, about_x = _advance(x, tile * GROUPS * RECORD)
            sums = _add_tile(sums, operands, row_scales, ptx.load_four(codes), ptx.load_four(about_x), BITS)
        updated += (sums,)
    return updated


@triton.jit
def _add_tile(
    totals: tl.tuple,
    operands: tl.tuple,
    row_scales: tl.tuple,
    x: tl.tuple,
    about_x: tl.tuple,
    BITS: tl.constexpr,
) -> tl.tuple:
    """Adds one group, for eight tokens. `about_x` has the scale and the sum of two tokens' codes.

    A stored code is its distance from the lowest code, so each sum starts with what that leaves out. It also
    starts with ROUNDER's bits, which makes it a float with no conversion.
    """
    LOW: tl.constexpr = lowest_code(BITS)
    HIGH: tl.constexpr = LOW * high_row_factor(BITS)
    starts = (
        about_x[1] * LOW + ROUNDER_BITS,
        about_x[3] * LOW + ROUNDER_BITS,
        about_x[1] * HIGH + ROUNDER_BITS,
        about_x[3] * HIGH + ROUNDER_BITS,
    )
    scales = about_x[0].to(tl.float32, bitcast=True), about_x[2].to(tl.float32, bitcast=True)
    offsets = scales[0] * -ROUNDER, scales[1] * -ROUNDER
    updated: tl.tuple = ()
    for word in tl.static_range(4):
        sums = ptx.mma(operands[2 * word], (x[0], x[1]), starts)
        sums = ptx.mma(operands[2 * word + 1], (x[2], x[3]), sums)
        for at in tl.static_range(4):
            product = tl.fma(sums[at].to(tl.float32, bitcast=True), scales[at % 2], offsets[at % 2])
            updated += (tl.fma(product, row_scales[at // 2 * 4 + word], totals[4 * word + at]),)
    return updated
