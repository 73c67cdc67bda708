"""Choosing each token's experts."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.shared import arrives_last, inverse_rms, load_part


@triton.jit
def route(
    source: tl.tensor,
    router: tl.tensor,
    scores: tl.tensor,
    counters: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    AT_ONCE: tl.constexpr,
    EACH: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    """A program scores a few experts for one token, and the last to finish chooses."""
    token, at = tl.program_id(0), tl.arange(0, SPAN)
    expert = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    x = tl.load(source + token * STRIDE + at, at < WIDTH, 0.0)
    rows = tl.load(
        router + expert[:, None] * WIDTH + at[None, :],
        (expert < EXPERTS)[:, None] & (at < WIDTH)[None, :],
        0.0,
    )
    scores += token * EXPERTS
    tl.store(
        scores + expert,
        tl.sum(rows.to(tl.float32) * x[None, :], 1) * inverse_rms(tl.sum(x * x), WIDTH, EPS),
        expert < EXPERTS,
    )
    if arrives_last(counters + token, tl.num_programs(1)):
        _choose(scores, choices + token * EACH, gates + token * EACH, EXPERTS, EXPERT_SPAN, EACH, RENORMALISE)


@triton.jit
def _choose(
    scores: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    EACH: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    expert = tl.arange(0, EXPERT_SPAN)
    score = load_part(scores + expert, expert < EXPERTS, float("-inf"))
    odds = tl.exp(score - tl.max(score))
    rank = tl.full([EXPERT_SPAN], EACH, tl.int32)
    for place in range(EACH):
        # Ties go to the first. A NaN may point past the experts, and the gates then carry it to the logits.
        best = tl.minimum(tl.argmax(tl.where(rank < EACH, float("-inf"), score), 0), EXPERTS - 1)
        tl.store(choices + place, best)
        rank = tl.where(expert == best, place, rank)
    total = tl.sum(tl.where(rank < EACH, odds, 0.0)) if RENORMALISE else tl.sum(odds)
    tl.store(gates + rank, odds / total, rank < EACH)
