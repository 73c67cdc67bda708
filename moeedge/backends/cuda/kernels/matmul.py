"""Prompts: many tokens times quantised matrices on tensor cores, grouped by matrix.

A choice is one token's use of one matrix. In every buffer, its row is `token * EACH + slot`.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.fields import COUNT
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.inputs import transform
from moeedge.backends.cuda.kernels.shared import store_row
from moeedge.backends.cuda.kernels.weights import (
    BYTE_SCALE_SHIFT,
    GROUP,
    LINE,
    PANEL,
    STREAMS,
    block_words,
    find_matrix,
    find_plane,
    lowest_code,
    stream_words,
)
from moeedge.backends.cuda.workspace import CHUNK, ROW_MULTIPLE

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
    SCALE_BITS: tl.constexpr,
    EPS: tl.constexpr,
    SWIGLU: tl.constexpr,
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
    factors = find_matrix(weights, bank + 3 * tl.load(choices + choice), INPUTS, SCALE_BITS)[0]
    source += (choice if SWIGLU else token) * SOURCE_STRIDE
    x = transform(source, factors, WIDTH, EPS, SWIGLU, ALPHA, LIMIT, SHIFT)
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
    SCALE_BITS: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    BIAS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a TILE of one matrix's choices, and ROWS of its rows."""
    wait_for_previous_kernel()
    tile, block, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    _, codes, scales, biases, encoding, rows = find_matrix(weights, bank + 3 * matrix, INPUTS, SCALE_BITS)
    count = tl.load(counts + matrix)
    if (tile * TILE >= count) | (block * ROWS >= rows):
        return
    member = tile * TILE + tl.arange(0, TILE)
    row = block * ROWS + tl.arange(0, ROWS)
    choice = tl.load(members + matrix * MOST + member, member < count, 0)
    total = tl.zeros([TILE, ROWS], tl.float32)
    panel = block * (ROWS // PANEL) + tl.arange(0, ROWS // PANEL)
    # The matrix may end within the block. Its last panel then stands in for the rest.
    first_blocks = tl.minimum(panel, rows // PANEL - 1) * (INPUTS // GROUP)
    gap = stream_words(encoding, rows, INPUTS)
    for part in range(INPUTS // GROUP):
        # These bits are 1024 plus the stored code, in FP16.
        halves = (_load_codes(codes, encoding, gap, first_blocks + part) | 0x6400).to(tl.int16)
        halves = halves.to(tl.float16, bitcast=True) - (1024 - lowest_code(encoding)).to(tl.float16)
        scale = tl.load(scales + (first_blocks + part)[:, None] * PANEL + tl.arange(0, PANEL)[None, :])
        if SCALE_BITS == 8:
            scale = (scale.to(tl.int32) << BYTE_SCALE_SHIFT).to(tl.int16).to(tl.float16, bitcast=True)
        halves *= tl.reshape(scale, [ROWS, 1])
        x = tl.load(inputs + choice[:, None] * INPUTS + part * GROUP + tl.arange(0, GROUP)[None, :])
        total = tl.dot(x, tl.trans(halves), total)
    total *= tl.load(peaks + choice)[:, None]
    if BIAS:
        total += tl.load(biases + row, row < rows, 0.0)[None, :]
    inside = (member < count)[:, None] & (row < rows)[None, :]
    tl.store(target + choice[:, None] * TARGET_STRIDE + row[None, :], total, inside)


@triton.jit
def _load_codes(codes: tl.tensor, encoding: tl.tensor, gap: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Gives the stored codes of these blocks, as [rows, inputs]. It loads words as [block, row, step]."""
    step = tl.arange(0, GROUP // 4)[None, None, :]
    lines = codes + blocks[:, None, None] * block_words(encoding) + tl.arange(0, LINE)[None, :, None]
    low = tl.zeros([blocks.shape[0], LINE, GROUP // 4], tl.int32)
    high = low
    for plane in tl.static_range(2):
        width, place, first_line = find_plane(encoding, plane)
        bit = step // STREAMS * width
        at = step % STREAMS * gap + (first_line + bit // 4) * LINE
        words = tl.load(lines + at, bit < 4 * width, 0) >> bit % 4
        mask = ((1 << width) - 1) * 0x01010101
        low |= (words & mask) << place
        high |= (words >> 4 & mask) << place
    quads = tl.permute(tl.join(low, high), 0, 3, 1, 2)
    quads = tl.reshape(quads, [blocks.shape[0] * PANEL, GROUP // 4, 1])
    return tl.reshape(quads >> 8 * tl.arange(0, 4)[None, None, :] & 255, [blocks.shape[0] * PANEL, GROUP])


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
