"""Turning transformed weights into integer codes."""

from __future__ import annotations

import torch
from torch import Tensor

from moeedge.quant.transform import damp
from moeedge.store.weights import GROUP

_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8)
_SMALLEST_STEP = torch.finfo(torch.float16).tiny
# Groups searched at once: few enough to stay in the cores' caches.
_SEARCH_GROUPS = 4096


def code_range(bits: int) -> tuple[int, int]:
    return (-8, 7) if bits == 4 else (-127, 127)


def choose_steps(weight: Tensor, bits: int, clip: bool) -> Tensor:
    """The FP16 scales: [outputs, groups] for INT4 and [outputs, 1] for INT8."""
    lowest, highest = code_range(bits)
    groups = weight.reshape(-1, GROUP) if bits == 4 else weight
    steps = torch.maximum(groups.amin(1, keepdim=True) / lowest, groups.amax(1, keepdim=True) / highest)
    steps = steps.clamp(min=_SMALLEST_STEP)
    if clip and bits == 4:
        pieces = zip(groups.split(_SEARCH_GROUPS), steps.split(_SEARCH_GROUPS), strict=True)
        steps = torch.cat([_best_clipped(*piece) for piece in pieces])
    return steps.clamp(min=_SMALLEST_STEP).half().reshape(len(weight), -1)


def _best_clipped(groups: Tensor, widest: Tensor) -> Tensor:
    """Clipping a group's largest weight buys a finer step for the other 63."""
    clips = torch.tensor(_CLIPS)
    units, errors = groups / widest, []
    for clip in _CLIPS:
        scaled = units / clip
        errors.append(
            torch.linalg.vector_norm(scaled.round().clamp_(*code_range(4)).sub_(scaled), dim=1) * clip
        )
    return widest * clips[torch.stack(errors, dim=1).argmin(1), None]


def round_nearest(weight: Tensor, steps: Tensor, bits: int) -> Tensor:
    scaled: Tensor = weight.unflatten(1, (steps.shape[1], -1)) / steps.float()[:, :, None]
    return scaled.round_().clamp_(*code_range(bits)).flatten(1).to(torch.int8)


def round_compensated(
    weights: list[Tensor], steps: list[Tensor], hessians: list[Tensor], bits: int
) -> list[Tensor]:
    """GPTQ on a batch of matrices of one shape: each column's error is made up by those still unrounded.

    With H = L L^T, the output error is |E L|^2. Column j of E L holds only columns j and later of E,
    so rounding from the last column to the first needs one Cholesky factor and no inverse.
    """
    outputs, inputs = weights[0].shape
    lowest, highest = code_range(bits)
    # Columns become rows, and the busiest come last, where the most others can make up for them.
    orders = [hessian.diagonal().argsort(stable=True) for hessian in hessians]
    feedback = torch.empty(len(weights), inputs, inputs)
    errors = torch.empty(len(weights), inputs, outputs)
    for index, (weight, hessian, order) in enumerate(zip(weights, hessians, orders, strict=True)):
        factor = torch.linalg.cholesky(damp(hessian[order].index_select(1, order)))
        torch.div(factor.T, factor.diagonal()[:, None], out=feedback[index])
        torch.index_select(weight.T.contiguous(), 0, order, out=errors[index])
    group_steps = torch.stack(steps).mT.float().contiguous()
    group_of = torch.stack(orders) // (inputs // group_steps.shape[1])
    members = torch.arange(len(weights))
    targets = errors.clone()  # Each row becomes its codes once it is rounded.

    def settle(start: int, stop: int) -> None:
        if stop - start == 1:
            step = group_steps[members, group_of[:, start]]
            codes = targets[:, start].div_(step).round_().clamp_(lowest, highest)
            errors[:, start].addcmul_(codes, step, value=-1)
            return
        middle = (start + stop) // 2
        settle(middle, stop)
        targets[:, start:middle] += feedback[:, start:middle, middle:stop] @ errors[:, middle:stop]
        settle(start, middle)

    settle(0, inputs)
    return [codes.to(torch.int8)[order.argsort()].T for codes, order in zip(targets, orders, strict=True)]
