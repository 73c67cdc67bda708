"""The input transform, x / s and then a rotation of each group, and the search for s (AWQ)."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeedge.store.weights import GROUP, HADAMARD

# AWQ's alpha says how strongly large activations are moved into the weights. At 0, the scale only equalises
# the weights' columns.
_ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
# A dead channel or an outlier is clamped to within this factor of the typical channel.
_MAX_RATIO = 1e4
# Transformed weights get this RMS, which puts their FP16 scales far from both ends of FP16's range.
_TARGET_RMS = 1 / 16


def rotate(x: Tensor) -> Tensor:
    """Pads the last axis to whole groups, and mixes each group so that no outlier stands alone."""
    x = _pad_to_groups(x)
    return (x.reshape(-1, GROUP) @ _hadamard(x.device).to(x.dtype)).reshape(x.shape)


def transform_weight(weight: Tensor, scale: Tensor) -> Tensor:
    return rotate(weight * scale)


def transform_hessian(hessian: Tensor, scale: Tensor) -> Tensor:
    return _damp(rotate(rotate(hessian / scale).T / scale))


def column_energy(weight: Tensor) -> Tensor:
    """Returns the mean square of each column, with a floor for columns of zeros."""
    energy: Tensor = torch.linalg.vector_norm(weight, dim=0).square() / len(weight)
    return energy.clamp(min=(energy.mean() / _MAX_RATIO).clamp(min=1e-24))


def flat_scale(energy: Tensor) -> Tensor:
    """Returns the same scale for every channel, for use without calibration."""
    return _normalise(torch.ones_like(energy), energy)


def awq_scale(energy: Tensor, hessian: Tensor) -> Tensor:
    """Returns the candidate scale with the least expected output error, after rotation and GPTQ."""
    inputs, weights = _relative(hessian.diagonal()), _relative(energy)
    candidates = torch.stack([inputs ** (alpha / 2) / weights ** ((1 - alpha) / 2) for alpha in _ALPHAS])
    return _normalise(candidates[_expected_errors(candidates, energy, hessian).argmin()], energy)


def _expected_errors(scales: Tensor, energy: Tensor, hessian: Tensor) -> Tensor:
    """Estimates the output error for each candidate scale.

    A rotated group rounds with white noise, in proportion to its weights' energy. The Cholesky pivots of the
    group's Hessian say how much of that noise is left after GPTQ.
    """
    groups = _pad_to_groups(scales, 1.0).unflatten(1, (-1, GROUP))
    noise = _pad_to_groups(scales.square() * energy).unflatten(1, (-1, GROUP)).mean(2)
    blocks = diagonal_blocks(_pad_to_groups(_pad_to_groups(hessian).T), GROUP)
    rotation = _hadamard(scales.device) / groups[:, :, None, :]
    pivots = torch.linalg.cholesky(_damp(rotation @ blocks @ rotation.mT)).diagonal(dim1=-2, dim2=-1)
    return torch.sum(noise * pivots.square().sum(2), dim=1)


def diagonal_blocks(square: Tensor, size: int) -> Tensor:
    blocks: Tensor = square.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
    return blocks.diagonal(dim1=-4, dim2=-2).movedim(-1, -3).contiguous()


def _damp(hessians: Tensor) -> Tensor:
    """Raises the Hessians' diagonals in place. Without this, padded channels would make them singular."""
    diagonal = hessians.diagonal(dim1=-2, dim2=-1)
    diagonal += 1e-3 * diagonal.mean(-1, keepdim=True) + 1e-30
    return hessians


@cache
def _hadamard(device: torch.device) -> Tensor:
    return torch.tensor(HADAMARD, device=device)


def _pad_to_groups(x: Tensor, value: float = 0.0) -> Tensor:
    missing = -x.shape[-1] % GROUP
    return pad(x, (0, missing), value=value) if missing else x


def _relative(values: Tensor) -> Tensor:
    typical = values.quantile(0.5).clamp(min=1e-30)
    return (values / typical).clamp(1 / _MAX_RATIO, _MAX_RATIO)


def _normalise(scale: Tensor, energy: Tensor) -> Tensor:
    return scale * (_TARGET_RMS / (scale.square() * energy).mean().sqrt())
