"""Filtering the logits and drawing a token, with no sort."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import (
    MIN_P,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    arrives_last,
    load_float,
    load_part,
)
from moeedge.backends.cuda.state import SHIFTS, Bound
from moeedge.store.head import RESCORED_ROWS

SHORTLIST, TOP_K_BOUND, TOP_P_BOUND, PEAK, NUCLEUS = (tl.constexpr(bound.value) for bound in Bound)
LOWEST = tl.constexpr(-(1 << 31))
_FIRST_SHIFT, _RESCORED = tl.constexpr(SHIFTS[0]), tl.constexpr(float(RESCORED_ROWS))


@triton.jit
def rank(values: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ bits >> 31 & 0x7FFFFFFF


@triton.jit
def _log_odds(state: tl.tensor, bounds: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Against the likeliest token."""
    return (values - load_float(bounds, PEAK)) / tl.maximum(load_float(state, TEMPERATURE), 1e-9)


@triton.jit
def narrow(
    state: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    shift: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BOUND: tl.constexpr,
) -> None:
    """Finds five more bits of the highest rank that enough tokens reach: by count, or for top-p by weight."""
    wait_for_previous_kernel()
    program, programs, step = tl.program_id(0), tl.num_programs(0), tl.arange(0, 32)
    token = program * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < VOCAB, 0.0)
    ranks, weights = rank(values), tl.where(token < VOCAB, 1.0, 0.0)
    if BOUND == TOP_P_BOUND:
        counted = (token < VOCAB) & (ranks >= tl.load(bounds + TOP_K_BOUND))
        weights = tl.where(counted, tl.exp(_log_odds(state, bounds, values)), 0.0)
    trials = tl.where(shift == _FIRST_SHIFT, LOWEST, tl.load(bounds + BOUND)) + (step << shift)
    tl.store(
        parts + program * 32 + step,
        tl.sum(tl.where(ranks[None, :] >= trials[:, None], weights[None, :], 0.0), 1),
    )

    if arrives_last(counters, programs):
        sums = tl.zeros([64, 32], tl.float32)
        for start in range(0, programs, 64):
            each = start + tl.arange(0, 64)[:, None]
            sums += load_part(parts + each * 32 + step[None, :], each < programs, 0.0)
        reached = tl.sum(sums, 0)
        if BOUND == TOP_P_BOUND:
            enough = tl.where(
                shift == _FIRST_SHIFT, tl.max(reached) * load_float(state, TOP_P), load_float(bounds, NUCLEUS)
            )
            tl.debug_barrier()
            tl.store(bounds + NUCLEUS, enough.to(tl.int32, bitcast=True))
        else:
            enough = _RESCORED if BOUND == SHORTLIST else load_float(state, TOP_K)
        tl.store(
            bounds + BOUND, tl.max(tl.where((reached >= enough) & (reached > 0), trials, tl.min(trials)))
        )


@triton.jit
def draw(
    state: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    seen: tl.tensor,
    chosen: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAM_SPAN: tl.constexpr,
) -> None:
    """The largest of the log-odds plus Gumbel noise is a fair draw. Gives -1 if a logit is not finite."""
    wait_for_previous_kernel()
    program, programs = tl.program_id(0), tl.num_programs(0)
    token = program * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < VOCAB, 0.0)
    odds = _log_odds(state, bounds, values)
    bound = tl.maximum(tl.load(bounds + TOP_K_BOUND), tl.load(bounds + TOP_P_BOUND))
    allowed = (token < VOCAB) & (rank(values) >= bound) & (tl.exp(odds) >= load_float(state, MIN_P))
    noise = -tl.log(-tl.log(tl.clamp(tl.rand(tl.load(state + SEED), token), 1e-10, 1 - 2.0**-20)))
    scores = tl.where(allowed, odds + tl.where(load_float(state, TEMPERATURE) > 0, noise, 0.0), float("-inf"))
    tl.store(parts + 3 * program, tl.max(scores))
    tl.store(parts + 3 * program + 1, (program * BLOCK + tl.argmax(scores, 0)).to(tl.float32))
    tl.store(parts + 3 * program + 2, tl.sum(values * 0))

    if arrives_last(counters, programs):
        each = tl.arange(0, PROGRAM_SPAN)
        winner = tl.argmax(load_part(parts + 3 * each, each < programs, float("-inf")), 0)
        finite = tl.sum(load_part(parts + 3 * each + 2, each < programs, 0.0)) == 0
        best = load_part(parts + 3 * winner + 1, finite, -1.0).to(tl.int32)
        tl.store(chosen, best)
        tl.store(seen + best, 1, finite)
