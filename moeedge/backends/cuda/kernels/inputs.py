"""Turning a matrix's inputs into INT8, once for each matrix: scale, rotate, and round each group.

Each use of a matrix by a token has a slot, and a tile of eight slots has a record for each group. That holds
the slots' codes in the order that the tensor cores want, then each one's scale and the sum of its codes,
and then each one's sum of squares. Rounding does not depend on a row's size, so RMSNorm is left until after
the product. A group can thus be prepared as soon as its 64 values are known.

The threads that share a group are a team. With four values in each thread, a team has sixteen threads. With
sixteen it has four, and a thread's runs of four values lie sixteen apart.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda import state
from moeedge.backends.cuda.kernels import fields, ptx
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import activate
from moeedge.backends.cuda.kernels.weights import GROUP, find_factors

TILE, RECORD, CHUNK = map(tl.constexpr, (state.TILE, state.RECORD_WORDS, state.CHUNK))
SCALES, SQUARES = tl.constexpr(128), tl.constexpr(144)  # Their first words in a record.
# Near this float, one step of the bits is exactly 1. So adding it rounds, and leaves an integer in the bits.
ROUNDER, ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@triton.jit
def find_record(inputs: tl.tensor, slot: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return inputs + ((slot >> 3) * GROUPS + group) * RECORD


@triton.jit
def load_group(start: tl.tensor, group: tl.tensor, VALUES: tl.constexpr, FRESH: tl.constexpr) -> tl.tuple:
    """Loads this thread's VALUES of a group. FRESH means that the same launch has stored them."""
    at = start + group * GROUP + tl.arange(0, group.shape[0]) % (GROUP // VALUES) * 4
    x: tl.tuple = ()
    for run in tl.static_range(VALUES // 4):
        x += ptx.load_four_parts(at + 16 * run) if FRESH else ptx.load_four(at + 16 * run)
    return x


@triton.jit
def zero_padding(x: tl.tuple, group: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A buffer may hold anything past the end of a row."""
    if WIDTH % GROUP != 0:
        first = group * GROUP + tl.arange(0, group.shape[0]) % (GROUP // len(x)) * 4
        kept: tl.tuple = ()
        for at in tl.static_range(len(x)):
            kept += (tl.where(first < WIDTH - (at // 4 * 16 + at % 4), x[at], 0.0),)
        x = kept
    return x


@triton.jit
def team_sum(x: tl.tensor, TEAM: tl.constexpr) -> tl.tensor:
    for bit in tl.static_range(4):
        if 1 << bit < TEAM:
            x += ptx.swap_lanes(x, 1 << bit)
    return x


@triton.jit
def _hadamard(x: tl.tuple, lane: tl.tensor) -> tl.tuple:
    """Each stage turns pairs (a, b) into (a + b, a - b). The two lie in one thread, or in two."""
    TEAM: tl.constexpr = GROUP // len(x)
    for stage in tl.static_range(6):
        mixed: tl.tuple = ()
        if stage >= 2 and 1 << stage < 4 * TEAM:
            sign = tl.where(lane & (1 << stage) // 4 != 0, -1.0, 1.0)
            for at in tl.static_range(len(x)):
                mixed += (tl.fma(x[at], sign, ptx.swap_lanes(x[at], (1 << stage) // 4)),)
        else:
            for at in tl.static_range(len(x)):
                mixed += (_pair(x, at, 1 << stage if stage < 2 else (1 << stage) // TEAM),)
        x = mixed
    return x


@triton.jit
def _pair(x: tl.tuple, AT: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tensor:
    return x[AT ^ DISTANCE] - x[AT] if AT & DISTANCE else x[AT] + x[AT ^ DISTANCE]


@triton.jit
def store_input(
    x: tl.tuple,
    factors: tl.tuple,
    inputs: tl.tensor,
    slot: tl.tensor,
    group: tl.tensor,
    mask: tl.tensor,
    GROUPS: tl.constexpr,
    NORM: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    """Each team stores one group of one slot."""
    TEAM: tl.constexpr = GROUP // len(x)
    lane = tl.arange(0, x[0].shape[0]) % TEAM
    record, own = find_record(inputs, slot, group, GROUPS), slot & (TILE - 1)
    leads = mask & (lane == 0)
    if NORM:
        squares = x[0] * x[0]
        for at in tl.static_range(1, len(x)):
            squares = tl.fma(x[at], x[at], squares)
        tl.store(record + SQUARES + own, team_sum(squares, TEAM).to(tl.int32, bitcast=True), leads)

    scaled: tl.tuple = ()
    for at in tl.static_range(len(x)):
        scaled += (x[at] * factors[at],)
    x = _hadamard(scaled, lane) if ROTATE else scaled
    peak = tl.abs(x[0])
    for at in tl.static_range(1, len(x)):  # A NaN must reach the scale, and so the logits.
        peak = tl.maximum(peak, tl.abs(x[at]), tl.PropagateNan.ALL)
    for bit in tl.static_range(4):
        if 1 << bit < TEAM:
            peak = tl.maximum(peak, ptx.swap_lanes(peak, 1 << bit), tl.PropagateNan.ALL)

    inverse = 127.0 / tl.maximum(peak, 1e-30)
    total = tl.zeros(lane.shape, tl.int32)
    words: tl.tuple = ()
    for run in tl.static_range(len(x) // 4):
        word = tl.zeros(lane.shape, tl.int32)
        for byte in tl.static_range(4):
            rounded = tl.fma(x[4 * run + byte], inverse, ROUNDER).to(tl.int32, bitcast=True)
            word |= (rounded & 255) << 8 * byte
            total += rounded
        words += (word,)
    if len(words) == 4:
        ptx.store_four(record + own * 16 + 4 * lane, words, mask)
    else:
        tl.store(record + own * 16 + lane % 4 * 4 + lane // 4, words[0], mask)
    # Without its last two bits, the scale times ROUNDER is exact.
    tl.store(record + SCALES + 2 * own, (peak * (1 / 127)).to(tl.int32, bitcast=True) & -4, leads)
    tl.store(record + SCALES + 2 * own + 1, team_sum(total, TEAM) << 16 >> 16, leads)


@triton.jit
def inverse_rms(
    inputs: tl.tensor, slot: tl.tensor, GROUPS: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    """Gives RMSNorm's factor for each slot, to a team of sixteen threads."""
    lane = tl.arange(0, slot.shape[0]) % 16
    at = find_record(inputs, slot, lane, GROUPS) + SQUARES + (slot & (TILE - 1))
    at = at.to(tl.pointer_type(tl.float32))
    squares = tl.load(at, lane < GROUPS, 0.0)
    for first in tl.static_range(16, GROUPS, 16):
        squares += tl.load(at + first * RECORD, lane < GROUPS - first, 0.0)
    squares = team_sum(squares, 16)
    # The last term turns an overflow into NaN. Without it, the result would be a row of zeros.
    return tl.fma(squares, 0.0, tl.rsqrt(tl.fma(squares, 1 / WIDTH, EPS)))


@triton.jit
def store_for_each(
    x: tl.tuple,
    token: tl.tensor,
    group: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    GROUPS: tl.constexpr,
    MATRICES: tl.constexpr,
    NORM: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    """Prepares a group for each matrix of a bank that has no router."""
    factors: tl.tuple = ()
    for matrix in tl.static_range(MATRICES):
        factors += (load_group(find_factors(weights, bank, matrix), group, len(x), False),)
    for matrix in tl.static_range(MATRICES):
        store_input(x, factors[matrix], inputs, token + matrix * CHUNK, group, mask, GROUPS, NORM, ROTATE)


@triton.jit
def gated(x: tl.tuple, by: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    products: tl.tuple = ()
    for at in tl.static_range(len(x)):
        products += (x[at] * activate(by[at], ACTIVATION),)
    return products


@triton.jit
def prepare(
    step: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    NORM: tl.constexpr,
    ROTATE: tl.constexpr,
    choices: tl.tensor = None,
    slots: tl.tensor = None,
    by: tl.tensor = None,
    BY_STRIDE: tl.constexpr = 0,
    ACTIVATION: tl.constexpr = "",
    SCORED: tl.constexpr = False,
    PER_HEAD: tl.constexpr = False,
) -> None:
    """A program prepares 32 groups of one token, for the EACH matrices that it uses.

    With `by`, the row is first multiplied by that row's activation. SCORED takes the rows for the head.
    PER_HEAD gives each matrix its own part of the row.
    """
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    token = tl.program_id(0)
    if token >= tl.load(step + (fields.SCORED if SCORED else fields.TOKENS)):
        return
    row = tl.load(fields.find_draw(step, token) + fields.ROW) if SCORED else token
    item = tl.program_id(1) * 32 + tl.arange(0, 128) // 4
    use, group = tl.minimum(item // GROUPS, EACH - 1), item % GROUPS
    wait_for_previous_kernel()
    if choices is None:
        matrix, slot = use, use * CHUNK + token
    else:
        matrix, slot = tl.load(choices + token * EACH + use), tl.load(slots + token * EACH + use)
    factors = load_group(find_factors(weights, bank, matrix), group, 16, False)
    x = load_group(source + row * SOURCE_STRIDE, use * GROUPS + group if PER_HEAD else group, 16, False)
    if by is not None:
        x = gated(x, load_group(by + row * BY_STRIDE, group, 16, False), ACTIVATION)
    store_input(
        zero_padding(x, group, WIDTH),
        factors,
        inputs,
        slot,
        group,
        item < EACH * GROUPS,
        GROUPS,
        NORM,
        ROTATE,
    )
