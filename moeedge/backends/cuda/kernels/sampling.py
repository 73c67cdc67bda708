"""Filtering the logits and drawing a token, with no sort."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields
from moeedge.backends.cuda.kernels.fields import LOWEST, load_float, sort_key
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import arrives_last, load_part, span
from moeedge.backends.cuda.state import SHIFTS

_FIRST_SHIFT = tl.constexpr(SHIFTS[0])


@triton.jit
def own_row(
    step: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    PARTS_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The grid's second axis is the scored row. This gives that row's draw, and its part of each buffer."""
    row = tl.program_id(1)
    logits, bounds, parts = (
        logits + row * LOGITS_STRIDE,
        bounds + row * fields.BOUNDS,
        parts + row * PARTS_STRIDE,
    )
    return fields.find_draw(step, row), logits, bounds, parts, counters + row


@triton.jit
def _log_odds(own: tl.tensor, bounds: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Gives each token's log-odds against the most likely token."""
    temperature = tl.maximum(load_float(own, fields.TEMPERATURE), 1e-9)
    return (values - load_float(bounds, fields.PEAK)) / temperature


@triton.jit
def narrow(
    step: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    shift: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    PARTS_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BOUND: tl.constexpr,
) -> None:
    """Finds five more bits of a filter's bound, which is the highest sort key that enough tokens reach.

    Top-k counts those tokens, and top-p adds up their odds.
    """
    wait_for_previous_kernel()
    if tl.program_id(1) >= tl.load(step + fields.SCORED):
        return
    own, logits, bounds, parts, counters = own_row(
        step, logits, bounds, parts, counters, LOGITS_STRIDE, PARTS_STRIDE
    )
    if (
        load_float(own, fields.TOP_P) >= 1
        if BOUND == fields.TOP_P_BOUND
        else load_float(own, fields.TOP_K) == 0
    ):
        return  # The launch is for another row's filter.
    program, programs = tl.program_id(0), tl.num_programs(0)
    token = program * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < VOCAB, 0.0)
    keys = sort_key(values)
    weights = tl.where(token < VOCAB, 1.0, 0.0)
    if BOUND == fields.TOP_P_BOUND:
        counted = (token < VOCAB) & (keys >= tl.load(bounds + fields.TOP_K_BOUND))
        weights = tl.where(counted, tl.exp(_log_odds(own, bounds, values)), 0.0)
    trial = tl.arange(0, 32)
    trials = tl.where(shift == _FIRST_SHIFT, LOWEST, tl.load(bounds + BOUND)) + (trial << shift)
    tl.store(parts + program * 32 + trial, tl.sum(tl.where(keys >= trials[:, None], weights, 0.0), 1))

    if arrives_last(counters, programs):
        sums = tl.zeros([64, 32], tl.float32)
        for start in range(0, programs, 64):
            each = start + tl.arange(0, 64)[:, None]
            sums += load_part(parts + each * 32 + trial, each < programs, 0.0)
        reached = tl.sum(sums, 0)
        enough = load_float(own, fields.TOP_K)
        if BOUND == fields.TOP_P_BOUND:
            nucleus = tl.max(reached) * load_float(own, fields.TOP_P)
            enough = tl.where(shift == _FIRST_SHIFT, nucleus, load_float(bounds, fields.NUCLEUS))
            tl.debug_barrier()
            tl.store(bounds + fields.NUCLEUS, enough.to(tl.int32, bitcast=True))
        passes = (reached >= enough) & (reached > 0)
        tl.store(bounds + BOUND, tl.max(tl.where(passes, trials, tl.min(trials))))


@triton.jit
def draw(
    step: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    seen: tl.tensor,
    chosen: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    PARTS_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Draws the token with the largest log-odds plus Gumbel noise. It gives -1 if a logit is not finite."""
    PROGRAMS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    if tl.program_id(1) >= tl.load(step + fields.SCORED):
        return
    own, logits, bounds, parts, counters = own_row(
        step, logits, bounds, parts, counters, LOGITS_STRIDE, PARTS_STRIDE
    )
    program = tl.program_id(0)
    token = program * BLOCK + tl.arange(0, BLOCK)
    noise = -tl.log(-tl.log(tl.clamp(tl.rand(tl.load(own + fields.SEED), token), 1e-10, 1 - 2.0**-20)))
    wait_for_previous_kernel()
    values = tl.load(logits + token, token < VOCAB, 0.0)
    odds = _log_odds(own, bounds, values)
    bound = tl.maximum(tl.load(bounds + fields.TOP_K_BOUND), tl.load(bounds + fields.TOP_P_BOUND))
    allowed = (token < VOCAB) & (sort_key(values) >= bound)
    allowed &= tl.exp(odds) >= load_float(own, fields.MIN_P)
    odds += tl.where(load_float(own, fields.TEMPERATURE) > 0, noise, 0.0)
    scores = tl.where(allowed, odds, float("-inf"))
    tl.store(parts + 3 * program, tl.max(scores))
    tl.store(parts + 3 * program + 1, (program * BLOCK + tl.argmax(scores, 0)).to(tl.float32))
    tl.store(parts + 3 * program + 2, tl.sum(values * 0))  # This is NaN if a logit is not finite.

    if arrives_last(counters, PROGRAMS):
        each = tl.arange(0, span(PROGRAMS))
        winner = tl.argmax(load_part(parts + 3 * each, each < PROGRAMS, float("-inf")), 0)
        finite = tl.sum(load_part(parts + 3 * each + 2, each < PROGRAMS, 0.0)) == 0
        best = load_part(parts + 3 * winner + 1, finite, -1.0).to(tl.int32)
        tl.store(chosen + tl.program_id(1), best)
        tl.store(seen + tl.program_id(1) * VOCAB + best, 1, finite)
