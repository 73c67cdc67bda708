"""Decoding: one token's row times one or several quantised matrices, in one launch.

An Orin can afford few instructions for each weight, so codes are never converted. A word masked down to
one nibble already is a float: the subnormal number `nibble * 16^place * 2^-149`. The inputs are scaled up
to match, which leaves an AND and a multiply-add for each weight, and float32's exactness.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.inputs import find_biases, find_matrix, transform
from moeedge.backends.cuda.kernels.overlap import prefetch, wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import ROW, arrives_last, load_part

DEPTH = tl.constexpr(8)
# Inputs are raised by 2^80, so sums come out 2^69 too small.
_RAISE, _RESTORE = tl.constexpr(80), tl.constexpr(2.0**69)
# Subnormals reach up to a word's sixth nibble. The top two are shifted down to the fifth and sixth.
_IN_PLACE = tl.constexpr(6)
_LINE_WORDS = tl.constexpr(32)  # In a line of the L2 cache.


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
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    ADD: tl.constexpr,
    BIAS: tl.constexpr,
    CHUNKS: tl.constexpr,
    JUST_ROUTED: tl.constexpr,
) -> None:
    """A program takes a block of rows of one of the EACH chosen matrices.

    The results go to that choice's row of `target`; or with ADD, are gated and added to its only row.
    """
    block, slot = tl.program_id(0), tl.program_id(1)
    if JUST_ROUTED:  # Otherwise the matrix is known already, and is fetched while the previous kernel runs.
        wait_for_previous_kernel()
    factors, codes, scales, planes, rows = find_matrix(weights, bank + 3 * tl.load(choices + slot), INPUTS)
    ACROSS: tl.constexpr = 128 // CHUNKS
    first = block * DEPTH * ACROSS
    if first < rows:
        _prefetch_words(factors, INPUTS)
        for plane in range(planes):
            start = plane * rows + first
            _prefetch_words(codes + start * (INPUTS // 8), DEPTH * ACROSS * INPUTS // 8)
            block_scales = (scales + start * (INPUTS // 64)).to(tl.pointer_type(tl.int32))
            _prefetch_words(block_scales, DEPTH * ACROSS * INPUTS // 128)
    if not JUST_ROUTED:
        wait_for_previous_kernel()
    if first < rows:
        source += (slot if UP_AT else tl.load(state + ROW)) * SOURCE_STRIDE
        staging += slot * (SPAN + SPAN // 8)
        _stage(transform(source, factors, WIDTH, SPAN, EPS, UP_AT, ALPHA, LIMIT, SHIFT), staging, SPAN)
        row = first + tl.arange(0, DEPTH)[:, None] * ACROSS + tl.arange(0, ACROSS)[None, :]
        y = _products(codes, scales, planes, rows, first, staging, INPUTS, SPAN, CHUNKS)
        if BIAS:
            y += tl.load(find_biases(scales, planes, rows, INPUTS) + row)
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
def _prefetch_words(start: tl.tensor, COUNT: tl.constexpr) -> None:
    for first in tl.static_range(0, COUNT, 128 * _LINE_WORDS):
        prefetch(start + tl.minimum(first + _LINE_WORDS * tl.arange(0, 128), COUNT - 1))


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
    """A thread has DEPTH rows, and of each one chunk of four words at a time.

    Every tensor in the loop is [threads, 4] or [threads]. That leaves Triton only one way to lay them out,
    so nothing passes between threads until the end.
    """
    ACROSS: tl.constexpr = 128 // CHUNKS
    WORDS: tl.constexpr = INPUTS // 8
    row, chunk = first + tl.arange(0, 128) // CHUNKS, tl.arange(0, 128) % CHUNKS
    four = tl.arange(0, 4)[None, :]
    totals = (tl.zeros([128, 4], tl.float32),) * DEPTH
    for step in range(planes * (WORDS // (4 * CHUNKS))):
        plane = tl.where(step < WORDS // (4 * CHUNKS), 0, 1)
        at = 4 * CHUNKS * step - plane * WORDS
        # Constants are added to an address last, where they cost no instruction.
        words = codes + (at + plane * rows * WORDS) + ((row * WORDS + 4 * chunk)[:, None] + four)
        word_scales = scales + (at + plane * rows * WORDS) // 8 + (row * (WORDS // 8) + chunk // 2)
        inputs = staging + 8 * tl.multiple_of(at, 8) + ((chunk // 2 * 64 + chunk % 2 * 4)[:, None] + four)
        # An INT8's low plane has no offset.
        start = tl.load(staging + at + (4 * chunk[:, None] + four) + SPAN) * (1 - plane)
        x: tl.tuple = ()
        for nibble in tl.static_range(8):
            x += (tl.load(inputs + 8 * nibble),)
        updated: tl.tuple = ()
        for depth in tl.static_range(DEPTH):
            packed = tl.load(words + depth * ACROSS * WORDS, eviction_policy="evict_first")
            scale = tl.load(word_scales + depth * ACROSS * WORDS // 8).to(tl.float32)
            updated += (totals[depth] + _word_sums(packed, x, start) * scale[:, None],)
        totals = updated
    y = tl.zeros([DEPTH, 128], tl.float32)
    for depth in tl.static_range(DEPTH):
        y = tl.where(tl.arange(0, DEPTH)[:, None] == depth, tl.sum(totals[depth], 1)[None, :], y)
    return tl.sum(tl.reshape(y, [DEPTH, ACROSS, CHUNKS]), 2) * _RESTORE


@triton.jit
def _word_sums(packed: tl.tensor, x: tl.tuple, sums: tl.tensor) -> tl.tensor:
    for nibble in tl.static_range(8):
        bits = packed & 15 << 4 * nibble if nibble < _IN_PLACE else packed >> 8 & 15 << 4 * nibble - 8
        sums += bits.to(tl.float32, bitcast=True) * x[nibble]
    return sums
