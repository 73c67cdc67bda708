"""Causal attention: one kernel for prompts, and one for decoded tokens and their drafts.

With `latents`, a query has a second part, which is scored against the values.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields
from moeedge.backends.cuda.kernels.hardware import prefetch, wait_for_previous_kernel
from moeedge.backends.cuda.kernels.inputs import gated, load_group, store_for_each
from moeedge.backends.cuda.kernels.rope import find_cache, rope_queries, write_cache
from moeedge.backends.cuda.kernels.shared import LOG2_E, arrives_last, load_part, span
from moeedge.backends.cuda.kernels.weights import GROUP


@triton.jit
def attend_prompt(
    step: tl.tensor,
    queries: tl.tensor,
    key_caches: tl.tensor,
    value_caches: tl.tensor,
    target: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    sinks: tl.tensor = None,
    latents: tl.tensor = None,
    LATENTS_STRIDE: tl.constexpr = 0,
) -> None:
    """A program takes a TILE of one prompt's queries that share a KV head."""
    tile, head = tl.program_id(0), tl.program_id(1)
    segment = tl.load(step + fields.FIRST_PROMPT) + tl.program_id(2)
    if segment >= tl.load(step + fields.SEGMENTS):
        return
    first_row, count, position, capacity = fields.load_segment(step, segment)
    if tile * TILE >= count * GQA_GROUP:
        return
    stop = position + tl.minimum(count, tl.cdiv((tile + 1) * TILE, GQA_GROUP))
    # Blocks start at fixed positions, so the result does not depend on where a prompt was cut.
    first = tl.maximum(position + tile * TILE // GQA_GROUP + 1 - WINDOW, 0) // BLOCK * BLOCK if WINDOW else 0
    key_cache = find_cache(key_caches, segment, head, capacity, HEAD_DIM)
    value_cache = find_cache(value_caches, segment, head, capacity, VALUE_DIM)
    wait_for_previous_kernel()

    SPAN: tl.constexpr = max(16, span(VALUE_DIM))
    # Triton gives each warp queries of its own only if a product is no wider than it is tall.
    PIECE: tl.constexpr = min(SPAN, TILE) if TILE == 64 and latents is None else SPAN
    row = tile * TILE + tl.arange(0, TILE)[:, None]
    real, token, query_head = row < count * GQA_GROUP, row // GQA_GROUP, head * GQA_GROUP + row % GQA_GROUP
    queries += (first_row + token) * QUERIES_STRIDE + query_head * HEAD_DIM
    query, latent = _load_queries(queries, real, HEAD_DIM, SCALE), None
    if latents is not None:
        latents += (first_row + token) * LATENTS_STRIDE + query_head * VALUE_DIM
        latent = _load_queries(latents, real, VALUE_DIM, SCALE)
    sink = None if sinks is None else tl.load(sinks + query_head)
    caches = key_cache, value_cache
    pieces, _ = _attend(
        query, latent, caches, sink, position + token, first, stop, HEAD_DIM, VALUE_DIM, WINDOW, BLOCK, PIECE
    )
    # A GQA group's heads are neighbours, so this takes fewer registers than the same sum as above.
    target += first_row * TARGET_STRIDE + head * (GQA_GROUP * VALUE_DIM)
    target += row * VALUE_DIM + token * (TARGET_STRIDE - GQA_GROUP * VALUE_DIM)
    for piece in tl.static_range(len(pieces)):
        own = piece * PIECE + tl.arange(0, PIECE)[None, :]
        tl.store(target + own, pieces[piece], real & (own < VALUE_DIM))


@triton.jit
def attend(
    step: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    key_caches: tl.tensor,
    value_caches: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    KEYS_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    query_gains: tl.tensor = None,
    key_gains: tl.tensor = None,
    sinks: tl.tensor = None,
    latents: tl.tensor = None,
    LATENTS_STRIDE: tl.constexpr = 0,
    next_weights: tl.tensor = None,
    next_bank: tl.tensor = None,
    next_inputs: tl.tensor = None,
    NEXT_GROUPS: tl.constexpr = 0,
    ROTATE: tl.constexpr = True,
    by: tl.tensor = None,
    BY_STRIDE: tl.constexpr = 0,
    ACTIVATION: tl.constexpr = "",
) -> None:
    """A program takes one token's GQA group. That is too little to fill the GPU, so the context is split.

    Programs cannot wait for each other, so each writes the new keys and values that it will read. In a draft,
    several then write the same values. The last to finish may gate the result, and prepare it for a product.
    A group that is too large for the registers counts as several, SHARING one KV head.
    """
    SPAN: tl.constexpr = max(16, span(VALUE_DIM))
    PART: tl.constexpr = SPAN + 4
    token, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if token >= tl.load(step + fields.DECODED):
        return
    segment = tl.load(fields.find_token(step, token) + fields.OWN_SEGMENT)
    first_row, _, first_position, capacity = fields.load_segment(step, segment)
    position = first_position + token - first_row
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0
    length = tl.cdiv(position + 1 - oldest, SPLITS * BLOCK) * BLOCK
    first = oldest + split * length
    stop = tl.minimum(first + length, position + 1)
    if first >= stop:
        return
    kv_head = head // SHARING
    key_cache = find_cache(key_caches, segment, kv_head, capacity, HEAD_DIM)
    value_cache = find_cache(value_caches, segment, kv_head, capacity, VALUE_DIM)
    prefetch(key_cache + first * HEAD_DIM, (stop - first) * HEAD_DIM)
    prefetch(value_cache + first * VALUE_DIM, (stop - first) * VALUE_DIM)
    wait_for_previous_kernel()

    # A part holds its channels, and then the logarithm of its weight. Until then, it holds the queries.
    group = token * tl.num_programs(1) + head
    parts += group * (GQA_GROUP * SPLITS * PART)
    queries += token * QUERIES_STRIDE + head * (GQA_GROUP * HEAD_DIM)
    own_angles = angles + position * ROTARY_DIM
    rope_queries(
        queries,
        query_gains,
        own_angles,
        parts + split * PART,
        SPLITS * PART,
        GQA_GROUP,
        HEAD_DIM,
        EPS,
        ROTARY_DIM,
    )
    for new in tl.range(tl.maximum(first, first_position), stop, loop_unroll_factor=1):
        write_cache(
            keys + ((token + new - position) * KEYS_STRIDE + kv_head * HEAD_DIM),
            values + ((token + new - position) * VALUES_STRIDE + kv_head * VALUE_DIM),
            key_gains,
            angles + new * ROTARY_DIM,
            key_cache + new * HEAD_DIM,
            value_cache + new * VALUE_DIM,
            HEAD_DIM,
            VALUE_DIM,
            EPS,
            ROTARY_DIM,
        )
    tl.debug_barrier()

    row, channel = tl.arange(0, max(16, span(GQA_GROUP)))[:, None], tl.arange(0, SPAN)[None, :]
    inside, query_head = (row < GQA_GROUP) & (channel < VALUE_DIM), head * GQA_GROUP + row % GQA_GROUP
    part = parts + (row * SPLITS + split) * PART
    query, latent = _load_queries(part, row < GQA_GROUP, HEAD_DIM, SCALE), None
    if latents is not None:
        latents += token * LATENTS_STRIDE + query_head * VALUE_DIM
        latent = _load_queries(latents, row < GQA_GROUP, VALUE_DIM, SCALE)
    sink = None if sinks is None else tl.where(split == 0, tl.load(sinks + query_head), float("-inf"))
    pieces, weight = _attend(
        query,
        latent,
        (key_cache, value_cache),
        sink,
        position,
        first,
        stop,
        HEAD_DIM,
        VALUE_DIM,
        0,
        BLOCK,
        SPAN,
    )
    mixed = pieces[0]
    target += token * TARGET_STRIDE
    used = tl.cdiv(position + 1 - oldest, length)
    if used == 1:
        tl.store(target + query_head * VALUE_DIM + channel, mixed, inside)
    else:
        tl.store(part + channel, mixed, row < GQA_GROUP)
        tl.store(part + SPAN, weight, row < GQA_GROUP)
        if not arrives_last(counters + group, used):
            return
        member = tl.arange(0, span(GQA_GROUP))[:, None] % GQA_GROUP
        joined = _join(parts + member * (SPLITS * PART), used, SPAN)
        tl.store(target + (head * GQA_GROUP + member) * VALUE_DIM + channel, joined, channel < VALUE_DIM)

    if next_inputs is not None:
        GROUPS: tl.constexpr = GQA_GROUP * VALUE_DIM // GROUP
        VALUES: tl.constexpr = 16 if GROUPS > 8 else 4
        tl.debug_barrier()
        for done in range(0, GROUPS, 2 * VALUES):
            own = done + tl.arange(0, 128) // (GROUP // VALUES)
            groups = head * GROUPS + tl.minimum(own, GROUPS - 1)
            x = load_group(target, groups, VALUES, True)
            if by is not None:
                x = gated(x, load_group(by + token * BY_STRIDE, groups, VALUES, False), ACTIVATION)
            store_for_each(
                x,
                token,
                groups,
                own < GROUPS,
                next_weights,
                next_bank,
                next_inputs,
                NEXT_GROUPS,
                1,
                False,
                ROTATE,
            )


@triton.jit
def _load_queries(
    starts: tl.tensor, real: tl.tensor, CHANNELS: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, max(16, span(CHANNELS)))[None, :]
    return (tl.load(starts + channel, real & (channel < CHANNELS), 0.0) * (SCALE * LOG2_E)).to(tl.float16)


@triton.jit
def _attend(
    query: tl.tensor,
    latent: tl.tensor,
    caches: tl.tuple,
    sink: tl.tensor,
    position: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Attends to some positions. It gives the channels in pieces, and the logarithm of the softmax's sum.

    Scores and logarithms are in base 2, which is what the GPU computes.
    """
    channel, first_piece = tl.arange(0, query.shape[1])[None, :], tl.arange(0, PIECE)[None, :]
    # The peak is finite, as a window may hide a whole block.
    peak = tl.full([query.shape[0], 1], -1e30, tl.float32)
    total = tl.zeros(peak.shape, tl.float32)
    if sink is not None:
        peak = tl.maximum(peak, sink * LOG2_E)
        total = tl.exp2(sink * LOG2_E - peak)
    mixed = (tl.zeros([query.shape[0], PIECE], tl.float32),) * ((VALUE_DIM + PIECE - 1) // PIECE)
    for start in range(first, stop, BLOCK):
        scores = tl.dot(query, tl.trans(_load_block(caches[0], start, stop, channel, HEAD_DIM, BLOCK)))
        if latent is not None:
            values = _load_block(caches[1], start, stop, first_piece, VALUE_DIM, BLOCK)
            scores = tl.dot(latent, tl.trans(values), scores)
        age = position - start - tl.arange(0, BLOCK)[None, :]
        scores = tl.where((age >= 0) & (age < WINDOW) if WINDOW else age >= 0, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        odds, shrink, peak = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak), new_peak
        total = total * shrink + tl.sum(odds, 1, keep_dims=True)
        updated: tl.tuple = ()
        for piece in tl.static_range(len(mixed)):
            if latent is None:
                values = _load_block(caches[1], start, stop, piece * PIECE + first_piece, VALUE_DIM, BLOCK)
            updated += (tl.dot(odds.to(tl.float16), values, mixed[piece] * shrink),)
        mixed = updated
    pieces: tl.tuple = ()
    for piece in tl.static_range(len(mixed)):
        pieces += (mixed[piece] * (1 / total),)
    return pieces, peak + tl.log2(total)


@triton.jit
def _load_block(
    cache: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    channel: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    at = tl.arange(0, BLOCK)[:, None]
    return tl.load(
        cache + start * HEAD_DIM + (at * HEAD_DIM + channel), (at < stop - start) & (channel < HEAD_DIM), 0.0
    )


@triton.jit
def _join(parts: tl.tensor, used: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Joins the splits of a column of heads. It loads a few at once, as each trip to memory is slow."""
    AT_ONCE: tl.constexpr = 4 if parts.shape[0] * SPAN <= 2048 else 1  # More would not fit in the registers.
    values = parts + tl.arange(0, SPAN)[None, :]
    peak = tl.full(parts.shape, -1e30, tl.float32)
    total, mixed = tl.zeros(parts.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for first in tl.range(0, used, AT_ONCE, loop_unroll_factor=1):
        loaded: tl.tuple = ()
        new_peak = peak
        for split in tl.static_range(AT_ONCE):
            at = tl.minimum(first + split, used - 1) * (SPAN + 4)
            weight = tl.where(first + split < used, load_part(parts + SPAN + at), float("-inf"))
            loaded += ((load_part(values + at), weight),)
            new_peak = tl.maximum(new_peak, weight)
        shrink, peak = tl.exp2(peak - new_peak), new_peak
        total, mixed = total * shrink, mixed * shrink
        for split in tl.static_range(AT_ONCE):
            odds = tl.exp2(loaded[split][1] - peak)
            total, mixed = total + odds, tl.fma(loaded[split][0], odds, mixed)
    return mixed * (1 / total)
