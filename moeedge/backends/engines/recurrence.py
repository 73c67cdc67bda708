"""Recurrent mixers in ONNX, with no loop: a loop goes through the host, and cannot be captured."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import Graph
from moeedge.backends.engines.index import DELTA_CHUNK, STATES
from moeedge.model.spec import UNIT_EPS, DeltaNet

_END = np.iinfo(np.int32).max
# A memory that fades by more than this is gone, and larger sums would lose their last digits.
_MOST_FADING = 30.0


def convolve(graph: Graph, x: str, taps: NDArray[np.float32]) -> str:
    op, kept, channels = graph.op, len(taps) - 1, taps.shape[1]
    run = op("Concat", graph.input(STATES[0], "float32", kept, channels), x, axis=0)
    graph.output(f"next_{STATES[0]}", op("Slice", run, [-kept], [_END], [0]), "float32", kept, channels)
    return op(
        "Sum",
        *(op("Mul", op("Slice", run, [at], [at - kept or _END], [0]), tap) for at, tap in enumerate(taps)),
    )


def delta_rule(graph: Graph, qkv: str, beta_decay: str, mixer: DeltaNet, decay: NDArray[np.float32]) -> str:
    """The same arithmetic as the reference's, for one run of tokens."""
    op, heads, keys = graph.op, mixer.heads, mixer.key_heads * mixer.key_dim

    def by_head(x: str, count: int) -> str:
        return op("Transpose", op("Reshape", x, [0, count, -1]), perm=[1, 0, 2])

    def unit(x: str) -> str:
        x = op(
            "Gather",
            by_head(x, mixer.key_heads),
            [h * mixer.key_heads // heads for h in range(heads)],
            axis=0,
        )
        return op("Div", x, op("Sqrt", op("Add", op("ReduceSum", op("Mul", x, x), [2]), UNIT_EPS)))

    def flip(x: str) -> str:
        return op("Transpose", x, perm=[0, 2, 1])

    query, key, value = graph.multi_op("Split", 3, qkv, [keys, keys, heads * mixer.value_dim], axis=1)
    query, key, value = op("Mul", unit(query), mixer.key_dim**-0.5), unit(key), by_head(value, heads)
    beta, decay_rate = (
        by_head(x, heads) for x in graph.multi_op("Split", 2, beta_decay, [heads, heads], axis=1)
    )
    factor, bias = decay.reshape(2, heads, 1, 1)
    beta = op("Sigmoid", beta)
    decay_rate = op(
        "Min", op("Mul", op("Softplus", op("Min", op("Add", decay_rate, bias), 80.0)), factor), _MOST_FADING
    )

    count = op("Slice", op("Shape", qkv), [0], [1])

    def corner(square: NDArray[np.bool_]) -> str:
        return op("Slice", square.astype(np.float32), [0, 0], op("Concat", count, count, axis=0), [0, 1])

    later, earlier = np.indices((DELTA_CHUNK, DELTA_CHUNK))
    lower = corner(later >= earlier)
    memory = graph.input(STATES[1], "float32", heads, mixer.key_dim, mixer.value_dim)
    age = op("MatMul", lower, decay_rate)
    kept = op("Exp", op("Neg", age))
    between = op("Mul", op("Exp", op("Mul", op("Sub", flip(age), age), lower)), lower)
    overlaps = op("Mul", op("Mul", op("MatMul", key, flip(key)), between), beta)
    # The triangular system is inverted in blocks of 2, then 4, and so on, each from its two halves.
    inverse = op(
        "Sub",
        corner(later == earlier),
        op("Mul", overlaps, corner(((later ^ earlier) == 1) & (later > earlier))),
    )
    for level in range(1, DELTA_CHUNK.bit_length() - 1):
        across = op("Mul", overlaps, corner(((later ^ earlier) >> level == 1) & (later > earlier)))
        inverse = op("Sub", inverse, op("MatMul", op("MatMul", inverse, across), inverse))
    missed = op("Sub", value, op("Mul", kept, op("MatMul", key, memory)))
    corrections = op("MatMul", inverse, op("Mul", beta, missed))

    recent = op("MatMul", op("Mul", between, op("MatMul", query, flip(key))), corrections)
    mixed = op("Add", op("Mul", kept, op("MatMul", query, memory)), recent)
    last_kept, last_between = (op("Slice", x, [-1], [_END], [1]) for x in (kept, between))
    written = op("MatMul", op("Mul", flip(key), last_between), corrections)
    after = op("Add", op("Mul", last_kept, memory), written)
    graph.output(f"next_{STATES[1]}", after, "float32", heads, mixer.key_dim, mixer.value_dim)
    return op("Reshape", op("Transpose", mixed, perm=[1, 0, 2]), [0, heads * mixer.value_dim])
