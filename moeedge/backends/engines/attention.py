"""Attention in ONNX. The cache is only read: tokens attend to it and to each other apart."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import Graph
from moeedge.backends.engines.index import CAPACITY, TOKENS
from moeedge.model.spec import Attention


def attend(
    graph: Graph,
    query: str,
    key: str,
    value: str,
    mixer: Attention,
    sinks: NDArray[np.float32] | None,
    dtype: str,
) -> str:
    """From [tokens, heads, channels] to [tokens, width]."""
    op, size, kv_heads, gqa_group = graph.op, mixer.head_dim, mixer.kv_heads, mixer.gqa_group

    def narrow(x: str) -> str:
        return x if dtype == "float32" else graph.cast(x, dtype)

    def multiply(left: str, right: str) -> str:
        product = op("MatMul", left, right)
        return product if dtype == "float32" else graph.cast(product, "float32")

    query, key = (
        op("Mul", _apply_rope(graph, query, mixer), float(mixer.scale)),
        _apply_rope(graph, key, mixer),
    )
    # Each key/value head gets one matrix of queries, token by token, so that it is read once.
    query = op("Transpose", op("Reshape", query, [0, kv_heads, gqa_group * size]), perm=[1, 0, 2])
    query = narrow(op("Reshape", query, [kv_heads, -1, size]))
    key, value = (narrow(op("Transpose", x, perm=[1, 0, 2])) for x in (key, value))
    graph.output("new_keys", key, dtype, kv_heads, TOKENS, size)
    graph.output("new_values", value, dtype, kv_heads, TOKENS, size)

    keys, values = (graph.input(name, dtype, kv_heads, CAPACITY, size) for name in ("keys", "values"))
    masks = (
        graph.input("cache_mask", "float32", CAPACITY),
        graph.input("causal_mask", "float32", "queries", TOKENS),
    )
    parts = (
        op("Add", multiply(query, op("Transpose", each, perm=[0, 2, 1])), mask)
        for each, mask in zip((keys, key), masks, strict=True)
    )
    scores = op("Concat", *parts, axis=2)
    if mixer.window:
        scores = op("Where", _in_window(graph, mixer.window), scores, -np.inf)
    odds = op("Softmax", scores, axis=2)
    weights, cut = narrow(odds), op("Shape", masks[0])
    earlier = multiply(op("Slice", weights, [0], cut, [2]), values)
    mixed = op("Add", earlier, multiply(op("Slice", weights, cut, [np.iinfo(np.int32).max], [2]), value))
    if sinks is not None:  # What a sink leaves to the rest follows from the logarithm of their sum.
        logs = op("Sub", op("ReduceMax", scores, [2]), op("Log", op("ReduceMax", odds, [2])))
        left = op(
            "Sigmoid",
            op("Sub", op("Reshape", logs, [kv_heads, -1, gqa_group]), sinks.reshape(kv_heads, 1, -1)),
        )
        mixed = op("Mul", mixed, op("Reshape", left, [kv_heads, -1, 1]))
    mixed = op("Transpose", op("Reshape", mixed, [kv_heads, -1, gqa_group * size]), perm=[1, 0, 2])
    return op("Reshape", mixed, [0, mixer.heads * size])


def _in_window(graph: Graph, window: int) -> str:
    cached, new = graph.input("cache_places", "int32", CAPACITY), graph.input("token_places", "int32", TOKENS)
    before = graph.op("Sub", graph.input("query_places", "int32", "queries", 1), np.array(window, np.int32))
    return graph.op("Greater", graph.op("Concat", cached, new, axis=0), before)


def _apply_rope(graph: Graph, heads: str, mixer: Attention) -> str:
    """The sines come with their first half negated. Unturned channels come with cosine 1 and sine 0."""
    cos, sin = (graph.input(name, "float32", TOKENS, 1, mixer.head_dim) for name in ("cosines", "sines"))
    sizes = [mixer.rotary_dim // 2] * 2 + ([mixer.pass_through_dim] if mixer.pass_through_dim else [])
    first, second, *rest = graph.multi_op("Split", len(sizes), heads, sizes, axis=2)
    swapped = graph.op("Concat", second, first, *rest, axis=2)
    return graph.op("Add", graph.op("Mul", heads, cos), graph.op("Mul", swapped, sin))
