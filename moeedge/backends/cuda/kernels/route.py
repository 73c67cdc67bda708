"""Choosing each token's experts."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.fields import LOWEST, sort_key
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import arrives_last, load_part, load_row, rms_scale, span
from moeedge.backends.cuda.kernels.weights import GROUP, PANEL


@triton.jit
def route(
    source: tl.tensor,
    router: tl.tensor,
    biases: tl.tensor,
    scores: tl.tensor,
    counters: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    ROUTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    BIAS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SUM_EPS: tl.constexpr,
    SCALE: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A program scores a few experts for one token. The last program to finish chooses the best."""
    ROWS: tl.constexpr = ROUTED + SHARED_GATE
    token = tl.program_id(0)
    row = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    # A router is stored in panels, and a panel has all its rows' values for one input side by side.
    COLUMNS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP * GROUP
    column = tl.arange(0, span(WIDTH))[:, None]
    router += (row // PANEL * PANEL * COLUMNS + row % PANEL)[None, :] + column * PANEL
    weights = tl.load(router, (column < WIDTH) & (row < (ROWS + PANEL - 1) // PANEL * PANEL)[None, :], 0.0)
    wait_for_previous_kernel()
    x = load_row(source + token * SOURCE_STRIDE, WIDTH)
    scores += token * ROWS
    products = tl.sum(weights.to(tl.float32) * x[:, None], 0)
    tl.store(scores + row, products * rms_scale(x, WIDTH, EPS), row < ROWS)
    if AT_ONCE >= ROWS:
        tl.debug_barrier()
    elif not arrives_last(counters + token, tl.num_programs(1)):
        return

    # Each warp repeats the whole choice in a row of its own. That is faster than waiting for other warps.
    expert = tl.broadcast_to(tl.arange(0, span(ROUTED))[None, :], [WARPS, span(ROUTED)])
    logits = load_part(scores + expert, expert < ROUTED, float("-inf"))
    if BIAS == "logit":
        logits += load_row(biases, ROUTED)
    if SCORE == "sigmoid":
        odds = tl.sigmoid(logits)
    else:
        odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        odds /= tl.sum(odds, 1, keep_dims=True)
    keys = sort_key(odds + load_row(biases, ROUTED) if BIAS == "selection" else logits)
    keys = tl.where(expert < ROUTED, keys, LOWEST)
    rank = tl.full(expert.shape, TOP_K, tl.int32)
    for place in range(TOP_K):
        tied = tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, ROUTED)
        is_best = expert == tl.min(tied, 1, keep_dims=True)  # The first expert wins a tie.
        rank = tl.where(is_best, place, rank)
        keys = tl.where(is_best, LOWEST, keys)
    if RENORMALISE:
        odds /= tl.sum(tl.where(rank < TOP_K, odds, 0.0), 1, keep_dims=True) + SUM_EPS
    choices += token * (TOP_K + SHARED)
    gates += token * (TOP_K + SHARED)
    tl.store(choices + rank, expert, rank < TOP_K)
    tl.store(gates + rank, odds * SCALE, rank < TOP_K)
    for shared in tl.static_range(SHARED):
        tl.store(choices + TOP_K + shared, ROUTED + shared)
        tl.store(gates + TOP_K + shared, tl.sigmoid(load_part(scores + ROUTED)) if SHARED_GATE else 1.0)
