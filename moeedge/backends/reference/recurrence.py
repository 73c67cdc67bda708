"""The gated delta rule, for a run of tokens at a time."""

from __future__ import annotations

import torch
from torch import Tensor

_RUN = 64


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decay_rate: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last memory. All are [heads, tokens, channels] but the memory. For each token:

    memory *= exp(-decay_rate)
    memory += outer(key, beta * (value - key @ memory))
    output = query @ memory
    """
    outputs = []
    for q, k, v, written, faded in zip(
        *(x.split(_RUN, 1) for x in (query, key, value, beta, decay_rate)), strict=True
    ):
        age = faded.cumsum(1)
        kept, between = (-age).exp(), (age.mT - age).tril().exp().tril()
        # Each token's correction depends on those before it, which makes a triangular system.
        corrections = torch.linalg.solve_triangular(
            written * between * (k @ k.mT),
            written * (v - kept * (k @ memory)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(kept * (q @ memory) + (between * (q @ k.mT)) @ corrections)
        memory = kept[:, -1:] * memory + (k.mT * between[:, -1:]) @ corrections
    return torch.cat(outputs, 1), memory
