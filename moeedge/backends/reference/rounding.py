"""The reference operations with a healthy back end's rounding, to measure how much error that causes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference
from moeedge.model.mixers import Attention
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec
from moeedge.store.head import COARSE_HEAD, rescored_rows
from moeedge.store.weights import GROUP, Matrix, Stored


class RoundedReference(Reference):
    """Products take INT8 inputs, and attention has FP16's precision. Only an INT8 KV cache rounds more."""

    def __init__(self, spec: Spec, read: Callable[[str], Stored], sequences: Sequence[Sequence[int]]) -> None:
        coarse_head = read(COARSE_HEAD)
        assert isinstance(coarse_head, Matrix)
        super().__init__(spec, dequantising(read), sequences, rescored_rows=rescored_rows(coarse_head.bits))
        self._read_stored = read

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        stored = self._read_stored(matrix)
        assert isinstance(stored, Matrix)
        scale, rotation = torch.tensor(stored.input_scale), torch.tensor(stored.rotation)
        groups = pad(x / scale, (0, -len(scale) % GROUP)).unflatten(1, (-1, GROUP)) @ rotation
        step = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
        rounded: Tensor = ((groups / step).round() * step @ rotation).flatten(1)[:, : len(scale)] * scale
        return rounded @ torch.from_numpy(stored.dequantise()).T

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mixer: Attention,
        names: LayerNames,
        latent: Tensor | None,
    ) -> Tensor:
        latent = None if latent is None else _to_half(latent)
        return super().attend(_to_half(query), _to_half(key), _to_half(value), mixer, names, latent)


def _to_half(x: Tensor) -> Tensor:
    """Rounds to FP16's precision, but keeps float32's range."""
    fraction, exponent = torch.frexp(x)
    return torch.ldexp(fraction.half().float(), exponent)
