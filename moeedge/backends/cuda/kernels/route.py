"""Choosing each token's experts."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import arrives_last, inverse_rms, load_part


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
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    ROUTED: tl.constexpr,
    ROUTED_SPAN: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    LOGIT_BIAS: tl.constexpr,
    SELECTION_BIAS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SUM_EPS: tl.constexpr,
    SCALE: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr,
) -> None:
    """A program scores a few experts for one token, and the last to finish chooses."""
    ROWS: tl.constexpr = ROUTED + SHARED_GATE
    token, at = tl.program_id(0), tl.arange(0, SPAN)
    row = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    weights = tl.load(
        router + row[:, None] * WIDTH + at[None, :], (row < ROWS)[:, None] & (at < WIDTH)[None, :], 0.0
    )
    wait_for_previous_kernel()
    x = tl.load(source + token * STRIDE + at, at < WIDTH, 0.0)
    scores += token * ROWS
    products = tl.sum(weights.to(tl.float32) * x[None, :], 1)
    tl.store(scores + row, products * inverse_rms(tl.sum(x * x), WIDTH, EPS), row < ROWS)
    if arrives_last(counters + token, tl.num_programs(1)):
        choices, gates = choices + token * (TOP_K + SHARED), gates + token * (TOP_K + SHARED)
        expert = tl.arange(0, ROUTED_SPAN)
        logits = load_part(scores + expert, expert < ROUTED, float("-inf"))
        if LOGIT_BIAS:
            logits += tl.load(biases + expert, expert < ROUTED, 0.0)
        odds = tl.sigmoid(logits) if SIGMOID else tl.softmax(logits, 0)
        keys = odds + tl.load(biases + expert, expert < ROUTED, float("-inf")) if SELECTION_BIAS else logits
        rank = _choose(keys, choices, ROUTED, ROUTED_SPAN, TOP_K)
        if RENORMALISE:
            odds /= tl.sum(tl.where(rank < TOP_K, odds, 0.0)) + SUM_EPS
        tl.store(gates + rank, odds * SCALE, rank < TOP_K)
        gate = tl.sigmoid(tl.load(scores + ROUTED, cache_modifier=".cg")) if SHARED_GATE else 1.0
        for shared in tl.static_range(SHARED):
            tl.store(choices + TOP_K + shared, ROUTED + shared)
            tl.store(gates + TOP_K + shared, gate)


@triton.jit
def _choose(
    keys: tl.tensor, choices: tl.tensor, ROUTED: tl.constexpr, ROUTED_SPAN: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    """Gives each expert's place among the choices, or TOP_K if it has none."""
    rank = tl.full([ROUTED_SPAN], TOP_K, tl.int32)
    for place in range(TOP_K):
        # Ties go to the first. A NaN may point past the experts, and the gates then carry it to the logits.
        best = tl.minimum(tl.argmax(tl.where(rank < TOP_K, float("-inf"), keys), 0), ROUTED - 1)
        tl.store(choices + place, best)
        rank = tl.where(tl.arange(0, ROUTED_SPAN) == best, place, rank)
    return rank
