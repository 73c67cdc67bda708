"""DeltaNet and Mamba-2: token by token for decoding, and in chunks on the tensor cores for prompts.

A head's state is [value channels, key channels]. Under the delta rule, each token's correction depends on
the earlier ones, which makes a triangular system for each chunk. `solve_chunks` solves all of them at once,
and leaves `scan_chunks` four small products for each chunk. Mamba-2 has no system, and one product fewer.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda import state
from moeedge.backends.cuda.kernels import fields
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import span

_CHUNK = tl.constexpr(state.DELTA_CHUNK)


@triton.jit
def scan(
    step: tl.tensor,
    qkv: tl.tensor,
    rates: tl.tensor,
    target: tl.tensor,
    decay: tl.tensor,
    recurrent: tl.tensor,
    offset: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    RATES_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    EPS: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> None:
    """A program takes a STRIP of one head's value channels through a token and its draft.

    It holds the state in runs of 16 key channels. So only four threads share a row, and sums are cheap.
    """
    RUNS: tl.constexpr = (KEY_DIM + 15) // 16
    head, segment = tl.program_id(0), tl.program_id(2)
    if segment >= tl.load(step + fields.FIRST_PROMPT):
        return
    first_row, count, _, _ = fields.load_segment(step, segment)
    channel = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[:, None]
    column, at = head * VALUE_DIM + channel, tl.broadcast_to(tl.arange(0, 16)[None, :], [STRIP, 16])
    states = _find_states(recurrent, segment, offset) + column * KEY_DIM + at
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + at
    wait_for_previous_kernel()
    for row in tl.range(first_row, first_row + count, num_stages=1):
        memory = _load_runs(states, at, channel < VALUE_DIM, KEY_DIM)
        query = _load_runs(queries + row * QKV_STRIDE, at, True, KEY_DIM)
        key = _load_runs(queries + row * QKV_STRIDE + KEY_HEADS * KEY_DIM, at, True, KEY_DIM)
        value = tl.load(qkv + row * QKV_STRIDE + 2 * KEY_HEADS * KEY_DIM + column, channel < VALUE_DIM, 0.0)
        beta, log_decay = _gates(rates + row * RATES_STRIDE + head, decay + head, HEADS, DELTA_RULE)
        kept, correction = tl.exp(log_decay), beta * value
        if DELTA_RULE:
            key_scale = tl.rsqrt(_inner(key, key) + EPS)
            correction = beta * (value - _inner(memory, key) * (kept * key_scale)) * key_scale
        updated: tl.tuple = ()
        for run in tl.static_range(RUNS):
            updated += (tl.fma(key[run], correction, memory[run] * kept),)
            tl.store(states + 16 * run, updated[run], (channel < VALUE_DIM) & (at < KEY_DIM - 16 * run))
        if DELTA_RULE:
            mixed = _inner(updated, query) * tl.rsqrt((_inner(query, query) + EPS) * KEY_DIM)
        else:
            mixed = _inner(updated, query) + value * tl.load(decay + 2 * HEADS + head)
        tl.store(target + row * TARGET_STRIDE + column, mixed, channel < VALUE_DIM)
        tl.debug_barrier()


@triton.jit
def _load_runs(start: tl.tensor, at: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    runs: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, 16):
        runs += (tl.load(start + first, (at < WIDTH - first) & mask, 0.0),)
    return runs


@triton.jit
def _inner(x: tl.tuple, y: tl.tuple) -> tl.tensor:
    total = x[0] * y[0]
    for run in tl.static_range(1, len(x)):
        total = tl.fma(x[run], y[run], total)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def solve_chunks(
    step: tl.tensor,
    qkv: tl.tensor,
    rates: tl.tensor,
    target: tl.tensor,
    decay: tl.tensor,
    solved: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    RATES_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> None:
    """A program takes one chunk of one head. In the target, it leaves the corrections for a state of zero."""
    SPAN: tl.constexpr = max(16, span(KEY_DIM))
    chunk, head = tl.program_id(0), tl.program_id(1)
    segment = tl.load(step + fields.FIRST_PROMPT) + tl.program_id(2)
    if segment >= tl.load(step + fields.SEGMENTS):
        return
    first_row, count, _, _ = fields.load_segment(step, segment)
    if chunk * _CHUNK >= count:
        return
    wait_for_previous_kernel()
    later, earlier = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    token = chunk * _CHUNK + tl.arange(0, _CHUNK)
    real, row = token < count, first_row + tl.minimum(token, count - 1)
    beta, log_decay = _gates(rates + row * RATES_STRIDE + head, decay + head, HEADS, DELTA_RULE)
    # A decay this strong leaves nothing. A stronger one would cost the differences below their digits.
    log_decay = tl.where(real, tl.maximum(log_decay, -30.0, tl.PropagateNan.ALL), 0.0)
    so_far, in_all = tl.sum(tl.where(earlier <= later, log_decay[None, :], 0.0), 1), tl.sum(log_decay)
    between = tl.where(earlier <= later, tl.exp(so_far[:, None] - so_far[None, :]), 0.0)
    from_start, to_end = tl.exp(so_far)[:, None], tl.exp(in_all - so_far)[:, None]
    real, row, beta = real[:, None], row[:, None], tl.where(real, beta, 0.0)

    at = tl.arange(0, SPAN)[None, :]
    queries = qkv + row * QKV_STRIDE + head // (HEADS // KEY_HEADS) * KEY_DIM + at
    query, key = (
        tl.load(queries, at < KEY_DIM, 0.0),
        tl.load(queries + KEY_HEADS * KEY_DIM, at < KEY_DIM, 0.0),
    )
    if DELTA_RULE:
        query, key = _l2_norm(query, EPS), _l2_norm(key, EPS)
    channel = tl.arange(0, max(16, span(VALUE_DIM)))[None, :]
    column = head * VALUE_DIM + channel
    value = tl.load(qkv + row * QKV_STRIDE + 2 * KEY_HEADS * KEY_DIM + column, channel < VALUE_DIM, 0.0)
    reads, writes, erases, scores, kept = _find_solved(solved, first_row, segment, chunk, head, HEADS, SPAN)
    tl.store(reads, query * from_start)
    tl.store(kept, tl.exp(in_all))
    overlaps = _dot(query, tl.trans(key)) * between
    if DELTA_RULE:
        tl.store(writes, key * to_end)
        tl.store(scores, overlaps)
        inverse = _inverse(tl.where(later > earlier, _dot(key, tl.trans(key)) * between * beta[:, None], 0.0))
        tl.store(erases, _dot(inverse, key * (beta[:, None] * from_start)))
        value = _dot(inverse, value * beta[:, None])
    else:  # The values stay as they are, so the skip connection is one more score.
        tl.store(writes, key * (to_end * beta[:, None]))
        skip = tl.where(later == earlier, tl.load(decay + 2 * HEADS + head), 0.0)
        tl.store(scores, overlaps * beta[None, :] + skip)
    tl.store(target + row * TARGET_STRIDE + column, value, real & (channel < VALUE_DIM))


@triton.jit
def scan_chunks(
    step: tl.tensor,
    target: tl.tensor,
    solved: tl.tensor,
    recurrent: tl.tensor,
    offset: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> None:
    """A program takes a STRIP of one head's value channels through a prompt."""
    SPAN: tl.constexpr = max(16, span(KEY_DIM))
    head, segment = tl.program_id(0), tl.load(step + fields.FIRST_PROMPT) + tl.program_id(2)
    if segment >= tl.load(step + fields.SEGMENTS):
        return
    first_row, count, _, _ = fields.load_segment(step, segment)
    channel, at = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, SPAN)[None, :]
    column, inside = head * VALUE_DIM + channel, (channel < VALUE_DIM) & (at < KEY_DIM)
    states = _find_states(recurrent, segment, offset) + column * KEY_DIM + at
    wait_for_previous_kernel()
    memory = tl.load(states, inside, 0.0)
    for chunk in range(tl.cdiv(count, _CHUNK)):
        reads, writes, erases, scores, kept = _find_solved(
            solved, first_row, segment, chunk, head, HEADS, SPAN
        )
        token = chunk * _CHUNK + tl.arange(0, _CHUNK)[None, :]
        rows, real = (
            target + (first_row + token) * TARGET_STRIDE + column,
            (token < count) & (channel < VALUE_DIM),
        )
        corrections = tl.load(rows, real, 0.0)
        if DELTA_RULE:
            corrections -= _dot(memory, tl.trans(tl.load(erases)))
        mixed = _dot(memory, tl.trans(tl.load(reads))) + _dot(corrections, tl.trans(tl.load(scores)))
        tl.store(rows, mixed * KEY_DIM**-0.5 if DELTA_RULE else mixed, real)
        memory = memory * tl.load(kept) + _dot(corrections, tl.load(writes))
    tl.store(states, memory, inside)


