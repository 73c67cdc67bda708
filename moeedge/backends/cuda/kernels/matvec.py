"""Decoding: one token's row times one or several quantised matrices, in one launch.

An Orin can afford few instructions for each weight, so the codes are never converted. A word that is masked
down to one nibble is already a float: the subnormal number `nibble * 16^place * 2^-149`. The inputs are
scaled up to match. Each weight then costs an AND and a multiply-add, with the full precision of float32.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields, hardware
from moeedge.backends.cuda.kernels.inputs import transform
from moeedge.backends.cuda.kernels.shared import arrives_last, load_part, span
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

_RAISE = tl.constexpr(80)  # The inputs are multiplied by 2^80,
_RESTORE = tl.constexpr(2.0**69)  # so the sums come out 2^69 times too small.
_PITCH = tl.constexpr(68)  # In shared memory, a group has its 64 inputs and then the sum for each stream.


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
    SCALE_BITS: tl.constexpr,
    EPS: tl.constexpr,
    SWIGLU: tl.constexpr,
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
    PANELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes a block of rows from one of the EACH chosen matrices.

    Each choice has its own row in `target`. With ADD, the results are gated and added to one row instead.
    In a pass, a thread takes one plane of eight rows in one group, from DEPTH of the four streams. A pass's
    tensors are [threads, 4] or [threads], so threads exchange nothing until the end.
    """
    ROWS: tl.constexpr = PANELS * PANEL
    GROUPS: tl.constexpr = INPUTS // GROUP
    SHARING: tl.constexpr = 8 * WARPS // PANELS  # The threads that have the same rows.
    ACROSS: tl.constexpr = SHARING * DEPTH // STREAMS  # The groups in a pass.
    PASSES: tl.constexpr = (GROUPS + ACROSS - 1) // ACROSS  # For each plane.
    STAGED: tl.constexpr = span(GROUPS) * _PITCH
    JUST_ROUTED: tl.constexpr = ROUTED and not SWIGLU
    if JUST_ROUTED:  # Otherwise the matrix is known already, and loads while the previous kernel runs.
        hardware.wait_for_previous_kernel()
    slot = tl.program_id(1)
    first = tl.program_id(0) * ROWS
    if not ROUTED:  # These matrices differ in height, so the grid has their rows one after another.
        for _ in tl.static_range(EACH - 1):
            height = tl.load(bank + 3 * slot + 2)
            slot += (first >= height).to(tl.int32)
            first -= tl.where(first >= height, height, 0)
    source += (slot if SWIGLU else tl.load(state + fields.ROW)) * SOURCE_STRIDE
    entry = bank + 3 * (tl.load(choices + slot) if ROUTED else slot)
    factors, codes, scales, biases, encoding, rows = find_matrix(weights, entry, INPUTS, SCALE_BITS)
    gap = stream_words(encoding, rows, INPUTS)
    thread = tl.arange(0, 32 * WARPS)
    group = thread // 4 % ACROSS
    stream = thread // (4 * ACROSS) % (STREAMS // DEPTH) * DEPTH
    block = (first // PANEL + thread // (4 * SHARING)) * GROUPS
    own_codes = stream * gap + block * block_words(encoding) + thread % 4 * 4
    own_scales = block * PANEL + thread % 4 * 4
    loaded = _load(codes, own_codes, scales, own_scales, gap, encoding, 0, group, GROUPS, ACROSS, DEPTH)
    if not JUST_ROUTED:
        panel_words = GROUPS * block_words(encoding)
        for each in tl.static_range(STREAMS):
            hardware.prefetch(codes + (each * gap + first // PANEL * panel_words), PANELS * panel_words)
        hardware.prefetch(scales + first * GROUPS, ROWS * GROUPS)
        hardware.wait_for_previous_kernel()

    row = first + tl.arange(0, ROWS)
    if ADD:
        residual = tl.load(target + row)
        gate = tl.load(gates + slot)
    staged = hardware.allocate_shared(STAGED, staging + slot * STAGED)
    _stage(transform(source, factors, WIDTH, EPS, SWIGLU, ALPHA, LIMIT, SHIFT), staged)
    totals = _add_products((0.0, 0.0), loaded, staged, encoding, 0, group, stream, GROUPS, ACROSS)
    for plane in range(0 if PASSES > 1 else 1, tl.where(find_plane(encoding, 1)[0] > 0, 2, 1)):
        for number in range(1 - plane, PASSES):
            at = group + number * ACROSS
            loaded = _load(
                codes, own_codes, scales, own_scales, gap, encoding, plane, at, GROUPS, ACROSS, DEPTH
            )
            totals = _add_products(totals, loaded, staged, encoding, plane, at, stream, GROUPS, ACROSS)
    # The rows in the high nibbles have sums that are 16 times too large.
    halves = tl.where(tl.arange(0, 2)[:, None, None] == 0, totals[0][None, :, :], totals[1][None, :, :] / 16)
    y = tl.sum(tl.reshape(halves, [2, PANELS, SHARING, LINE]), 2)
    y = tl.reshape(tl.permute(y, 1, 0, 2), [ROWS]) * _RESTORE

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
    codes: tl.tensor,
    word: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    gap: tl.tensor,
    encoding: tl.tensor,
    plane: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    ACROSS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Loads four words for each step of DEPTH streams that lie `gap` words apart, and the rows' scales."""
    width, _, first_line = find_plane(encoding, plane)
    four = tl.arange(0, 4)[None, :]
    present = (group < GROUPS)[:, None] if GROUPS % ACROSS else None
    codes += (word + group * block_words(encoding))[:, None] + four
    scales += (scale + group * PANEL)[:, None] + four
    words: tl.tuple = ()
    for stream in tl.static_range(DEPTH):
        for turn in tl.static_range(4):
            at = stream * gap + (first_line + (turn * width >> 2)) * LINE
            words += (tl.load(codes + at, present, eviction_policy="evict_first"),)
    nothing = 0 if GROUPS % ACROSS else None
    return words, (tl.load(scales, present, nothing), tl.load(scales + LINE, present, nothing))


@triton.jit
def _stage(x: tl.tensor, staged: tl.tensor) -> None:
    """Shares the inputs among the threads. Each is scaled for the byte of a word that it meets."""
    at = tl.arange(0, x.shape[0])
    power = _power_of_two(-8 * tl.minimum(at % 4, 2) + _RAISE)
    hardware.store_shared(staged, at // GROUP * _PITCH + at % GROUP, x * power)
    sums = tl.sum(tl.sum(tl.reshape(x, [x.shape[0] // GROUP, 4, STREAMS, 4]), 3), 1) / _RESTORE
    each = tl.arange(0, x.shape[0] // GROUP * STREAMS)
    hardware.store_shared(
        staged, each // STREAMS * _PITCH + GROUP + each % STREAMS, tl.reshape(sums, each.shape)
    )
    tl.debug_barrier()


@triton.jit
def _add_products(
    totals: tl.tuple,
    loaded: tl.tuple,
    staged: tl.tensor,
    encoding: tl.tensor,
    plane: tl.tensor,
    group: tl.tensor,
    stream: tl.tensor,
    GROUPS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tuple:
    words, scales = loaded
    DEPTH: tl.constexpr = len(words) // 4
    width, place, _ = find_plane(encoding, plane)
    mask = (1 << width) - 1
    inputs = (tl.minimum(group, GROUPS - 1) if GROUPS % ACROSS else group) * _PITCH
    # A stored code is its distance from the lowest code. The first plane's sums start with the rest.
    by_stream = hardware.load_four_shared(staged, inputs, GROUP)
    start = tl.zeros(group.shape, tl.float32)
    for each in tl.static_range(STREAMS):
        start += by_stream[each] if DEPTH == STREAMS else tl.where(stream == each, by_stream[each], 0.0)
    low = (start * (lowest_code(encoding) * (1 - plane) * _power_of_two(-place)))[:, None]
    high = 16 * low
    nibbles = mask, mask << 4, mask << 8, mask << 12, mask << 16, mask << 20
    inputs += 4 * stream
    for index in tl.static_range(len(words)):
        x = hardware.load_four_shared(staged, inputs, index // 4 * 4 + index % 4 * 16)
        packed = words[index] >> (index % 4 * width & 3)
        for byte in tl.static_range(4):
            if byte == 3:  # Only the lowest three bytes of a word are subnormal, so this one moves down.
                packed >>= 8
            value = x[byte][:, None]
            low += (packed & nibbles[2 * min(byte, 2)]).to(tl.float32, bitcast=True) * value
            high += (packed & nibbles[2 * min(byte, 2) + 1]).to(tl.float32, bitcast=True) * value
    if GROUPS % ACROSS:
        low, high = tl.where(group[:, None] < GROUPS, low, 0.0), tl.where(group[:, None] < GROUPS, high, 0.0)
    return totals[0] + low * _scale(scales[0], place), totals[1] + high * _scale(scales[1], place)


@triton.jit
def _scale(stored: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Gives a plane's scales. A byte becomes float32 in one step, with the place added to its exponent."""
    if stored.dtype.is_int():
        scales = ((stored.to(tl.int32) << BYTE_SCALE_SHIFT + 13) + (place + 127 - 15 << 23)).to(
            tl.float32, bitcast=True
        )
    else:
        scales = stored.to(tl.float32) * _power_of_two(place)
    return scales


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return (exponent + 127 << 23).to(tl.float32, bitcast=True)
