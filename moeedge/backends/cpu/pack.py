"""Laying a quantised model's weights out as the CPU kernels read them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.layout import HALF_PANEL, PANEL, STEPS, STREAMS, Region, file_size, regions
from moeedge.model.spec import FINAL_NORM, LayerNames
from moeedge.store.manifest import Manifest
from moeedge.store.weights import DRAFT_HEAD, GROUP, Matrix, Stored, Table, dequantise, pad_to


def pack_file(manifest: Manifest, layer: int | None, read: Callable[[str], Stored]) -> NDArray[np.uint8]:
    in_file = regions(manifest, layer)
    data = np.zeros(file_size(in_file), np.uint8)
    for name, region in in_file.items():
        parts = pack_weight(read(name), region, _gain(manifest, layer, name, region, read))
        data[region.offset : region.offset + region.size] = np.concatenate([_bytes(part) for part in parts])
    return data


def pack_weight(weight: Stored, region: Region, gain: NDArray[np.float32] | float) -> list[NDArray[Any]]:
    if isinstance(weight, Matrix):
        # The kernels' Hadamard transform only adds and subtracts, so its 1/8 goes here.
        factors = pad_to(gain / weight.input_scale / np.float32(8), region.columns)
        return [factors, *_blocks(weight, region)]
    if isinstance(weight, Table):
        return [pad_to(weight.codes, region.rows, region.columns), weight.scales]
    if region.kind == "router":
        halves = pad_to((weight * gain).astype(np.float16), region.rows, region.columns)
        return [halves.reshape(-1, HALF_PANEL, region.columns).transpose(0, 2, 1)]
    return [pad_to(weight * gain, region.columns)]


def _gain(
    manifest: Manifest, layer: int | None, name: str, region: Region, read: Callable[[str], Stored]
) -> NDArray[np.float32] | float:
    """What multiplies this weight's input, once that has been divided by its RMS."""
    if layer is None:
        scale = manifest.spec.logit_scale
        return dequantise(read(FINAL_NORM)) * scale if name == DRAFT_HEAD else scale
    if region.weight.role in ("query", "key", "value"):
        return dequantise(read(LayerNames(layer).mixer_norm))
    if region.weight.role == "gate_up" or region.kind == "router":
        return dequantise(read(LayerNames(layer).bank_norm))
    return 1.0


def _blocks(matrix: Matrix, region: Region) -> list[NDArray[Any]]:
    """Words of codes as [stream, panel, group, step, row], and scales as [panel, group, row]."""
    groups = region.columns // GROUP
    codes = _order_rows(matrix.codes, region).view(np.uint8) + np.uint8(1 << matrix.bits - 1)
    words: NDArray[Any] = codes.view(np.uint32).reshape(-1, PANEL, groups, STEPS // STREAMS, STREAMS)
    if matrix.bits == 4:
        words = words[:, : PANEL // 2] | words[:, PANEL // 2 :] << 4
    scales = _order_rows(np.broadcast_to(matrix.scales, (len(matrix.scales), groups)), region)
    return [words.transpose(4, 0, 2, 3, 1), scales.reshape(-1, PANEL, groups).transpose(0, 2, 1)]


def _order_rows(rows: NDArray[Any], region: Region) -> NDArray[Any]:
    """Gate and up rows alternate by the group, so that one strip gives a whole group of hidden units."""
    if region.weight.role != "gate_up":
        return pad_to(rows, region.rows, rows.shape[1])
    halves = pad_to(rows.reshape(2, -1, rows.shape[1]), 2, region.rows // 2, rows.shape[1])
    return halves.reshape(2, -1, GROUP, rows.shape[1]).swapaxes(0, 1).reshape(region.rows, -1)


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