@triton.jit
def _find_solved(
    solved: tl.tensor,
    first_row: tl.tensor,
    segment: tl.tensor,
    chunk: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Gives a chunk's three [tokens, key channels] matrices, its scores, and its decay."""
    SIZE: tl.constexpr = _CHUNK * SPAN
    solved += ((first_row // _CHUNK + segment + chunk) * HEADS + head) * (3 * SIZE + _CHUNK * _CHUNK + 16)
    token = tl.arange(0, _CHUNK)[:, None]
    first = solved + token * SPAN + tl.arange(0, SPAN)[None, :]
    scores = solved + 3 * SIZE + token * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    kept = (solved + 3 * SIZE + _CHUNK * _CHUNK).to(tl.pointer_type(tl.float32))
    return first, first + SIZE, first + 2 * SIZE, scores, kept


@triton.jit
def _find_states(recurrent: tl.tensor, segment: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return fields.find_state(recurrent, segment, tl.float32) + offset * fields.STATE_UNIT


@triton.jit
def _gates(
    rates: tl.tensor, decay: tl.tensor, HEADS: tl.constexpr, DELTA_RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives how strongly a token writes, and the logarithm of the decay."""
    time_step = _softplus(tl.load(rates + (HEADS if DELTA_RULE else 0)) + tl.load(decay + HEADS))
    return tl.sigmoid(tl.load(rates)) if DELTA_RULE else time_step, -tl.load(decay) * time_step


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Inverts the identity plus a strictly lower triangle. Each turn doubles the blocks that are done."""
    row, column = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        inverse -= _dot(_dot(inverse, tl.where((row ^ column) >> level == 1, lower, 0.0)), inverse)
    return inverse


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The operands are rounded to FP16, as those of attention are. The state itself stays in float32."""
    return tl.dot(a.to(tl.float16), b.to(tl.float16))


@triton.jit
def _l2_norm(x: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # If this is very small, adding 1 would lose most of its digits.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
