"""The kernels around the quantised product. Each finishes its rows, and prepares them for the next product.

After `multiply`, a team of sixteen threads takes each token, and a thread has four of the block's rows.
A kernel that adds to its target overwrites it instead if ADD is false.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields, ptx, route
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.inputs import (
    CHUNK,
    TILE,
    inverse_rms,
    load_group,
    store_for_each,
    store_input,
)
from moeedge.backends.cuda.kernels.multiply import BLOCK_ROWS, load_result, multiply
from moeedge.backends.cuda.kernels.shared import arrives_last, sigmoid
from moeedge.backends.cuda.kernels.weights import find_factors


@triton.jit
def _dense_work(step: tl.tensor, COUNT: tl.constexpr, TOKENS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Gives the block, the first token and the count. Programs with the same weights are neighbours."""
    first = tl.program_id(0) * TOKENS
    if TOKENS == 1:
        return tl.program_id(1), 0, 1
    else:
        return tl.program_id(1), first, tl.minimum(tl.load(step + COUNT) - first, TOKENS)


@triton.jit
def _expert_work(work: tl.tensor, TOKENS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Gives the block, the expert, the first slot and the count. An expert's programs are neighbours."""
    work += 4 * tl.program_id(1)
    if TOKENS == 1:  # Each of the token's experts has a tile of its own.
        return tl.program_id(0), tl.load(work), tl.program_id(1) * TILE, 1
    else:
        return tl.program_id(0), tl.load(work), tl.load(work + 1), tl.load(work + 2)


@triton.jit
def _exit_idle_warps(count: tl.tensor, WARPS: tl.constexpr) -> None:
    """A warp finishes two tokens at a time, so with few tokens most warps have nothing left to do."""
    if WARPS > 1:
        ptx.exit_warps(tl.arange(0, 32 * WARPS) // 32 * 2 >= count)


@triton.jit
def _finish(
    y: tl.tuple, scale: tl.tensor, biases: tl.tensor, block: tl.tensor, BIAS: tl.constexpr
) -> tl.tuple:
    if scale is not None:
        y = y[0] * scale, y[1] * scale, y[2] * scale, y[3] * scale
    if BIAS:
        y = _add(y, ptx.load_four(_rows(biases, block, y[0])))
    return y


@triton.jit
def _rows(row: tl.tensor, block: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Points each thread to its four values in a block of a row."""
    return row + (block * BLOCK_ROWS + tl.arange(0, like.shape[0]) % 16 * 4)


@triton.jit
def _add(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    return x[0] + y[0], x[1] + y[1], x[2] + y[2], x[3] + y[3]


@triton.jit
def project(
    step: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    target: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    STARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    WARPS: tl.constexpr,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr = None,
    SCORED: tl.constexpr = False,
) -> None:
    """Multiplies rows by a few matrices, whose blocks begin at STARTS in the grid. EPS asks for RMSNorm."""
    index, first, count = _dense_work(step, fields.SCORED if SCORED else fields.TOKENS, TOKENS)
    if count <= 0:
        return
    matrix, block = 0, index
    for later in tl.static_range(1, len(STARTS)):
        matrix = tl.where(index >= STARTS[later], later, matrix)
        block = tl.where(index >= STARTS[later], index - STARTS[later], block)
    slot = first + matrix * CHUNK
    shared, biases = multiply(
        weights, bank, matrix, block, inputs, slot, count, GROUPS, WIDTHS, SCALE_BITS, WARPS, WARPS, TOKENS
    )
    _exit_idle_warps(count, WARPS)
    for done in range(0, count, 2 * WARPS):
        token = done + tl.arange(0, 32 * WARPS) // 16
        scale = None
        if EPS is not None:
            scale = inverse_rms(inputs, slot + tl.minimum(token, count - 1), GROUPS, WIDTH, EPS)
        y = _finish(load_result(shared, 0, token, WARPS, TOKENS), scale, biases, block, BIAS)
        row = target + ((first + token) * len(STARTS) + matrix) * TARGET_STRIDE
        ptx.store_four(_rows(row, block, token), y, token < count)


@triton.jit
def gate_up(
    step: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    next_bank: tl.tensor,
    next_inputs: tl.tensor,
    NEXT_GROUPS: tl.constexpr,
    ROTATE: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    WARPS: tl.constexpr,
    TOKENS: tl.constexpr,
    work: tl.tensor = None,
    GLU: tl.constexpr = None,
) -> None:
    """A program computes one group of an expert's hidden units, and prepares it for the down matrix.

    With no GLU, the expert has no gate rows, and a unit is a squared ReLU.
    """
    PARTS: tl.constexpr = 1 if GLU is None else 2
    if work is None:
        group, slot, count = _dense_work(step, fields.TOKENS, TOKENS)
        expert = 0
    else:
        wait_for_previous_kernel()
        group, expert, slot, count = _expert_work(work, TOKENS)
    if count <= 0:
        return
    team = tl.arange(0, 32 * WARPS) // 16
    factors = find_factors(weights, next_bank, expert)
    ptx.prefetch_line(_rows(factors, group, team))
    SPLIT: tl.constexpr = WARPS // PARTS
    shared, biases = multiply(
        weights,
        bank,
        expert,
        PARTS * group,
        inputs,
        slot,
        count,
        GROUPS,
        WIDTHS,
        SCALE_BITS,
        WARPS,
        SPLIT,
        TOKENS,
    )
    _exit_idle_warps(count, WARPS)
    for done in range(0, count, 2 * WARPS):
        token = done + team
        scale = inverse_rms(inputs, slot + tl.minimum(token, count - 1), GROUPS, WIDTH, EPS)
        x = _finish(load_result(shared, 0, token, SPLIT, TOKENS), scale, biases, PARTS * group, BIAS)
        if GLU is not None:
            up = _finish(load_result(shared, 1, token, SPLIT, TOKENS), scale, biases, 2 * group + 1, BIAS)
        hidden: tl.tuple = ()
        for at in tl.static_range(4):
            hidden += (x[at] * tl.maximum(x[at], 0.0) if GLU is None else _glu(x[at], up[at], GLU),)
        groups = tl.broadcast_to(group, team.shape)
        store_input(
            hidden,
            load_group(factors, groups, 4, False),
            next_inputs,
            slot + token,
            groups,
            token < count,
            NEXT_GROUPS,
            False,
            ROTATE,
        )


@triton.jit
def _glu(gate: tl.tensor, up: tl.tensor, GLU: tl.constexpr) -> tl.tensor:
    ALPHA: tl.constexpr = GLU[0]
    LIMIT: tl.constexpr = GLU[1]
    SHIFT: tl.constexpr = GLU[2]
    CUBIC: tl.constexpr = GLU[3]
    if LIMIT > 0:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    exponent = tl.fma(gate * CUBIC, gate * gate, gate) if CUBIC != 0 else gate
    return gate * sigmoid(exponent * ALPHA) * (up + SHIFT if SHIFT != 0 else up)


@triton.jit
def down(
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    work: tl.tensor,
    parts: tl.tensor,
    PARTS_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    WARPS: tl.constexpr,
    TOKENS: tl.constexpr,
    counters: tl.tensor = None,
    gates: tl.tensor = None,
    target: tl.tensor = None,
    next_weights: tl.tensor = None,
    next_bank: tl.tensor = None,
    next_inputs: tl.tensor = None,
    TARGET_STRIDE: tl.constexpr = 0,
    EACH: tl.constexpr = 0,
    NEXT_GROUPS: tl.constexpr = 0,
    NEXT_MATRICES: tl.constexpr = 0,
    ROTATE: tl.constexpr = True,
    ADD: tl.constexpr = True,
) -> None:
    """Stores each slot's result. A step of one token has `counters`, and does the work of `combine` too."""
    block, expert, slot, count = _expert_work(work, TOKENS)
    if count <= 0:
        return
    shared, biases = multiply(
        weights, bank, expert, block, inputs, slot, count, GROUPS, WIDTHS, SCALE_BITS, WARPS, WARPS, TOKENS
    )
    team = tl.arange(0, 32 * WARPS) // 16
    for done in range(0, count, 2 * WARPS):
        token = done + team
        y = _finish(load_result(shared, 0, token, WARPS, TOKENS), None, biases, block, BIAS)
        ptx.store_four(_rows(parts + (slot + token) * PARTS_STRIDE, block, team), y, token < count)
    if counters is not None:  # noqa: SIM102 (Triton cannot join a constant test with one that runs.)
        if arrives_last(counters + block, EACH):
            blocks = tl.broadcast_to(block, team.shape)
            x = _add_experts(parts, None, gates, target, blocks, team == 0, PARTS_STRIDE, EACH, ADD)
            store_for_each(
                x,
                0,
                blocks,
                team == 0,
                next_weights,
                next_bank,
                next_inputs,
                NEXT_GROUPS,
                NEXT_MATRICES,
                True,
                ROTATE,
            )


@triton.jit
def combine(
    step: tl.tensor,
    parts: tl.tensor,
    slots: tl.tensor,
    gates: tl.tensor,
    target: tl.tensor,
    PARTS_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    NEXT_GROUPS: tl.constexpr,
    next_weights: tl.tensor = None,
    next_bank: tl.tensor = None,
    next_inputs: tl.tensor = None,
    NEXT_MATRICES: tl.constexpr = 0,
    ROTATE: tl.constexpr = True,
    ADD: tl.constexpr = True,
) -> None:
    """A program adds its experts' gated results to eight blocks of a token's row."""
    token = tl.program_id(0)
    if token >= tl.load(step + fields.TOKENS):
        return
    wait_for_previous_kernel()
    block = tl.program_id(1) * 8 + tl.arange(0, 128) // 16
    mask, block = block < NEXT_GROUPS, tl.minimum(block, NEXT_GROUPS - 1)
    slots, gates, target = slots + token * EACH, gates + token * EACH, target + token * TARGET_STRIDE
    x = _add_experts(parts, slots, gates, target, block, mask, PARTS_STRIDE, EACH, ADD)
    store_for_each(
        x, token, block, mask, next_weights, next_bank, next_inputs, NEXT_GROUPS, NEXT_MATRICES, True, ROTATE
    )


@triton.jit
def _add_experts(
    parts: tl.tensor,
    slots: tl.tensor,
    gates: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    PARTS_STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    ADD: tl.constexpr,
) -> tl.tuple:
    """Gives the row's new values too. With no `slots`, there is one token, and a tile for each expert."""
    x = ptx.load_four(_rows(row, block, block)) if ADD else (tl.zeros(block.shape, tl.float32),) * 4
    for use in tl.static_range(EACH):
        slot = use * TILE if slots is None else tl.load(slots + use)
        y, gate = ptx.load_four_parts(_rows(parts + slot * PARTS_STRIDE, block, block)), tl.load(gates + use)
        x = (
            tl.fma(y[0], gate, x[0]),
            tl.fma(y[1], gate, x[1]),
            tl.fma(y[2], gate, x[2]),
            tl.fma(y[3], gate, x[3]),
        )
    ptx.store_four(_rows(row, block, block), x, mask)
    return x


@triton.jit
def add_product(
    step: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    target: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    WARPS: tl.constexpr,
    TOKENS: tl.constexpr,
    next_weights: tl.tensor = None,
    next_bank: tl.tensor = None,
    next_inputs: tl.tensor = None,
    NEXT_GROUPS: tl.constexpr = 0,
    NEXT_MATRICES: tl.constexpr = 0,
    ROTATE: tl.constexpr = True,
    ADD: tl.constexpr = True,
    router: tl.tensor = None,
    router_biases: tl.tensor = None,
    scores: tl.tensor = None,
    counters: tl.tensor = None,
    choices: tl.tensor = None,
    gates: tl.tensor = None,
    work: tl.tensor = None,
    ROUTER: tl.constexpr = None,
) -> None:
    """Adds a product to the residual. With a `router`, there is one token, and this also routes it."""
    block, first, count = _dense_work(step, fields.TOKENS, TOKENS)
    if count <= 0:
        return
    if router is not None:
        route.prefetch_router(router, block, WARPS, ROUTER)
    shared, biases = multiply(
        weights, bank, 0, block, inputs, first, count, GROUPS, WIDTHS, SCALE_BITS, WARPS, WARPS, TOKENS
    )
    team = tl.arange(0, 32 * WARPS) // 16
    blocks = tl.broadcast_to(block, team.shape)
    for done in range(0, count, 2 * WARPS):
        token, mask = first + tl.minimum(done + team, count - 1), done + team < count
        rows = _rows(target + token * TARGET_STRIDE, block, team)
        y = _finish(load_result(shared, 0, done + team, WARPS, TOKENS), None, biases, block, BIAS)
        x = _add(ptx.load_four(rows), y) if ADD else y
        ptx.store_four(rows, x, mask)
        store_for_each(
            x,
            token,
            blocks,
            mask,
            next_weights,
            next_bank,
            next_inputs,
            NEXT_GROUPS,
            NEXT_MATRICES,
            True,
            ROTATE,
        )
    if router is not None:
        tl.debug_barrier()
        route.score_group(target, router, scores, block, 1, TARGET_STRIDE, ROUTER)
        if arrives_last(counters, tl.num_programs(1)):
            route.choose_experts(scores, router_biases, choices, gates, work, WARPS, ROUTER)
            if next_inputs is not None:
                tl.debug_barrier()
                route.prepare_choices(target, choices, weights, next_bank, next_inputs, WARPS, ROUTER, ROTATE)
