"""Attention in ONNX. The graph only reads the KV cache, and returns the new keys and values."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import END, Graph, Symbol
from moeedge.backends.engines.index import CAPACITY, TOKENS, queries_axis
from moeedge.model.mixers import Attention


def attend(
    query: Symbol,
    key: Symbol,
    value: Symbol,
    latent: Symbol | None,
    mixer: Attention,
    sinks: NDArray[np.float32] | None,
    dtype: str,
) -> Symbol:
    """Takes tensors of [tokens, heads, channels], and returns one of [tokens, heads * channels]."""
    graph, op = query.graph, query.graph.op
    kv_heads, gqa_group = mixer.kv_heads, mixer.gqa_group

    def narrow(x: Symbol) -> Symbol:
        return x if dtype == "float32" else x.cast(dtype)

    def widen(x: Symbol) -> Symbol:
        return x if dtype == "float32" else x.cast("float32")

    def by_kv_head(x: Symbol, channels: int) -> Symbol:
        """All the queries of a GQA group form one matrix, so that their KV head is read once."""
        x = (x * float(mixer.scale)).reshape(0, kv_heads, gqa_group * channels).transpose(1, 0, 2)
        return narrow(x.reshape(kv_heads, -1, channels))

    def cached(name: str, x: Symbol, channels: int) -> tuple[Symbol, Symbol]:
        x = narrow(x.transpose(1, 0, 2))
        graph.output(f"new_{name}", x, dtype, kv_heads, TOKENS, channels)
        return graph.input(name, dtype, kv_heads, CAPACITY, channels), x

    keys, key = cached("keys", _apply_rope(key, mixer), mixer.head_dim)
    values, value = cached("values", value, mixer.value_dim)
    query = by_kv_head(_apply_rope(query, mixer), mixer.head_dim)
    cache_mask = graph.input("cache_mask", "float32", CAPACITY)
    causal_mask = graph.input("causal_mask", "float32", queries_axis(mixer), TOKENS)
    cache_scores = widen(query @ keys.transpose(0, 2, 1)) + cache_mask
    new_scores = widen(query @ key.transpose(0, 2, 1)) + causal_mask
    scores = op("Concat", cache_scores, new_scores, axis=2)
    if latent:
        latent = by_kv_head(latent, mixer.value_dim)
        scores += op("Concat", *(widen(latent @ x.transpose(0, 2, 1)) for x in (values, value)), axis=2)
    if mixer.window:
        scores = op("Where", _in_window(graph, mixer.window, queries_axis(mixer)), scores, -np.inf)
    probs = op("Softmax", scores, axis=2)
    weights = narrow(probs)
    capacity = op("Shape", cache_mask)
    output = widen(op("Slice", weights, [0], capacity, [2]) @ values)
    output += widen(op("Slice", weights, capacity, [END], [2]) @ value)
    if sinks is not None:  # With a sink, the probabilities add up to sigmoid(logsumexp(scores) - sink).
        logsumexp = op("ReduceMax", scores, [2]) - op("Log", op("ReduceMax", probs, [2]))
        share = op("Sigmoid", logsumexp.reshape(kv_heads, -1, gqa_group) - sinks.reshape(kv_heads, 1, -1))
        output *= share.reshape(kv_heads, -1, 1)
    output = output.reshape(kv_heads, -1, gqa_group * mixer.value_dim).transpose(1, 0, 2)
    return output.reshape(0, mixer.heads * mixer.value_dim)


def _in_window(graph: Graph, window: int, queries: str) -> Symbol:
    cached, new = graph.input("cache_places", "int32", CAPACITY), graph.input("token_places", "int32", TOKENS)
    before = graph.input("query_places", "int32", queries, 1) - np.array(window, np.int32)
    return graph.op("Greater", graph.op("Concat", cached, new, axis=0), before)


def _apply_rope(x: Symbol, mixer: Attention) -> Symbol:
    """The sines come with their first half negated. Channels past rotary_dim have cosine 1 and sine 0."""
    if not mixer.rotary_dim:
        return x
    cos, sin = (x.graph.input(name, "float32", TOKENS, 1, mixer.head_dim) for name in ("cosines", "sines"))
    sizes = [mixer.rotary_dim // 2] * 2 + ([mixer.pass_through_dim] if mixer.pass_through_dim else [])
    first, second, *rest = x.graph.multi_op("Split", len(sizes), x, sizes, axis=2)
    swapped = x.graph.op("Concat", second, first, *rest, axis=2)
    return x * cos + swapped * sin
