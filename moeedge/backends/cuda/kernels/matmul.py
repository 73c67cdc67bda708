"""Prompts: many tokens times quantised matrices on tensor cores, grouped by matrix.

A choice is one token's use of one matrix. In every buffer, its row is `token * EACH + slot`.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.fields import COUNT
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.inputs import find_matrix, transform
from moeedge.backends.cuda.kernels.shared import store_row
from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.workspace import CHUNK

MOST = tl.constexpr(CHUNK)  # The most choices that one matrix can have.
ROWS = tl.constexpr(ROW_MULTIPLE)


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
    EPS: tl.constexpr,
    UP_AT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """Stores each choice's input in FP16. It divides by the largest value first, so nothing overflows."""
    wait_for_previous_kernel()
    token = tl.program_id(0)
    choice = token * EACH + tl.program_id(1)
    factors = find_matrix(weights, bank + 3 * tl.load(choices + choice), INPUTS)[0]
    source += (choice if UP_AT else token) * SOURCE_STRIDE
    x = transform(source, factors, WIDTH, EPS, UP_AT, ALPHA, LIMIT, SHIFT)
    peak = tl.max(tl.abs(x)) + 1e-20
    store_row(inputs + choice * INPUTS, x / peak, INPUTS)
    tl.store(peaks + choice, peak)


@triton.jit
def group(
    state: tl.tensor, choices: tl.tensor, members: tl.tensor, counts: tl.tensor, EACH: tl.constexpr
) -> None:
    """A program lists the choices that use one matrix."""
    wait_for_previous_kernel()
    matrix = tl.program_id(0)
    total = tl.load(state + COUNT) * EACH
    found = 0
    for start in range(0, total, 1024):
        choice = start + tl.arange(0, 1024)
        mine = tl.load(choices + choice, choice < total, -1) == matrix
        place = found + tl.cumsum(mine.to(tl.int32), 0) - 1
        # A matrix has more than MOST choices only if the router saw a NaN.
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
    TARGET_STRIDE: tl.constexpr,
    BIAS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a TILE of one matrix's choices, and ROWS of its rows."""
    wait_for_previous_kernel()
    tile, block, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    _, codes, scales, biases, planes, rows = find_matrix(weights, bank + 3 * matrix, INPUTS)
    count = tl.load(counts + matrix)
    if (tile * TILE >= count) | (block * ROWS >= rows):
        return
    member = tile * TILE + tl.arange(0, TILE)
    row = block * ROWS + tl.arange(0, ROWS)
    choice = tl.load(members + matrix * MOST + member, member < count, 0)
    total = tl.zeros([TILE, ROWS], tl.float32)
    for step in range(planes * (INPUTS // 64)):
        plane, part = step // (INPUTS // 64), step % (INPUTS // 64)
        at = (plane * rows + row) * (INPUTS // 64) + part
        words = tl.load(codes + at[:, None, None] * 8 + tl.arange(0, 8)[None, None, :])
        nibbles = tl.reshape(words >> 4 * tl.arange(0, 8)[None, :, None] & 15, [ROWS, 64])
        # These bits are 1024 + nibble in FP16. Codes are stored 8 too high, except in INT8's low plane.
        halves = (nibbles | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
        halves -= tl.where(plane == 0, 1032.0, 1024.0).to(tl.float16)
        halves *= tl.load(scales + at)[:, None]
        x = tl.load(inputs + choice[:, None] * INPUTS + part * 64 + tl.arange(0, 64)[None, :])
        total = tl.dot(x, tl.trans(halves), total)
    total *= tl.load(peaks + choice)[:, None]
    if BIAS:
        total += tl.load(biases + row)[None, :]
    tl.store(target + choice[:, None] * TARGET_STRIDE + row[None, :], total, (member < count)[:, None])


@triton.jit
def combine(
    parts: tl.tensor, gates: tl.tensor, target: tl.tensor, TARGET_STRIDE: tl.constexpr, EACH: tl.constexpr
) -> None:
    """Adds a token's gated results to its row."""
    wait_for_previous_kernel()
    token = tl.program_id(0)
    at = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    target += token * TARGET_STRIDE + at
    total = tl.load(target)
    for slot in tl.static_range(EACH):
        choice = token * EACH + slot
        total += tl.load(parts + choice * TARGET_STRIDE + at) * tl.load(gates + choice)
    tl.store(target, total)
