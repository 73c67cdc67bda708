"""Attention in ONNX. The graph only reads the KV cache, and returns the new keys and values."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import END, Graph, Symbol
from moeedge.backends.engines.index import CAPACITY, TOKENS
from moeedge.model.spec import Attention


def attend(
    query: Symbol, key: Symbol, value: Symbol, mixer: Attention, sinks: NDArray[np.float32] | None, dtype: str
) -> Symbol:
    """Takes tensors of [tokens, heads, head_dim], and returns one of [tokens, heads * head_dim]."""
    graph, op = query.graph, query.graph.op
    kv_heads, gqa_group, head_dim = mixer.kv_heads, mixer.gqa_group, mixer.head_dim

    def narrow(x: Symbol) -> Symbol:
        return x if dtype == "float32" else x.cast(dtype)

    def widen(x: Symbol) -> Symbol:
        return x if dtype == "float32" else x.cast("float32")

    query = _apply_rope(query, mixer) * float(mixer.scale)
    key = _apply_rope(key, mixer)
    # All the queries of a GQA group form one matrix, so that their KV head is read once.
    query = query.reshape(0, kv_heads, gqa_group * head_dim).transpose(1, 0, 2)
    query = narrow(query.reshape(kv_heads, -1, head_dim))
    key, value = (narrow(x.transpose(1, 0, 2)) for x in (key, value))
    graph.output("new_keys", key, dtype, kv_heads, TOKENS, head_dim)
    graph.output("new_values", value, dtype, kv_heads, TOKENS, head_dim)

    keys, values = (graph.input(name, dtype, kv_heads, CAPACITY, head_dim) for name in ("keys", "values"))
    cache_mask = graph.input("cache_mask", "float32", CAPACITY)
    causal_mask = graph.input("causal_mask", "float32", "queries", TOKENS)
    cache_scores = widen(query @ keys.transpose(0, 2, 1)) + cache_mask
    new_scores = widen(query @ key.transpose(0, 2, 1)) + causal_mask
    scores = op("Concat", cache_scores, new_scores, axis=2)
    if mixer.window:
        scores = op("Where", _in_window(graph, mixer.window), scores, -np.inf)
    probs = op("Softmax", scores, axis=2)
    weights = narrow(probs)
    capacity = op("Shape", cache_mask)
    output = widen(op("Slice", weights, [0], capacity, [2]) @ values)
    output += widen(op("Slice", weights, capacity, [END], [2]) @ value)
    if sinks is not None:  # With a sink, the probabilities add up to sigmoid(logsumexp(scores) - sink).
        logsumexp = op("ReduceMax", scores, [2]) - op("Log", op("ReduceMax", probs, [2]))
        share = op("Sigmoid", logsumexp.reshape(kv_heads, -1, gqa_group) - sinks.reshape(kv_heads, 1, -1))
        output *= share.reshape(kv_heads, -1, 1)
    output = output.reshape(kv_heads, -1, gqa_group * head_dim).transpose(1, 0, 2)
    return output.reshape(0, mixer.heads * head_dim)


def _in_window(graph: Graph, window: int) -> Symbol:
    cached, new = graph.input("cache_places", "int32", CAPACITY), graph.input("token_places", "int32", TOKENS)
    before = graph.input("query_places", "int32", "queries", 1) - np.array(window, np.int32)
    return graph.op("Greater", graph.op("Concat", cached, new, axis=0), before)


def _apply_rope(x: Symbol, mixer: Attention) -> Symbol:
    """The sines come with their first half negated. Channels past rotary_dim have cosine 1 and sine 0."""
    cos, sin = (x.graph.input(name, "float32", TOKENS, 1, mixer.head_dim) for name in ("cosines", "sines"))
    sizes = [mixer.rotary_dim // 2] * 2 + ([mixer.pass_through_dim] if mixer.pass_through_dim else [])
    first, second, *rest = x.graph.multi_op("Split", len(sizes), x, sizes, axis=2)
    swapped = x.graph.op("Concat", second, first, *rest, axis=2)
    return x * cos + swapped * sin
