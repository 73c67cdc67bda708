"""RoPE, and writing the KV cache, which is FP16 and has the shape [KV heads, capacity, channels]."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import load_row, rms_scale, span, store_row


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
    """Loads one head or a column of heads, and applies RoPE. With `gains`, it applies RMSNorm first."""
    x = tl.load(heads + channel, channel < HEAD_DIM, 0.0)
    if gains is not None:
        scale = rms_scale(x, HEAD_DIM, EPS)
        x *= tl.load(gains + channel, channel < HEAD_DIM, 0.0) * scale
    if ROTARY_DIM > 0:
        HALF: tl.constexpr = ROTARY_DIM // 2
        partner = (channel + HALF) % ROTARY_DIM
        other = tl.load(heads + partner)
        cos = tl.load(angles + channel % HALF)
        sin = tl.load(angles + HALF + channel % HALF)
        if gains is not None:
            other *= tl.load(gains + partner) * scale
        x = tl.where(channel < ROTARY_DIM, x * cos + tl.where(channel < HALF, -other, other) * sin, x)
    return x


@triton.jit
def rope_queries(
    queries: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    target: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    """Applies RoPE to a GQA group. The target may be the same place."""
    member, channel = tl.arange(0, span(GQA_GROUP))[:, None], tl.arange(0, span(HEAD_DIM))[None, :]
    heads = queries + member % GQA_GROUP * HEAD_DIM
    query = _rope(heads, gains, angles, channel, HEAD_DIM, EPS, ROTARY_DIM)
    tl.debug_barrier()  # Two threads read each channel, and both must do so before it is overwritten.
    tl.store(target + member * TARGET_STRIDE + channel, query, (member < GQA_GROUP) & (channel < HEAD_DIM))


@triton.jit
def write_cache(
    key: tl.tensor,
    value: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    key_at: tl.tensor,
    value_at: tl.tensor,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    channel = tl.arange(0, span(HEAD_DIM))
    values = load_row(value, VALUE_DIM)
    store_row(key_at, _rope(key, gains, angles, channel, HEAD_DIM, EPS, ROTARY_DIM), HEAD_DIM)
    store_row(value_at, values, VALUE_DIM)


@triton.jit
def find_cache(
    caches: tl.tensor, segment: tl.tensor, head: tl.tensor, capacity: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    return fields.find_state(caches, segment, tl.float16) + head.to(tl.int64) * capacity * HEAD_DIM


@triton.jit
def rope_and_cache(
    step: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    key_caches: tl.tensor,
    value_caches: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    query_gains: tl.tensor = None,
    key_gains: tl.tensor = None,
) -> None:
    """A program takes one GQA group of a prompt token. It applies RoPE in place, and fills the KV cache."""
    token, head = tl.load(step + fields.DECODED) + tl.program_id(0), tl.program_id(1)
    if token >= tl.load(step + fields.TOKENS):
        return
    segment = tl.load(fields.find_token(step, token) + fields.OWN_SEGMENT)
    first_row, _, position, capacity = fields.load_segment(step, segment)
    position += token - first_row
    angles += position * ROTARY_DIM
    wait_for_previous_kernel()
    key_at = find_cache(key_caches, segment, head, capacity, HEAD_DIM) + position * HEAD_DIM
    value_at = find_cache(value_caches, segment, head, capacity, VALUE_DIM) + position * VALUE_DIM
    keys += token * KEYS_STRIDE + head * HEAD_DIM
    values += token * VALUES_STRIDE + head * VALUE_DIM
    write_cache(keys, values, key_gains, angles, key_at, value_at, HEAD_DIM, VALUE_DIM, EPS, ROTARY_DIM)
    queries += token * QUERIES_STRIDE + head * (GQA_GROUP * HEAD_DIM)
    rope_queries(queries, query_gains, angles, queries, HEAD_DIM, GQA_GROUP, HEAD_DIM, EPS, ROTARY_DIM)
