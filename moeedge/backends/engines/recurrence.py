"""Recurrent mixers in ONNX, without a Loop node, which runs on the host and cannot be captured."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import END, Symbol
from moeedge.backends.engines.index import DELTA_CHUNK, STATES
from moeedge.model.mixers import UNIT_EPS, DeltaNet, Recurrence

# A decay of exp(-30) already erases the state, and sums of larger rates would lose their last digits.
_MAX_DECAY_RATE = 30.0


def convolve(x: Symbol, taps: NDArray[np.float32]) -> Symbol:
    graph, op = x.graph, x.graph.op
    kept, channels = taps[1:].shape
    rows = op("Concat", graph.input(STATES[0], "float32", kept, channels), x, axis=0)
    graph.output(f"next_{STATES[0]}", op("Slice", rows, [-kept], [END], [0]), "float32", kept, channels)
    return op("Sum", *(op("Slice", rows, [at], [at - kept or END], [0]) * tap for at, tap in enumerate(taps)))


def scan(qkv: Symbol, rates: Symbol, mixer: Recurrence, weights: NDArray[np.float32]) -> Symbol:
    """Does the same arithmetic as the reference back end, for one chunk of tokens."""
    graph, op = qkv.graph, qkv.graph.op
    heads, key_heads = mixer.heads, mixer.key_heads

    def by_head(x: Symbol, count: int = heads) -> Symbol:
        return x.reshape(0, count, -1).transpose(1, 0, 2)

    def for_each_head(x: Symbol) -> Symbol:
        x = op("Gather", by_head(x, key_heads), [head * key_heads // heads for head in range(heads)], axis=0)
        return x / op("Sqrt", op("ReduceSum", x * x, [2]) + UNIT_EPS) if isinstance(mixer, DeltaNet) else x

    widths = [key_heads * mixer.key_dim] * 2 + [heads * mixer.value_dim]
    query, key, value = graph.multi_op("Split", 3, qkv, widths, axis=1)
    query, key, value = for_each_head(query), for_each_head(key), by_head(value)
    factor, bias, *skip = weights.reshape(-1, heads, 1, 1)
    rate = by_head(op("Slice", rates, [-heads], [END], [1])) + bias
    time_step = op("Max", op("Softplus", op("Min", rate, 80.0)), rate)  # A larger exponent would overflow.
    rate = op("Min", time_step * factor, _MAX_DECAY_RATE)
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
    if isinstance(mixer, DeltaNet):
        query *= float(mixer.key_dim**-0.5)
        beta = op("Sigmoid", by_head(op("Slice", rates, [0], [heads], [1])))
        overlaps = key @ key.transpose(0, 2, 1) * pair_decay * beta
        # The triangular system is inverted in blocks of 2, then 4, and so on, each from its two halves.
        inverse = mask(row == column) - overlaps * mask(((row ^ column) == 1) & (row > column))
        for level in range(1, DELTA_CHUNK.bit_length() - 1):
            across = overlaps * mask(((row ^ column) >> level == 1) & (row > column))
            inverse -= inverse @ across @ inverse
        deltas = inverse @ (beta * (value - decay * (key @ state)))
    else:
        deltas = time_step * value

    from_chunk = (pair_decay * (query @ key.transpose(0, 2, 1))) @ deltas
    output = decay * (query @ state) + from_chunk
    if skip:
        output += value * skip[0]
    last_decay, last_pair_decay = (op("Slice", x, [-1], [END], [1]) for x in (decay, pair_decay))
    update = (key.transpose(0, 2, 1) * last_pair_decay) @ deltas
    state = last_decay * state + update
    graph.output(f"next_{STATES[1]}", state, "float32", heads, mixer.key_dim, mixer.value_dim)
    return output.transpose(1, 0, 2).reshape(0, heads * mixer.value_dim)
