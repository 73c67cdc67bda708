"""Decoding: one token's row times one or several quantised matrices, in one launch.

An Orin can afford few instructions for each weight, so codes are never converted. A word masked down to
one nibble already is a float: the subnormal number `nibble * 16^place * 2^-149`. The inputs are scaled up
to match, which leaves an AND and a multiply-add for each weight, and float32's exactness.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.inputs import find_matrix, transform
from moeedge.backends.cuda.kernels.shared import ROW, arrives_last, load_part

DEPTH = tl.constexpr(8)
# Inputs are raised by 2^80, so sums come out 2^69 too small.
_RAISE, _RESTORE = tl.constexpr(80), tl.constexpr(2.0**69)
# Subnormals reach up to a word's sixth nibble. The top two are shifted down to the fifth and sixth.
_IN_PLACE = tl.constexpr(6)


@triton.jit
def matvec(
    state: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    staging: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    UP_AT: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    ADD: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A program takes a block of rows of one of the EACH chosen matrices.

    The results go to that choice's row of `target`; or with ADD, are gated and added to its only row.
    """
    block, slot = tl.program_id(0), tl.program_id(1)
    factors, codes, scales, planes, rows = find_matrix(weights, bank + 3 * tl.load(choices + slot), INPUTS)
    ACROSS: tl.constexpr = 128 // CHUNKS
    first = block * DEPTH * ACROSS
    if first < rows:
        source += (slot if UP_AT else tl.load(state + ROW)) * SOURCE_STRIDE
        staging += slot * (SPAN + SPAN // 8)
        _stage(transform(source, factors, WIDTH, SPAN, EPS, UP_AT), staging, SPAN)
        row = first + tl.arange(0, DEPTH)[:, None] * ACROSS + tl.arange(0, ACROSS)[None, :]
        y = _products(codes, scales, planes, rows, first, staging, INPUTS, SPAN, CHUNKS)
        if not ADD:
            tl.store(target + slot * STRIDE + row, y)
        elif EACH == 1:
            tl.store(target + row, tl.load(target + row) + y * tl.load(gates))
        else:
            tl.store(parts + slot * STRIDE + row, y)
            if arrives_last(counters + block, EACH):
                total = tl.load(target + row)
                for each in tl.static_range(EACH):
                    total += load_part(parts + each * STRIDE + row, row >= 0, 0.0) * tl.load(gates + each)
                tl.store(target + row, total)


@triton.jit
def _stage(x: tl.tensor, staging: tl.tensor, SPAN: tl.constexpr) -> None:
    """Every thread needs inputs that others transformed, so they pass through memory.

    A matrix's programs all store the same bits in the same place, each before it reads any. Places of
    their own would crowd the cache and spill to DRAM.
    """
    at = tl.arange(0, SPAN)
    nibble = at // 8 % 8
    place = tl.where(nibble < _IN_PLACE, nibble, nibble - 2)
    tl.store(staging + at, x * ((-4 * place + 127 + _RAISE) << 23).to(tl.float32, bitcast=True))
    # Codes are stored 8 too high, so each word's sum starts that much too low.
    starts = tl.sum(tl.reshape(x, [SPAN // 64, 8, 8]), 1) * (-8 / _RESTORE)
    tl.store(staging + SPAN + tl.arange(0, SPAN // 8), tl.reshape(starts, [SPAN // 8]))
    tl.debug_barrier()


@triton.jit
def _products(
    codes: tl.tensor,
    scales: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    staging: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Tensors are [DEPTH, ACROSS, CHUNKS, 4]. A thread has DEPTH rows, and one chunk of each."""
    ACROSS: tl.constexpr = 128 // CHUNKS
    WORDS: tl.constexpr = INPUTS // 8
    row, chunk = first + tl.arange(0, ACROSS)[None, :, None], tl.arange(0, CHUNKS)[None, None, :]
    # Repeating the inputs' addresses for every row gives them the codes' layout, so nothing is shuffled.
    word = (0 * row + 4 * chunk)[:, :, :, None] + tl.arange(0, 4)[None, None, None, :]
    inputs = tl.max_contiguous(tl.multiple_of(word // 8 * 64 + word % 8, [1, 1, 1, 4]), [1, 1, 1, 4])
    # Constants are added to an address last, where they cost no instruction.
    deeper = tl.arange(0, DEPTH)[:, None, None] * ACROSS
    total = tl.zeros([DEPTH, ACROSS, CHUNKS, 4], tl.float32)
    for step in range(planes * (WORDS // (4 * CHUNKS))):
        plane = tl.where(step < WORDS // (4 * CHUNKS), 0, 1)
        at = 4 * CHUNKS * step + plane * (rows - 1) * WORDS
        packed = tl.load(
            codes + at + (row[:, :, :, None] * WORDS + word) + deeper[:, :, :, None] * WORDS,
            eviction_policy="evict_first",
        )
        scale = tl.load(scales + at // 8 + (row * (WORDS // 8) + chunk // 2) + deeper * (WORDS // 8))
        at = 4 * CHUNKS * step - plane * WORDS
        x = staging + at * 8 + inputs
        sums = tl.load(staging + at + word + SPAN) * (1 - plane)  # An INT8's low plane has no offset.
        for nibble in tl.static_range(8):
            bits = packed & 15 << 4 * nibble if nibble < _IN_PLACE else packed >> 8 & 15 << 4 * nibble - 8
            sums += bits.to(tl.float32, bitcast=True) * tl.load(x + 8 * nibble)
        total += sums * scale.to(tl.float32)[:, :, :, None]
    return tl.sum(tl.sum(total, 3), 2) * _RESTORE
