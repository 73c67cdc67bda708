"""Turning transformed weights into integer codes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from moeedge.quant.transform import diagonal_blocks
from moeedge.store.weights import GROUP

_SMALLEST_STEP = torch.finfo(torch.float16).tiny
# The steps to try for a group, as shares of the one that just reaches its largest weight.
_CLIPS = (1.05, 1.01, 0.98, 0.95, 0.92, 0.89, 0.85, 0.8)
# Inputs, and a head's outputs, that are rounded at once. Fewer would gain little, in many more operations.
_STRIDE, _HEAD_STRIDE = 16, 8


def code_range(bits: int) -> tuple[int, int]:
    return (-8, 7) if bits == 4 else (-127, 127)


def round_nearest(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes, and FP16 steps: [..., outputs, groups] for INT4 and [..., outputs, 1] for INT8."""
    groups = weight.unflatten(-1, (-1, GROUP) if bits == 4 else (1, -1))
    steps = _widest_steps(groups, bits, -1).half()
    codes = (groups / steps).round_().clamp_(*code_range(bits))
    return codes.flatten(-2).to(torch.int8), steps[..., 0]


def restore(codes: Tensor, steps: Tensor) -> Tensor:
    groups: Tensor = codes.unflatten(-1, (steps.shape[-1], -1))
    return (groups * steps[..., None].float()).flatten(-2)


class Gptq:
    """Rounds a batch of matrices to INT4, making up for each error with the inputs still unrounded (GPTQ).

    With H = L L^T, the output error is |E L|^2. Column j of E L holds only columns j and later of E, so
    rounding from the last input to the first needs one Cholesky factor and no inverse.
    """

    def __init__(self, hessians: Tensor) -> None:
        # The busiest groups go last, where the most others can make up for them.
        self._groups = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, GROUP)).sum(2).argsort(stable=True)
        ordered = self._in_order(self._in_order(hessians).mT)
        upper = torch.linalg.cholesky(ordered).mT
        self._costs, self._between = diagonal_blocks(upper, GROUP), _feedback(upper, GROUP)
        self._within = _feedback(self._costs, _STRIDE)
        self._clips = hessians.new_tensor(_CLIPS)[:, None]

    def round(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """As round_nearest. Rows do not affect each other, so any run of them will do."""
        errors = self._in_order(weights.mT)  # An input's weights, until it is rounded.
        codes, steps = [], []
        for group in reversed(range(self._groups.shape[1])):
            own, later = slice(group * GROUP, (group + 1) * GROUP), slice((group + 1) * GROUP, None)
            ideal = torch.baddbmm(errors[:, own], self._between[:, own, later], errors[:, later])
            code, step = self._round_group(ideal, group)
            errors[:, own].addcmul_(code, step, value=-1)
            codes.append(code.to(torch.int8))
            steps.append(step)
        members = torch.arange(len(weights), device=weights.device)[:, None]
        back = members, self._groups.flip(1).argsort()
        return torch.stack(codes, 1)[back].flatten(1, 2).mT, torch.cat(steps, 1)[back].mT.half()

    def round_heads(self, weights: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """Also makes up for each error with the head's other outputs, whose own Hessians are `costs`.

        A query matters only along the directions that keys take, and a key along those of queries.
        """
        heads, width = costs.shape[:2]
        stride = math.gcd(width, _HEAD_STRIDE)
        feedback = _feedback(torch.linalg.cholesky(costs).mT, stride)
        errors, parts = weights.unflatten(1, (heads, width)).clone(), []
        for start in reversed(range(0, width, stride)):
            own, later = slice(start, start + stride), slice(start + stride, None)
            aim = errors[:, :, own] + feedback[:, own, later] @ errors[:, :, later]
            codes, steps = (part.unflatten(1, (heads, stride)) for part in self.round(aim.flatten(1, 2)))
            errors[:, :, own] -= restore(codes, steps)
            parts.append((codes, steps))
        codes, steps = (torch.cat(part[::-1], 2).flatten(1, 2) for part in zip(*parts, strict=True))
        return codes, steps

    def _round_group(self, ideal: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Rounds with every step side by side, fits each step to its codes, and keeps each row's best."""
        tried = _widest_steps(ideal, 4, 1) * self._clips
        missed = (ideal[:, :, None] / tried[:, None]).flatten(2)  # [batch, inputs, clips x outputs]
        codes = torch.empty_like(missed)
        for start in reversed(range(0, GROUP, _STRIDE)):
            own, later = slice(start, start + _STRIDE), slice(start + _STRIDE, None)
            aim = torch.baddbmm(missed[:, own], self._within[:, group, own, later], missed[:, later])
            missed[:, own] -= torch.clamp(aim.round_(), *code_range(4), out=codes[:, own])

        cost = self._costs[:, group]
        got, wanted = (cost @ codes).unflatten(2, (len(_CLIPS), -1)), (cost @ ideal)[:, :, None]
        overlap = (got * wanted).sum(1)
        fitted = overlap / got.square_().sum(1).clamp(min=1e-30)
        best = (overlap * fitted).max(1, keepdim=True).indices
        chosen = codes.view_as(got).gather(2, best[:, None].expand(-1, GROUP, -1, -1))[:, :, 0]
        return chosen, fitted.gather(1, best).clamp(min=_SMALLEST_STEP).half().float()

    def _in_order(self, rows: Tensor) -> Tensor:
        members = torch.arange(len(rows), device=rows.device)[:, None]
        groups: Tensor = rows.contiguous().unflatten(1, (-1, GROUP))
        return groups[members, self._groups].flatten(1, 2)


def _widest_steps(groups: Tensor, bits: int, axis: int) -> Tensor:
    lowest, highest = code_range(bits)
    steps = torch.maximum(groups.amin(axis, keepdim=True) / lowest, groups.amax(axis, keepdim=True) / highest)
    return steps.clamp(min=_SMALLEST_STEP)


def _feedback(upper: Tensor, size: int) -> Tensor:
    """How each block of inputs should move, given the errors of the blocks after it."""
    inverses: Tensor = torch.linalg.inv(diagonal_blocks(upper, size))
    return torch.flatten(inverses @ upper.unflatten(-2, (-1, size)), -3, -2)
