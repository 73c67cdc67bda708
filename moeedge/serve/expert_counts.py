"""Counting the tokens that each expert gets while the server decodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moeedge.backends import Backend
from moeedge.runtime.scheduler import Result

_SAMPLING_INTERVAL = 16


class ExpertCounts:
    def __init__(self, backend: Backend) -> None:
        mlps = [layer.mlp for layer in backend.spec.layers]
        self.experts = [(layer, expert) for layer, mlp in enumerate(mlps) for expert in range(mlp.routed)]
        self.tokens = np.zeros(len(self.experts), np.int64)
        # Routes may have to be downloaded from a GPU, so then only one step in this many is counted.
        self.interval = 1 if backend.batches else _SAMPLING_INTERVAL
        first_experts = np.cumsum([0, *(mlp.routed for mlp in mlps)])[:-1]
        self._offsets = first_experts.repeat([mlp.top_k for mlp in mlps])

    def add(self, outputs: Sequence[Result]) -> None:
        if self.experts and outputs:
            chosen = np.concatenate([np.concatenate(each.routes, axis=1) for each in outputs]) + self._offsets
            self.tokens += self.interval * np.bincount(chosen.ravel(), minlength=len(self.experts))
