"""The form of each weight in a GPU bundle. docs/formats.md describes it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.packing import Gain, Layout, Region, input_factors
from moeedge.model.spec import Weight
from moeedge.store.weights import GROUP, Matrix, Stored, Table, pad_parts, pad_to, round_up

# A matrix is padded to whole blocks of the kernels.
ROW_MULTIPLE, INPUT_MULTIPLE = 128, 256


def _measure(weight: Weight, bits: int) -> tuple[int, int, int]:
    rows, width = weight.shape[0], weight.shape[-1]
    if len(weight.shape) == 1:
        return 1, width, 4 * width
    if weight.role == "table":
        return rows, width, 4 * round_up(rows, 16) + rows * width
    if weight.role == "float":
        return rows, width, 2 * rows * width
    rows = round_up(rows, ROW_MULTIPLE * (2 if weight.role == "gate_up" else 1))
    columns = round_up(width, INPUT_MULTIPLE)
    return rows, columns, 4 * columns + bits // 4 * rows * (columns // 2 + 2 * columns // GROUP)


def _pack(weight: Stored, region: Region, gain: Gain) -> list[NDArray[Any]]:
    if isinstance(weight, Table):
        return [pad_to(weight.scales, round_up(region.rows, 16)), weight.codes]
    if not isinstance(weight, Matrix):
        return [(weight * gain).astype(np.float16 if weight.ndim == 2 else np.float32)]
    factors = input_factors(weight, region, gain)
    signed = _order_rows(weight.codes, region, region.columns)
    codes = signed.view(np.uint8) + np.uint8(1 << weight.bits - 1)
    scales = np.broadcast_to(weight.scales, (len(weight.scales), weight.codes.shape[1] // GROUP))
    scales = _order_rows(scales, region, region.columns // GROUP)
    if weight.bits == 4:
        return [factors, _words(codes), scales]
    # An INT8 matrix is stored as two planes of nibbles, so that one loop serves both widths.
    return [factors, _words(codes >> 4), _words(codes & 15), scales * np.float16(16), scales]


def _words(nibbles: NDArray[Any]) -> NDArray[Any]:
    """Nibble j of a group's word i is for input 8j + i. So neighbouring words use neighbouring inputs."""
    pairs = nibbles.reshape(-1, 4, 2, 8)
    return np.asarray(pairs[:, :, 0] | pairs[:, :, 1] << 4).swapaxes(1, 2)


def _order_rows(rows: NDArray[Any], region: Region, columns: int = 1) -> NDArray[Any]:
    return pad_parts(rows, 2 if region.weight.role == "gate_up" else 1, ROW_MULTIPLE, columns)


LAYOUT = Layout("cuda", _measure, _pack, _order_rows)
