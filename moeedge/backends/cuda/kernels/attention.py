"""Causal attention over an FP16 cache of [heads, context, channels]."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import (
    CONTEXT,
    COUNT,
    POSITION,
    arrives_last,
    inverse_rms,
    load_part,
)

_JOINED_VALUES = tl.constexpr(8192)  # The most that a program holds in registers.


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
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    """Normalises and turns one query head in place. The first of each group also fills the cache."""
    wait_for_previous_kernel()
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, SPAN)
    position = tl.load(state + POSITION) + token
    angles += position * ROTARY_DIM
    query = queries + token * STRIDE + head * SIZE
    rotary_dim = _apply_rope(query, query_gains, angles, SIZE, SPAN, EPS, ROTARY_DIM)
    tl.debug_barrier()  # Every channel is read by two threads before one overwrites it.
    tl.store(query + at, rotary_dim, at < SIZE)
    if head % GQA_GROUP == 0:
        start, row = head // GQA_GROUP * SIZE, token * STRIDE
        key = _apply_rope(keys + row + start, key_gains, angles, SIZE, SPAN, EPS, ROTARY_DIM)
        value = tl.load(values + row + start + at, at < SIZE, 0.0)
        cached = _cached(state, head // GQA_GROUP, SIZE) + position * SIZE + at
        tl.store(key_cache + cached, key, at < SIZE)
        tl.store(value_cache + cached, value, at < SIZE)


@triton.jit
def _cached(state: tl.tensor, head: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where a head starts in the cache."""
    return head.to(tl.int64) * tl.load(state + CONTEXT) * SIZE


@triton.jit
def _apply_rope(
    head: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    at = tl.arange(0, SPAN)
    inside, partner, pair = at < SIZE, (at + ROTARY_DIM // 2) % ROTARY_DIM, at % (ROTARY_DIM // 2)
    x, other = tl.load(head + at, inside, 0.0), tl.load(head + partner)
    if EPS > 0:
        scale = inverse_rms(tl.sum(x * x), SIZE, EPS)
        x, other = x * scale * tl.load(gains + at, inside, 0.0), other * scale * tl.load(gains + partner)
    cos, sin = tl.load(angles + pair), tl.load(angles + ROTARY_DIM // 2 + pair)
    return tl.where(at < ROTARY_DIM, x * cos + tl.where(at < ROTARY_DIM // 2, -other, other) * sin, x)


@triton.jit
def attend(
    state: tl.tensor,
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    sinks: tl.tensor,
    STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    GQA_SPAN: tl.constexpr,
) -> None:
    """A program takes a TILE of the queries that share a key/value head. A single token has too few to
    fill the GPU, so its context is split among programs, and the last to finish joins their parts."""
    wait_for_previous_kernel()
    tile, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count, position = tl.load(state + COUNT), tl.load(state + POSITION)
    row, channel = tile * TILE + tl.arange(0, TILE), tl.arange(0, SPAN)[None, :]
    visible = position + tl.minimum(count, tl.cdiv((tile + 1) * TILE, GQA_GROUP))
    lowest = tl.maximum(position + tile * TILE // GQA_GROUP + 1 - WINDOW, 0) if WINDOW else 0
    length = tl.cdiv(visible - lowest, SPLITS * BLOCK) * BLOCK
    first = lowest + split * length
    if first < visible:
        token, place = row // GQA_GROUP, (head * GQA_GROUP + row % GQA_GROUP)[:, None] * SIZE + channel
        inside = (token < count)[:, None] & (channel < SIZE)
        query = (tl.load(queries + token[:, None] * STRIDE + place, inside, 0.0) * SCALE).to(tl.float16)
        # Finite, as a window may hide the whole of a row's first block.
        peak, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
        if SINKS:
            peak = tl.where(split == 0, tl.load(sinks + head * GQA_GROUP + row % GQA_GROUP), peak)
            total += (split == 0).to(tl.float32)
        mixed, cached = tl.zeros([TILE, SPAN], tl.float32), _cached(state, head, SIZE)
        for start in range(first, tl.minimum(first + length, visible), BLOCK):
            at = start + tl.arange(0, BLOCK)
            offsets, stored = at[:, None] * SIZE + channel, (at < visible)[:, None] & (channel < SIZE)
            scores = tl.dot(query, tl.trans(tl.load(key_cache + cached + offsets, stored, 0.0)))
            age = position + token[:, None] - at[None, :]
            scores = tl.where((age >= 0) & (age < WINDOW) if WINDOW else age >= 0, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            odds, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            mixed = tl.dot(
                odds.to(tl.float16),
                tl.load(value_cache + cached + offsets, stored, 0.0),
                mixed * shrink[:, None],
            )
            peak, total = higher, total * shrink + tl.sum(odds, 1)
        mixed /= total[:, None]
        used = tl.cdiv(visible - lowest, length)
        if SPLITS == 1 or used == 1:
            tl.store(target + token[:, None] * TARGET_STRIDE + place, mixed, inside)
        else:
            # A part is its channels, and then the logarithm of its weight.
            parts += head * GQA_GROUP * SPLITS * (SPAN + 4)
            part = parts + (row * SPLITS + split) * (SPAN + 4)
            tl.store(part[:, None] + channel, mixed, inside)
            tl.store(part + SPAN, peak + tl.log(total), token < count)
            if arrives_last(counters + head, used):
                _join(parts, used, target + head * GQA_GROUP * SIZE, GQA_GROUP, GQA_SPAN, SIZE, SPAN, SPLITS)


@triton.jit
def _join(
    parts: tl.tensor,
    used: tl.tensor,
    target: tl.tensor,
    GQA_GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """All of a group's heads at once, as each trip to memory costs more than the arithmetic."""
    AT_ONCE: tl.constexpr = max(1, min(SPLITS, _JOINED_VALUES // (HEADS * SPAN)))
    head, channel = tl.arange(0, HEADS)[:, None], tl.arange(0, SPAN)
    parts += tl.minimum(head, GQA_GROUP - 1) * SPLITS * (SPAN + 4)
    every = tl.arange(0, SPLITS)[None, :]
    logs = load_part(parts + every * (SPAN + 4) + SPAN, every < used, float("-inf"))
    peak, mixed = tl.max(logs, 1, keep_dims=True), tl.zeros([HEADS, SPAN], tl.float32)
    for first in range(0, used, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[None, :]
        part = parts + split * (SPAN + 4)
        values = load_part(part[:, :, None] + channel, (split < used)[:, :, None] & (channel < SIZE), 0.0)
        odds = tl.exp(load_part(part + SPAN, split < used, float("-inf")) - peak)
        mixed += tl.sum(values * odds[:, :, None], 1)
    mixed /= tl.sum(tl.exp(logs - peak), 1, keep_dims=True)
    tl.store(target + head * SIZE + channel, mixed, (head < GQA_GROUP) & (channel < SIZE))
