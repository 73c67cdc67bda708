"""The INT8 tables: looking up embeddings, and scoring the coarse head's best rows again."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.sampling import LOWEST, PEAK, SHORTLIST, TOP_K_BOUND, TOP_P_BOUND, rank
from moeedge.backends.cuda.kernels.shared import (
    PENALTY,
    ROW,
    TOKENS,
    arrives_last,
    inverse_rms,
    load_float,
    load_part,
)


@triton.jit
def _look_up(
    table: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """A table is a float32 scale for each row, padded to a multiple of 16, and then the rows."""
    at, codes = tl.arange(0, SPAN), table + (VOCAB + 15) // 16 * 64 + row.to(tl.int64) * WIDTH
    return tl.load(codes + at, at < WIDTH, 0).to(tl.float32) * tl.load(
        table.to(tl.pointer_type(tl.float32)) + row
    )


@triton.jit
def embed(
    state: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token, at = tl.program_id(0), tl.arange(0, SPAN)
    x = _look_up(table, tl.load(state + TOKENS + token), VOCAB, WIDTH, SPAN)
    tl.store(target + token * STRIDE + at, x * SCALE, at < WIDTH)


@triton.jit
def rescore(
    state: tl.tensor,
    table: tl.tensor,
    source: tl.tensor,
    gains: tl.tensor,
    seen: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAM_SPAN: tl.constexpr,
) -> None:
    """Also readies the logits for sampling: applies the repetition penalty, and finds their peak."""
    wait_for_previous_kernel()
    program, programs, at = tl.program_id(0), tl.num_programs(0), tl.arange(0, SPAN)
    x = tl.load(source + tl.load(state + ROW) * STRIDE + at, at < WIDTH, 0.0)
    x *= inverse_rms(tl.sum(x * x), WIDTH, EPS) * tl.load(gains + at, at < WIDTH, 0.0)
    # Common tokens have neighbouring ids, so rows are dealt out in turn to share the work.
    token = program + programs * tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < VOCAB, float("-inf"))
    waiting = (rank(values) >= tl.load(bounds + SHORTLIST)) & (token < VOCAB)
    for _ in range(tl.sum(waiting.to(tl.int32))):
        row = tl.min(tl.where(waiting, token, VOCAB))
        values = tl.where(token == row, tl.sum(_look_up(table, row, VOCAB, WIDTH, SPAN) * x), values)
        waiting &= token != row
    penalty = tl.where(tl.load(seen + token, token < VOCAB, 0) != 0, load_float(state, PENALTY), 1.0)
    values = tl.where(values > 0, values / penalty, values * penalty)
    tl.store(logits + token, values, token < VOCAB)

    tl.store(parts + program, tl.max(values))
    if arrives_last(counters, programs):
        each = tl.arange(0, PROGRAM_SPAN)
        peak = tl.max(load_part(parts + each, each < programs, float("-inf")))
        tl.store(bounds + PEAK, peak.to(tl.int32, bitcast=True))
        tl.store(bounds + TOP_K_BOUND, LOWEST)
        tl.store(bounds + TOP_P_BOUND, LOWEST)
