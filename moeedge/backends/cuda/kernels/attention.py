"""Causal attention over an FP16 KV cache of shape [KV heads, context, channels]."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.fields import CONTEXT, COUNT, POSITION
from moeedge.backends.cuda.kernels.hardware import prefetch, wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import arrives_last, load_part, load_row, rms_scale, span, store_row

_JOINED_VALUES = tl.constexpr(8192)  # The most values that a program holds in its registers.


@triton.jit
def rope_and_cache(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    """A program takes one GQA group of a prompt token. It applies RoPE in place, and fills the KV cache."""
    wait_for_previous_kernel()
    token, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(state + POSITION) + token
    angles += position * ROTARY_DIM
    member = tl.arange(0, span(GQA_GROUP))[:, None]
    channel = tl.arange(0, span(HEAD_DIM))
    queries += token * STRIDE + (head * GQA_GROUP + member % GQA_GROUP) * HEAD_DIM
    query = _rope(queries, query_gains, angles, channel[None, :], HEAD_DIM, EPS, ROTARY_DIM)
    source = token * STRIDE + head * HEAD_DIM
    key = _rope(keys + source, key_gains, angles, channel, HEAD_DIM, EPS, ROTARY_DIM)
    cached = (head.to(tl.int64) * tl.load(state + CONTEXT) + position) * HEAD_DIM
    store_row(key_cache + cached, key, HEAD_DIM)
    store_row(value_cache + cached, load_row(values + source, HEAD_DIM), HEAD_DIM)
    tl.debug_barrier()  # Two threads read each channel, and both must do so before it is overwritten.
    tl.store(queries + channel, query, (member < GQA_GROUP) & (channel < HEAD_DIM))


@triton.jit
def _rope(
    heads: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    channel: tl.tensor,
    HEAD_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    """Loads one head or a column of heads, and applies RoPE. With EPS, it applies RMSNorm first."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    partner = (channel + HALF) % ROTARY_DIM
    x = tl.load(heads + channel, channel < HEAD_DIM, 0.0)
    other = tl.load(heads + partner)
    cos = tl.load(angles + channel % HALF)
    sin = tl.load(angles + HALF + channel % HALF)
    if EPS > 0:
        gain = tl.load(gains + channel, channel < HEAD_DIM, 0.0)
        other_gain = tl.load(gains + partner)
        scale = rms_scale(x, HEAD_DIM, EPS)
        x *= gain * scale
        other *= other_gain * scale
    return tl.where(channel < ROTARY_DIM, x * cos + tl.where(channel < HALF, -other, other) * sin, x)


