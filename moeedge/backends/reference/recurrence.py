"""The gated delta rule and Mamba-2's scan, for a chunk of tokens at a time."""

from __future__ import annotations

import torch
from torch import Tensor

_CHUNK = 64


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    decay_rate: Tensor,
    state: Tensor,
    is_delta_rule: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the last state. Other tensors are [heads, tokens, channels]. For each token:

    state *= exp(-decay_rate)
    state += outer(key, beta * (value - key @ state if is_delta_rule else value))
    output = query @ state
    """
    outputs = []
    chunks = (x.split(_CHUNK, 1) for x in (query, key, value, beta, decay_rate))
    for q, k, v, b, rate in zip(*chunks, strict=True):
        summed_rates = rate.cumsum(1)
        decay = (-summed_rates).exp()
        pair_decay = (summed_rates.mT - summed_rates).tril().exp().tril()
        deltas = b * v
        if is_delta_rule:  # Each token's delta depends on those before it, which makes a triangular system.
            overlaps = b * pair_decay * (k @ k.mT)
            errors = b * (v - decay * (k @ state))
            deltas = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outputs.append(decay * (q @ state) + (pair_decay * (q @ k.mT)) @ deltas)
        state = decay[:, -1:] * state + (k.mT * pair_decay[:, -1:]) @ deltas
    return torch.cat(outputs, 1), state
