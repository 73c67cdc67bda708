"""Recurrent mixers in ONNX, without a Loop node, which runs on the host and cannot be captured."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import END, Symbol
from moeedge.backends.engines.index import DELTA_CHUNK, STATES
from moeedge.model.spec import UNIT_EPS, DeltaNet

# A decay of exp(-30) already erases the state, and sums of larger rates would lose their last digits.
_MAX_DECAY_RATE = 30.0


def convolve(x: Symbol, taps: NDArray[np.float32]) -> Symbol:
    graph, op = x.graph, x.graph.op
    kept, channels = taps[1:].shape
    rows = op("Concat", graph.input(STATES[0], "float32", kept, channels), x, axis=0)
    graph.output(f"next_{STATES[0]}", op("Slice", rows, [-kept], [END], [0]), "float32", kept, channels)
    return op("Sum", *(op("Slice", rows, [at], [at - kept or END], [0]) * tap for at, tap in enumerate(taps)))


def delta_rule(qkv: Symbol, beta_decay: Symbol, mixer: DeltaNet, weights: NDArray[np.float32]) -> Symbol:
    """Does the same arithmetic as the reference back end, for one chunk of tokens."""
    graph, op = qkv.graph, qkv.graph.op
    heads, key_heads = mixer.heads, mixer.key_heads

    def by_head(x: Symbol, count: int = heads) -> Symbol:
        return x.reshape(0, count, -1).transpose(1, 0, 2)

    def l2_norm(x: Symbol) -> Symbol:
        x = op("Gather", by_head(x, key_heads), [head * key_heads // heads for head in range(heads)], axis=0)
        return x / op("Sqrt", op("ReduceSum", x * x, [2]) + UNIT_EPS)

    widths = [key_heads * mixer.key_dim] * 2 + [heads * mixer.value_dim]
    query, key, value = graph.multi_op("Split", 3, qkv, widths, axis=1)
    query = l2_norm(query) * float(mixer.key_dim**-0.5)
    key, value = l2_norm(key), by_head(value)
    beta, rate = map(by_head, graph.multi_op("Split", 2, beta_decay, [heads, heads], axis=1))
    factor, bias = weights.reshape(2, heads, 1, 1)
    beta = op("Sigmoid", beta)
    rate = op("Min", op("Softplus", op("Min", rate + bias, 80.0)) * factor, _MAX_DECAY_RATE)
    count = op("Slice", op("Shape", qkv), [0], [1])

    def mask(square: NDArray[np.bool_]) -> Symbol:
        """Cuts a mask for the longest chunk down to this chunk's length."""
        return op("Slice", square.astype(np.float32), [0, 0], op("Concat", count, count, axis=0), [0, 1])

    row, column = np.indices((DELTA_CHUNK, DELTA_CHUNK))
    lower = mask(row >= column)
    state = graph.input(STATES[1], "float32", heads, mixer.key_dim, mixer.value_dim)
    summed_rates = lower @ rate
    decay = op("Exp", op("Neg", summed_rates))
    pair_decay = op("Exp", (summed_rates.transpose(0, 2, 1) - summed_rates) * lower) * lower
    overlaps = key @ key.transpose(0, 2, 1) * pair_decay * beta
    # The triangular system is inverted in blocks of 2, then 4, and so on, each from its two halves.
    inverse = mask(row == column) - overlaps * mask(((row ^ column) == 1) & (row > column))
    for level in range(1, DELTA_CHUNK.bit_length() - 1):
        across = overlaps * mask(((row ^ column) >> level == 1) & (row > column))
        inverse -= inverse @ across @ inverse
    deltas = inverse @ (beta * (value - decay * (key @ state)))

    from_chunk = (pair_decay * (query @ key.transpose(0, 2, 1))) @ deltas
    output = decay * (query @ state) + from_chunk
    last_decay, last_pair_decay = (op("Slice", x, [-1], [END], [1]) for x in (decay, pair_decay))
    update = (key.transpose(0, 2, 1) * last_pair_decay) @ deltas
    state = last_decay * state + update
    graph.output(f"next_{STATES[1]}", state, "float32", heads, mixer.key_dim, mixer.value_dim)
    return output.transpose(1, 0, 2).reshape(0, heads * mixer.value_dim)
