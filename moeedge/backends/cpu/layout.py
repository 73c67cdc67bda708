"""The form of each weight in a CPU bundle. It suits every ISA, and docs/formats.md describes it."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.emit import Value
from moeedge.backends.packing import Gain, Layout, Region, input_factors
from moeedge.model.spec import Weight
from moeedge.store.weights import GROUP, Matrix, Stored, Table, pad_parts, pad_to, round_up

N = TypeVar("N", int, Value)

PANEL = 32  # This many rows of a matrix are stored together. A block is one group of a panel's columns.
STEPS = GROUP // 4  # A block has this many steps. Each holds four columns of every row.
# A block's steps are spread over this many distant places, because a core gets more memory bandwidth when
# it reads several streams at once.
STREAMS = 4
HALF_PANEL = 32  # This many columns of an FP16 matrix are stored together.


def stream_bytes(bits: N) -> N:
    """Returns the size of a block's codes in one stream."""
    return bits * (PANEL * GROUP // 8 // STREAMS)


def _measure(weight: Weight, bits: int) -> tuple[int, int, int]:
    rows, columns = weight.shape[0], round_up(weight.shape[-1], GROUP)
    if len(weight.shape) == 1:
        return 1, columns, 4 * columns
    if weight.role == "table":
        return rows, columns, rows * (columns + 4)
    if weight.role == "float":
        rows = round_up(rows, HALF_PANEL)
        return rows, columns, 2 * rows * columns
    rows = round_up(rows, 2 * GROUP if weight.role == "gate_up" else GROUP)
    blocks = rows // PANEL * (columns // GROUP)
    return rows, columns, 4 * columns + blocks * (STREAMS * stream_bytes(bits) + 2 * PANEL)


def _pack(weight: Stored, region: Region, gain: Gain) -> list[NDArray[Any]]:
    if isinstance(weight, Matrix):
        return [input_factors(weight, region, gain), *_blocks(weight, region)]
    if isinstance(weight, Table):
        return [pad_to(weight.codes, region.rows, region.columns), weight.scales]
    if weight.ndim == 2:
        halves = pad_to((weight * gain).astype(np.float16), region.rows, region.columns)
        return [halves.reshape(-1, HALF_PANEL, region.columns).transpose(0, 2, 1)]
    return [pad_to(weight * gain, region.columns)]


def _blocks(matrix: Matrix, region: Region) -> list[NDArray[Any]]:
    """Returns the words of codes as [stream, panel, group, step, row], and scales as [panel, group, row]."""
    groups = region.columns // GROUP
    codes = _order_rows(matrix.codes, region).view(np.uint8) + np.uint8(1 << matrix.bits - 1)
    words: NDArray[Any] = codes.view(np.uint32).reshape(-1, PANEL, groups, STEPS // STREAMS, STREAMS)
    if matrix.bits == 4:
        words = words[:, : PANEL // 2] | words[:, PANEL // 2 :] << 4
    scales = _order_rows(np.broadcast_to(matrix.scales, (len(matrix.scales), groups)), region)
    return [words.transpose(4, 0, 2, 3, 1), scales.reshape(-1, PANEL, groups).transpose(0, 2, 1)]


def _order_rows(rows: NDArray[Any], region: Region) -> NDArray[Any]:
    """Gate and up rows alternate by the group, so that one task computes a whole group of hidden units."""
    if region.weight.role != "gate_up":
        return pad_to(rows, region.rows, rows.shape[1])
    halves = pad_parts(rows, 2, GROUP, rows.shape[1])
    return halves.reshape(2, -1, GROUP, rows.shape[1]).swapaxes(0, 1).reshape(region.rows, -1)


LAYOUT = Layout("cpu", _measure, _pack, _order_rows)