@triton.jit
def attend(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    sinks: tl.tensor,
    STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes a TILE of the queries that share a KV head.

    One token has too few queries to fill the GPU, so decoding divides the context into SPLITS. The last split
    writes the token to the KV cache, as no other split reads that position.
    """
    SPAN: tl.constexpr = max(16, span(HEAD_DIM))
    DECODING: tl.constexpr = SPLITS > 1
    tile, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = 1 if DECODING else tl.load(state + COUNT)
    position = tl.load(state + POSITION)
    visible = position + tl.minimum(count, tl.cdiv((tile + 1) * TILE, GQA_GROUP))
    oldest = tl.maximum(position + tile * TILE // GQA_GROUP + 1 - WINDOW, 0) if WINDOW else 0
    length = tl.cdiv(visible - oldest, SPLITS * BLOCK) * BLOCK
    first = oldest + split * length
    stop = tl.minimum(first + length, visible)
    if first >= stop:
        return
    cached = head.to(tl.int64) * tl.load(state + CONTEXT) * HEAD_DIM
    key_cache += cached
    value_cache += cached
    if DECODING:
        prefetch(key_cache + first * HEAD_DIM, tl.minimum(stop - first, 256) * HEAD_DIM)
        prefetch(value_cache + first * HEAD_DIM, tl.minimum(stop - first, 256) * HEAD_DIM)
        if EPS > 0:
            prefetch(query_gains, HEAD_DIM)
            prefetch(key_gains, HEAD_DIM)
        prefetch(angles + position * ROTARY_DIM, ROTARY_DIM)
    wait_for_previous_kernel()

    row = tile * TILE + tl.arange(0, TILE)[:, None]
    channel = tl.arange(0, SPAN)[None, :]
    inside = (row < count * GQA_GROUP) & (channel < HEAD_DIM)
    token = 0 if DECODING else row // GQA_GROUP
    query_head = head * GQA_GROUP + row % GQA_GROUP
    queries += token * STRIDE + query_head * HEAD_DIM
    if DECODING:  # The row after the queries holds the key, so that one pass applies RoPE to both.
        is_key = row == GQA_GROUP
        heads = tl.where(is_key, keys + head * HEAD_DIM, queries)
        gains = tl.where(is_key, key_gains, query_gains)
        value = load_row(values + head * HEAD_DIM, HEAD_DIM)
        query = _rope(heads, gains, angles + position * ROTARY_DIM, channel, HEAD_DIM, EPS, ROTARY_DIM)
        if stop == visible:
            places = tl.broadcast_to(key_cache + position * HEAD_DIM + channel, query.shape)
            tl.store(places, query, is_key & (channel < HEAD_DIM))
            store_row(value_cache + position * HEAD_DIM, value, HEAD_DIM)
            tl.debug_barrier()
    else:
        query = tl.load(queries + channel, inside, 0.0)
    query = (query * SCALE).to(tl.float16)

    peak = tl.full([TILE, 1], -1e30, tl.float32)  # It is finite because a window may hide a whole block.
    total = tl.zeros([TILE, 1], tl.float32)
    mixed = tl.zeros([TILE, SPAN], tl.float32)
    if SINKS:
        peak = tl.where(split == 0, tl.load(sinks + query_head), peak)
        total += (split == 0).to(tl.float32)
    for start in range(first, stop, BLOCK):
        at = start + tl.arange(0, BLOCK)
        offsets = at[:, None] * HEAD_DIM + channel
        stored = (at < stop)[:, None] & (channel < HEAD_DIM)
        scores = tl.dot(query, tl.trans(tl.load(key_cache + offsets, stored, 0.0)))
        age = position + token - at[None, :]
        scores = tl.where((age >= 0) & (age < WINDOW) if WINDOW else age >= 0, scores, float("-inf"))
        odds, shrink, peak, total = _softmax_step(scores, peak, total)
        mixed = tl.dot(odds.to(tl.float16), tl.load(value_cache + offsets, stored, 0.0), mixed * shrink)
    mixed /= total
    used = tl.cdiv(visible - oldest, length)
    if not DECODING or used == 1:
        tl.store(target + token * TARGET_STRIDE + query_head * HEAD_DIM + channel, mixed, inside)
        return
    # A part holds its channels, and then the logarithm of its weight.
    part = parts + (query_head * SPLITS + split) * (SPAN + 4)
    tl.store(part + channel, mixed, row < GQA_GROUP)
    tl.store(part + SPAN, peak + tl.log(total), row < GQA_GROUP)
    if arrives_last(counters + head, used):
        query_heads = head * GQA_GROUP + tl.arange(0, span(GQA_GROUP))[:, None] % GQA_GROUP
        joined = _join(parts + query_heads * SPLITS * (SPAN + 4), used, SPAN, SPLITS)
        tl.store(target + query_heads * HEAD_DIM + channel, joined, channel < HEAD_DIM)


@triton.jit
def _join(parts: tl.tensor, used: tl.tensor, SPAN: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """Joins the splits of a column of heads. It loads many at once, as each trip to memory is slow."""
    AT_ONCE: tl.constexpr = max(1, min(SPLITS, _JOINED_VALUES // (parts.shape[0] * SPAN)))
    peak = tl.full(parts.shape, -1e30, tl.float32)
    total = tl.zeros(parts.shape, tl.float32)
    mixed = tl.zeros([parts.shape[0], SPAN], tl.float32)
    for first in range(0, used, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[None, :]
        part = parts + split * (SPAN + 4)
        values = load_part(part[:, :, None] + tl.arange(0, SPAN), (split < used)[:, :, None], 0.0)
        odds, shrink, peak, total = _softmax_step(load_part(part + SPAN, split < used, -1e30), peak, total)
        mixed = mixed * shrink + tl.sum(values * odds[:, :, None], 1)
    return mixed / total


@triton.jit
def _softmax_step(scores: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """Adds a block of scores to an online softmax. Earlier sums must be multiplied by the second result."""
    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    odds = tl.exp(scores - new_peak)
    shrink = tl.exp(peak - new_peak)
    return odds, shrink, new_peak, total * shrink + tl.sum(odds, 1, keep_dims=True)
