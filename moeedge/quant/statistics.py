"""Estimating the Hessian of a matrix's output error from the inputs that it saw in calibration."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.quant.workers import Workers

BATCH_TOKENS = 2048
_STRIP = 128
# This, divided by the square root of the token count, is how much of the inputs' energy to expect in
# directions that calibration missed.
_UNSEEN_SHARE = 50.0


class SecondMoment(NamedTuple):
    """The second moment of a matrix's inputs, which is the Hessian of its output error."""

    lower: Tensor  # It is symmetric, so most of the upper half is left at zero.
    tokens: int

    @classmethod
    def of(cls, x: Tensor, gate: Tensor | None = None) -> SecondMoment:
        """Weights each token by its gate. Tokens are normalised, or a few huge ones would hide the rest."""
        weights = 1 / torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=1e-20)
        x = x * (weights if gate is None else weights * gate.sqrt())
        lower = x.new_zeros(x.shape[1], x.shape[1])
        for start in range(0, x.shape[1], _STRIP):
            stop = start + _STRIP
            lower[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])
        return cls(lower, len(x))

    @classmethod
    def of_batches(cls, x: Tensor, workers: Workers) -> SecondMoment:
        return reduce(cls.plus, workers.map_threads(cls.of, x.split(BATCH_TOKENS)))

    def plus(self, other: SecondMoment) -> SecondMoment:
        return SecondMoment(self.lower + other.lower, self.tokens + other.tokens)

    def hessian(self, energy: Tensor) -> Tensor:
        """Returns the Hessian, damped so that it also suits text that calibration did not see.

        GPTQ pushes its error into the channels that seem quiet, so every channel gets a floor. The floor is
        divided by `energy`, the weights' energy per column, so it is level once the columns are equalised.
        """
        unit = self.lower / self.lower.diagonal().mean().clamp(min=1e-30)
        hessian = unit.tril() + unit.tril(-1).T
        diagonal = hessian.diagonal()
        typical = (diagonal * energy).quantile(0.5).clamp(min=1e-12)
        diagonal += _UNSEEN_SHARE / max(self.tokens, 1) ** 0.5 * typical / energy + 1e-4 * diagonal
        return hessian
