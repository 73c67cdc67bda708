"""Prompts: many tokens times quantised matrices on tensor cores, grouped by matrix.

A choice is one token's use of one matrix. Choice `token * EACH + slot` has that row of every buffer.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.inputs import find_biases, find_matrix, transform
from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import COUNT


@triton.jit
def prepare(
    weights: tl.tensor,
    bank: tl.tensor,
    choices: tl.tensor,
    source: tl.tensor,
    inputs: tl.tensor,
    peaks: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    UP_AT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """Each choice's input in FP16, divided by its largest value so that it cannot overflow."""
    wait_for_previous_kernel()
    choice, at = tl.program_id(0) * EACH + tl.program_id(1), tl.arange(0, SPAN)
    factors, _, _, _, _ = find_matrix(weights, bank + 3 * tl.load(choices + choice), INPUTS)
    x = transform(
        source + (choice if UP_AT else tl.program_id(0)) * SOURCE_STRIDE,
        factors,
        WIDTH,
        SPAN,
        EPS,
        UP_AT,
        ALPHA,
        LIMIT,
        SHIFT,
    )
    peak = tl.max(tl.abs(x)) + 1e-20
    tl.store(inputs + choice * INPUTS + at, (x / peak).to(tl.float16), at < INPUTS)
    tl.store(peaks + choice, peak)


@triton.jit
def group(
    state: tl.tensor,
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    EACH: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Lists the choices of one matrix."""
    wait_for_previous_kernel()
    matrix, total, found = tl.program_id(0), tl.load(state + COUNT) * EACH, 0
    for start in range(0, total, 1024):
        choice = start + tl.arange(0, 1024)
        mine = tl.load(choices + choice, choice < total, -1) == matrix
        place = found + tl.cumsum(mine.to(tl.int32), 0) - 1
        # Only NaN routing gives more.
        tl.store(members + matrix * MOST + place, choice, mine & (place < MOST))
        found += tl.sum(mine.to(tl.int32))
    tl.store(counts + matrix, tl.minimum(found, MOST))


@triton.jit
def matmul(
    weights: tl.tensor,
    bank: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    inputs: tl.tensor,
    peaks: tl.tensor,
    target: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
    BIAS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes a TILE of one matrix's choices, and ROWS of its rows."""
    wait_for_previous_kernel()
    tile, block, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    _, codes, scales, planes, rows = find_matrix(weights, bank + 3 * matrix, INPUTS)
    count = tl.load(counts + matrix)
    if (tile * TILE < count) & (block * ROWS < rows):
        member, row = tile * TILE + tl.arange(0, TILE), block * ROWS + tl.arange(0, ROWS)
        choice = tl.load(members + matrix * MOST + member, member < count, 0)
        total = tl.zeros([TILE, ROWS], tl.float32)
        for step in range(planes * (INPUTS // 64)):
            plane, part = step // (INPUTS // 64), step % (INPUTS // 64)
            at = (plane * rows + row) * (INPUTS // 64) + part
            words = tl.load(codes + at[:, None, None] * 8 + tl.arange(0, 8)[None, None, :])
            nibbles = tl.reshape(words >> 4 * tl.arange(0, 8)[None, :, None] & 15, [ROWS, 64])
            # In the low bits of FP16's 1024, a nibble needs no conversion. An INT8's low plane has no offset.
            halves = (nibbles | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
            scaled = (halves - tl.where(plane == 0, 1032.0, 1024.0).to(tl.float16)) * tl.load(scales + at)[
                :, None
            ]
            x = tl.load(inputs + choice[:, None] * INPUTS + part * 64 + tl.arange(0, 64)[None, :])
            total = tl.dot(x, tl.trans(scaled), total)
        total *= tl.load(peaks + choice)[:, None]
        if BIAS:
            total += tl.load(find_biases(scales, planes, rows, INPUTS) + row)[None, :]
        tl.store(target + choice[:, None] * STRIDE + row[None, :], total, (member < count)[:, None])


@triton.jit
def combine(
    parts: tl.tensor,
    gates: tl.tensor,
    target: tl.tensor,
    STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds a token's gated results to its row."""
    wait_for_previous_kernel()
    token, at = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    total = tl.load(target + token * STRIDE + at)
    for slot in tl.static_range(EACH):
        total += tl.load(parts + (token * EACH + slot) * STRIDE + at) * tl.load(gates + token * EACH + slot)
    tl.store(target + token * STRIDE + at, total)
