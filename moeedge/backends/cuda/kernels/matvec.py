"""Decoding: one token's row times one or several quantised matrices, in one launch.

An Orin can afford few instructions for each weight, so the codes are never converted. A word that is masked
down to one nibble is already a float: the subnormal number `nibble * 16^place * 2^-149`. The inputs are
scaled up to match. Each weight then costs an AND and a multiply-add, with the full precision of float32.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields, hardware
from moeedge.backends.cuda.kernels.inputs import find_matrix, transform
from moeedge.backends.cuda.kernels.shared import arrives_last, load_part, span

_RAISE = tl.constexpr(80)  # The inputs are multiplied by 2^80,
_RESTORE = tl.constexpr(2.0**69)  # so the sums come out 2^69 times too small.
# Only the lowest six nibbles of a word are subnormal. The top two are shifted down by two places.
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
    EPS: tl.constexpr,
    UP_AT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    ADD: tl.constexpr,
    BIAS: tl.constexpr,
    ROUTED: tl.constexpr,
    WARPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes a block of rows from one of the EACH chosen matrices.

    Each choice has its own row in `target`. With ADD, the results are gated and added to one row instead.
    A chunk is four words, and CHUNKS threads share a row. In each step, a thread takes one chunk from each of
    DEPTH rows. A step's tensors are [threads, 4] or [threads], so threads exchange nothing until the end.
    """
    ACROSS: tl.constexpr = 32 * WARPS // CHUNKS
    ROWS: tl.constexpr = DEPTH * ACROSS
    WORDS: tl.constexpr = INPUTS // 8
    STEP: tl.constexpr = 4 * CHUNKS
    PITCH: tl.constexpr = span(WORDS) + 8  # The padding avoids bank conflicts in shared memory.
    JUST_ROUTED: tl.constexpr = ROUTED and not UP_AT
    if JUST_ROUTED:  # Otherwise the matrix is known already, and loads while the previous kernel runs.
        hardware.wait_for_previous_kernel()
    slot = tl.program_id(1)
    first = tl.program_id(0) * ROWS
    if not ROUTED:  # These matrices differ in height, so the grid has their rows one after another.
        for _ in tl.static_range(EACH - 1):
            height = tl.load(bank + 3 * slot + 2)
            slot += (first >= height).to(tl.int32)
            first -= tl.where(first >= height, height, 0)
    source += (slot if UP_AT else tl.load(state + fields.ROW)) * SOURCE_STRIDE
    entry = bank + 3 * (tl.load(choices + slot) if ROUTED else slot)
    factors, codes, scales, biases, planes, rows = find_matrix(weights, entry, INPUTS)
    thread = tl.arange(0, 32 * WARPS)
    chunk = thread % CHUNKS
    word = (first + thread // CHUNKS) * WORDS + 4 * chunk
    loaded = _load(codes, scales, word, DEPTH, ACROSS * WORDS)
    if not JUST_ROUTED:
        for later in range(STEP // WORDS, planes):
            hardware.prefetch(codes + (later * rows + first) * WORDS, ROWS * WORDS)
            hardware.prefetch(scales + (later * rows + first) * (WORDS // 8), ROWS * WORDS // 8)
        hardware.wait_for_previous_kernel()

    row = first + tl.arange(0, ROWS)
    if ADD:
        residual = tl.load(target + row)
        gate = tl.load(gates + slot)
    staged = hardware.allocate_shared(9 * PITCH, staging + slot * 9 * PITCH)
    _stage(transform(source, factors, WIDTH, EPS, UP_AT, ALPHA, LIMIT, SHIFT), staged, PITCH)
    totals = _add_products((0.0,) * DEPTH, loaded, staged, 4 * chunk, 0, PITCH)
    for step in range(STEP, planes * WORDS, STEP):
        plane = tl.where(step < WORDS, 0, 1)
        at = tl.multiple_of(step - plane * WORDS, 8)
        loaded = _load(codes, scales, word + (at + plane * rows * WORDS), DEPTH, ACROSS * WORDS)
        totals = _add_products(totals, loaded, staged, at + 4 * chunk, plane, PITCH)
    y = tl.zeros([DEPTH, 32 * WARPS], tl.float32)
    for depth in tl.static_range(DEPTH):
        y = tl.where(tl.arange(0, DEPTH)[:, None] == depth, totals[depth][None, :], y)
    y = tl.reshape(tl.sum(tl.reshape(y, [DEPTH, ACROSS, CHUNKS]), 2), [ROWS]) * _RESTORE

    if BIAS:
        y += tl.load(biases + row)
    if not ADD:
        tl.store(target + slot * TARGET_STRIDE + row, y)
    elif EACH == 1:
        tl.store(target + row, residual + y * gate)
    else:
        tl.store(parts + slot * TARGET_STRIDE + row, y * gate)
        if arrives_last(counters + tl.program_id(0), EACH):
            for each in tl.static_range(EACH):
                residual += load_part(parts + each * TARGET_STRIDE + row)
            tl.store(target + row, residual)


@triton.jit
def _load(
    codes: tl.tensor, scales: tl.tensor, word: tl.tensor, DEPTH: tl.constexpr, GAP: tl.constexpr
) -> tl.tuple:
    """Loads DEPTH chunks that lie GAP words apart, each with its scale."""
    codes += word[:, None] + tl.arange(0, 4)[None, :]
    scales += word >> 3
    loaded: tl.tuple = ()
    for at in tl.static_range(0, DEPTH * GAP, GAP):
        loaded += ((tl.load(codes + at, eviction_policy="evict_first"), tl.load(scales + at // 8)),)
    return loaded


@triton.jit
def _stage(x: tl.tensor, staged: tl.tensor, PITCH: tl.constexpr) -> None:
    """Shares the inputs among the threads. Row n is for nibble n of each word, and row 8 has the offsets."""
    at = tl.arange(0, x.shape[0])
    nibble = at // 8 % 8
    place = tl.where(nibble < _IN_PLACE, nibble, nibble - 2)
    power = ((-4 * place + 127 + _RAISE) << 23).to(tl.float32, bitcast=True)
    hardware.store_shared(staged, nibble * PITCH + at // 64 * 8 + at % 8, x * power)
    # Codes are stored 8 too high, so each word's sum starts that much too low.
    starts = tl.sum(tl.reshape(x, [x.shape[0] // 64, 8, 8]), 1) * (-8 / _RESTORE)
    word = tl.arange(0, x.shape[0] // 8)
    hardware.store_shared(staged, 8 * PITCH + word, tl.reshape(starts, word.shape))
    tl.debug_barrier()


@triton.jit
def _add_products(
    totals: tl.tuple, loaded: tl.tuple, rows: tl.tensor, at: tl.tensor, plane: tl.tensor, PITCH: tl.constexpr
) -> tl.tuple:
    x: tl.tuple = ()
    for nibble in tl.static_range(9):
        x += (hardware.load_four_shared(rows, at, nibble * PITCH),)
    updated: tl.tuple = ()
    for depth in tl.static_range(len(totals)):
        packed, scale = loaded[depth]
        sums = x[8] * (1.0 - plane)  # INT8 has a second plane, whose codes have no offset.
        for nibble in tl.static_range(8):
            bits = packed & 15 << 4 * nibble if nibble < _IN_PLACE else packed >> 8 & 15 << 4 * nibble - 8
            sums += bits.to(tl.float32, bitcast=True) * x[nibble]
        updated += (totals[depth] + tl.sum(sums, 1) * scale.to(tl.float32),)
    return updated
