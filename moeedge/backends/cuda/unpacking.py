"""Reading a GPU bundle's weights back, so that a device can make ONNX graphs and engines from them."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.layout import LAYOUT
from moeedge.backends.packing import Region
from moeedge.model.spec import FINAL_NORM, bias_of, layer_of
from moeedge.store.folder import Folder
from moeedge.store.head import COARSE_HEAD
from moeedge.store.weights import GROUP, Matrix, Stored, Table, round_up


class UnpackedBundle(Folder):
    """Reads as a quantised model with the same codes and outputs.

    Packing has folded each layer's two norms into the weights that follow them, so those gains read as 1.
    """

    def weight_reader(self) -> Callable[[str], Stored]:
        spec = self.manifest.spec

        @lru_cache(maxsize=1)
        def weights_in(layer: int | None) -> dict[str, Stored]:
            data = memoryview(self.read(LAYOUT.file_name(layer)))
            weights: dict[str, Stored] = {}
            for name, region in LAYOUT.regions(self.manifest, layer).items():
                weights |= _unpack(name, region, data[region.offset : region.offset + region.size])
            if layer is None:
                _unfold_final_norm(weights, spec.logit_scale)
            return weights

        return lambda name: weights_in(layer_of(name)).get(name, np.ones(spec.hidden, np.float32))


def _unfold_final_norm(weights: dict[str, Stored], logit_scale: float) -> None:
    """The coarse head and the table share this norm, but packing folded it only into the coarse head."""
    gains, head = weights[FINAL_NORM], weights[COARSE_HEAD]
    assert isinstance(gains, np.ndarray) and isinstance(head, Matrix)
    input_scale = head.input_scale * np.where(gains == 0, 1, gains)
    weights[COARSE_HEAD] = Matrix(head.bits, head.codes, head.scales, input_scale)
    weights[FINAL_NORM] = gains / np.float32(logit_scale)


def _unpack(name: str, region: Region, data: memoryview) -> dict[str, Stored]:
    role, shape = region.weight.role, region.weight.shape

    def take(dtype: Any, *sizes: int) -> NDArray[Any]:
        nonlocal data
        array = np.frombuffer(data, dtype, int(np.prod(sizes)))
        data = data[array.nbytes :]
        return array.reshape(sizes)

    def without_padding(rows: NDArray[Any]) -> NDArray[Any]:
        parts = 2 if role == "gate_up" else 1
        return np.concatenate([part[: shape[0] // parts] for part in np.split(rows, parts)])

    if role == "float":
        return {name: take(np.float16 if len(shape) == 2 else np.float32, *shape).astype(np.float32)}
    if role == "table":
        scales = take(np.float32, round_up(shape[0], 16))[: shape[0]]
        return {name: Table(take(np.int8, *shape), scales)}

    planes = region.bits // 4
    groups = -(-shape[1] // GROUP)
    with np.errstate(divide="ignore"):  # A gain of 0 gives an infinite scale, which has the same effect.
        input_scale = 1 / (8 * take(np.float32, region.columns)[: shape[1]])
    pairs = take(np.uint8, planes, region.rows, region.columns // GROUP, 8, 4).swapaxes(3, 4)
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=4).reshape(planes, region.rows, region.columns)
    unsigned = nibbles[0] if planes == 1 else nibbles[0] << 4 | nibbles[1]
    codes = (unsigned - np.uint8(1 << region.bits - 1)).view(np.int8)[:, : groups * GROUP]
    scales = take(np.float16, planes, region.rows, region.columns // GROUP)[-1]
    scales = scales[:, : groups if planes == 1 else 1]
    matrix = Matrix(region.bits, without_padding(codes), without_padding(scales), input_scale)
    if region.weight.biased:
        return {name: matrix, bias_of(name): without_padding(take(np.float32, region.rows))}
    return {name: matrix}
