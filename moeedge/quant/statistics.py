"""What the inputs of a matrix look like, judged from the few tokens that calibration gave it."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.quant.workers import Workers

BATCH_TOKENS = 2048
_STRIP = 128
# Over the root of the token count, how much of the inputs to expect in directions that calibration missed.
_DOUBT = 50.0


class Moments(NamedTuple):
    """The second moment of a matrix's inputs, which is the Hessian of its output error."""

    lower: Tensor  # It is symmetric, so most of the upper half is left at zero.
    tokens: int

    @classmethod
    def of(cls, x: Tensor, gate: Tensor | None = None) -> Moments:
        """A token counts by its gate and not by its length, or a few huge ones would drown the rest."""
        weights = 1 / torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=1e-20)
        x = x * (weights if gate is None else weights * gate.sqrt())
        lower = x.new_zeros(x.shape[1], x.shape[1])
        for start in range(0, x.shape[1], _STRIP):
            stop = start + _STRIP
            lower[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])
        return cls(lower, len(x))

    @classmethod
    def of_many(cls, x: Tensor, workers: Workers) -> Moments:
        return reduce(cls.plus, workers.map_threads(cls.of, x.split(BATCH_TOKENS)))

    def plus(self, other: Moments) -> Moments:
        return Moments(self.lower + other.lower, self.tokens + other.tokens)

    def hessian(self, energy: Tensor) -> Tensor:
        """For text that calibration did not see. Rounding pushes its error to wherever the inputs seem
        quiet, so every channel gets a floor: one that is level once the weights' columns are."""
        unit = self.lower / self.lower.diagonal().mean().clamp(min=1e-30)
        hessian = unit.tril() + unit.tril(-1).T
        diagonal = hessian.diagonal()
        typical = (diagonal * energy).quantile(0.5).clamp(min=1e-12)
        diagonal += _DOUBT / max(self.tokens, 1) ** 0.5 * typical / energy + 1e-4 * diagonal
        return hessian
