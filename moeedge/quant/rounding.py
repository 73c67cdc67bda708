"""Turning transformed weights into integer codes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from moeedge.quant.transform import diagonal_blocks
from moeedge.store.weights import GROUP, SCALE_SHIFT, ScaleBits, code_range

_SMALLEST_SCALE = torch.finfo(torch.float16).tiny
_SMALLEST_BYTE = 1 << 10 >> SCALE_SHIFT  # The same scale, as a byte.
# The best scale of a group is near this share of the one that just reaches its largest weight.
_CLIP_RATIOS = {2: 0.62, 3: 0.82, 4: 0.93, 5: 0.98, 6: 1.0}
_TRIED_SCALES = 4  # These are neighbours among the one-byte scales. Twice as many would gain under 1%.
# How many inputs, and how many of a head's outputs, are rounded at once. Smaller blocks would gain little
# accuracy, and would take many more operations.
_BLOCK, _HEAD_BLOCK = 16, 8


def round_nearest(weight: Tensor, bits: int, scale_bits: ScaleBits) -> tuple[Tensor, Tensor]:
    """Returns codes, and an FP16 scale for each group."""
    groups = weight.unflatten(-1, (-1, GROUP))
    scales = _unclipped_scales(groups, bits, -1)
    scales = scales.half() if scale_bits == 16 else _byte_scales(scales, 1).half()
    return _round_to_codes(groups / scales, bits).flatten(-2).to(torch.int8), scales[..., 0]


def dequantise_codes(codes: Tensor, scales: Tensor) -> Tensor:
    groups: Tensor = codes.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None].float()).flatten(-2)


class Gptq:
    """Rounds a batch of matrices. The weights that are not yet rounded compensate for each error.

    With H = L L^T, the output error is |E L|^2. Column j of E L holds only columns j and later of E, so
    rounding from the last input to the first needs one Cholesky factor and no inverse.
    """

    def __init__(self, hessians: Tensor, bits: int) -> None:
        self._bits = bits
        # The most active groups go last, so they are rounded first and the most others can compensate for
        # them. This is GPTQ's act-order, by whole groups.
        self._order = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, GROUP)).sum(2).argsort(stable=True)
        ordered = self._in_order(self._in_order(hessians).mT)
        upper = torch.linalg.cholesky(ordered).mT
        self._factors = diagonal_blocks(upper, GROUP)
        self._group_feedback = _feedback(upper, GROUP)
        self._block_feedback = _feedback(self._factors, _BLOCK)
        self._neighbours = (
            torch.arange(_TRIED_SCALES, device=hessians.device)[:, None] + 1 - _TRIED_SCALES // 2
        )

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
        """Rounds with several scales at once, and keeps each row's best."""
        clipped = _unclipped_scales(ideal, self._bits, 1) * _CLIP_RATIOS[self._bits]
        tried = _byte_scales(clipped, self._neighbours)
        missed = (ideal[:, :, None] / tried[:, None]).flatten(2)  # [batch, inputs, scales x outputs]
        codes = torch.empty_like(missed)
        for start in reversed(range(0, GROUP, _BLOCK)):
            current, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
            target = torch.baddbmm(
                missed[:, current], self._block_feedback[:, group, current, later], missed[:, later]
            )
            codes[:, current] = _round_to_codes(target, self._bits)
            missed[:, current] -= codes[:, current]

        errors = (self._factors[:, group] @ missed).square_().sum(1).view_as(tried) * tried.square()
        best = errors.min(1, keepdim=True).indices
        chosen = codes.unflatten(2, tried.shape[1:]).gather(2, best[:, None].expand(-1, GROUP, -1, -1))
        return chosen[:, :, 0], tried.gather(1, best)

    def _in_order(self, rows: Tensor) -> Tensor:
        batch = torch.arange(len(rows), device=rows.device)[:, None]
        groups: Tensor = rows.contiguous().unflatten(1, (-1, GROUP))
        return groups[batch, self._order].flatten(1, 2)


def _round_to_codes(values: Tensor, bits: int) -> Tensor:
    """Rounds in place."""
    codes = code_range(bits)
    rounded = values.round_() if codes.step == 1 else values.mul_(0.5).floor_().mul_(2).add_(1)
    return rounded.clamp_(codes[0], codes[-1])


def _byte_scales(scales: Tensor, steps: Tensor | int) -> Tensor:
    """Rounds scales down to those that one byte can hold, and then goes up by this many of those."""
    as_bytes = (scales.half().view(torch.int16) >> SCALE_SHIFT) + steps
    return (as_bytes.clamp_(_SMALLEST_BYTE, 255) << SCALE_SHIFT).to(torch.int16).view(torch.float16).float()


def _unclipped_scales(groups: Tensor, bits: int, axis: int) -> Tensor:
    lowest, highest = code_range(bits)[0], code_range(bits)[-1]
    scales = torch.maximum(
        groups.amin(axis, keepdim=True) / lowest, groups.amax(axis, keepdim=True) / highest
    )
    return scales.clamp(min=_SMALLEST_SCALE)


def _feedback(upper: Tensor, size: int) -> Tensor:
    """Returns the matrix that corrects each block of inputs for the errors of the blocks after it."""
    inverses: Tensor = torch.linalg.inv(diagonal_blocks(upper, size))
    return torch.flatten(inverses @ upper.unflatten(-2, (-1, size)), -3, -2)
