"""Turning transformed weights into integer codes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from moeedge.quant.transform import diagonal_blocks
from moeedge.store.weights import GROUP

_SMALLEST_SCALE = torch.finfo(torch.float16).tiny
# The scales to try for a group, as multiples of the scale that just reaches its largest weight.
_CLIP_RATIOS = (1.05, 1.01, 0.98, 0.95, 0.92, 0.89, 0.85, 0.8)
# How many inputs, and how many of a head's outputs, are rounded at once. Smaller blocks would gain little
# accuracy, and would take many more operations.
_BLOCK, _HEAD_BLOCK = 16, 8


def code_range(bits: int) -> tuple[int, int]:
    return (-8, 7) if bits == 4 else (-127, 127)


def round_nearest(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Returns codes and FP16 scales. INT4 has a scale for each group, and INT8 has one for each row."""
    groups = weight.unflatten(-1, (-1, GROUP) if bits == 4 else (1, -1))
    scales = _unclipped_scales(groups, bits, -1).half()
    codes = (groups / scales).round_().clamp_(*code_range(bits))
    return codes.flatten(-2).to(torch.int8), scales[..., 0]


def dequantise_codes(codes: Tensor, scales: Tensor) -> Tensor:
    groups: Tensor = codes.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None].float()).flatten(-2)


class Gptq:
    """Rounds a batch of matrices to INT4. The weights that are not yet rounded compensate for each error.

    With H = L L^T, the output error is |E L|^2. Column j of E L holds only columns j and later of E, so
    rounding from the last input to the first needs one Cholesky factor and no inverse.
    """

    def __init__(self, hessians: Tensor) -> None:
        # The most active groups go last, so they are rounded first and the most others can compensate for
        # them. This is GPTQ's act-order, by whole groups.
        self._order = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, GROUP)).sum(2).argsort(stable=True)
        ordered = self._in_order(self._in_order(hessians).mT)
        upper = torch.linalg.cholesky(ordered).mT
        self._factors = diagonal_blocks(upper, GROUP)
        self._group_feedback = _feedback(upper, GROUP)
        self._block_feedback = _feedback(self._factors, _BLOCK)
        self._clip_ratios = hessians.new_tensor(_CLIP_RATIOS)[:, None]

    def round(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns codes and scales, like `round_nearest`. Rows are independent, so any subset will do."""
        errors = self._in_order(weights.mT)  # Each row holds an input's weights, and then their errors.
        codes, scales = [], []
        for group in reversed(range(self._order.shape[1])):
            current, later = slice(group * GROUP, (group + 1) * GROUP), slice((group + 1) * GROUP, None)
            ideal = torch.baddbmm(
                errors[:, current], self._group_feedback[:, current, later], errors[:, later]
            )
            code, scale = self._round_group(ideal, group)
            errors[:, current].addcmul_(code, scale, value=-1)
            codes.append(code.to(torch.int8))
            scales.append(scale)
        batch = torch.arange(len(weights), device=weights.device)[:, None]
        unsort = batch, self._order.flip(1).argsort()
        return torch.stack(codes, 1)[unsort].flatten(1, 2).mT, torch.cat(scales, 1)[unsort].mT.half()

    def round_heads(self, weights: Tensor, head_hessians: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds a query or key projection. The other outputs of a head also compensate for each error.

        A query matters only along the directions that keys take, and a key only along those of queries.
        `head_hessians` holds these directions, as the Hessian of each head's outputs.
        """
        heads, width = head_hessians.shape[:2]
        block = math.gcd(width, _HEAD_BLOCK)
        feedback = _feedback(torch.linalg.cholesky(head_hessians).mT, block)
        errors = weights.unflatten(1, (heads, width)).clone()
        parts = []
        for start in reversed(range(0, width, block)):
            current, later = slice(start, start + block), slice(start + block, None)
            target = errors[:, :, current] + feedback[:, current, later] @ errors[:, :, later]
            codes, scales = (part.unflatten(1, (heads, block)) for part in self.round(target.flatten(1, 2)))
            errors[:, :, current] -= dequantise_codes(codes, scales)
            parts.append((codes, scales))
        codes, scales = (torch.cat(part[::-1], 2).flatten(1, 2) for part in zip(*parts, strict=True))
        return codes, scales

    def _round_group(self, ideal: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Rounds with all clip ratios at once, fits a scale to each result, and keeps each row's best."""
        tried = _unclipped_scales(ideal, 4, 1) * self._clip_ratios
        missed = (ideal[:, :, None] / tried[:, None]).flatten(2)  # [batch, inputs, clips x outputs]
        codes = torch.empty_like(missed)
        for start in reversed(range(0, GROUP, _BLOCK)):
            current, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
            target = torch.baddbmm(
                missed[:, current], self._block_feedback[:, group, current, later], missed[:, later]
            )
            missed[:, current] -= torch.clamp(target.round_(), *code_range(4), out=codes[:, current])

        factor = self._factors[:, group]
        got = (factor @ codes).unflatten(2, (len(_CLIP_RATIOS), -1))
        wanted = (factor @ ideal)[:, :, None]
        overlap = (got * wanted).sum(1)
        fitted = overlap / got.square_().sum(1).clamp(min=1e-30)
        best = (overlap * fitted).max(1, keepdim=True).indices
        chosen = codes.view_as(got).gather(2, best[:, None].expand(-1, GROUP, -1, -1))[:, :, 0]
        return chosen, fitted.gather(1, best).clamp(min=_SMALLEST_SCALE).half().float()

    def _in_order(self, rows: Tensor) -> Tensor:
        batch = torch.arange(len(rows), device=rows.device)[:, None]
        groups: Tensor = rows.contiguous().unflatten(1, (-1, GROUP))
        return groups[batch, self._order].flatten(1, 2)


def _unclipped_scales(groups: Tensor, bits: int, axis: int) -> Tensor:
    lowest, highest = code_range(bits)
    scales = torch.maximum(
        groups.amin(axis, keepdim=True) / lowest, groups.amax(axis, keepdim=True) / highest
    )
    return scales.clamp(min=_SMALLEST_SCALE)


def _feedback(upper: Tensor, size: int) -> Tensor:
    """Returns the matrix that corrects each block of inputs for the errors of the blocks after it."""
    inverses: Tensor = torch.linalg.inv(diagonal_blocks(upper, size))
    return torch.flatten(inverses @ upper.unflatten(-2, (-1, size)), -3, -2)
