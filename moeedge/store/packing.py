"""Turning a weight into its stored bytes, and back. docs/formats.md describes the bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moeedge.model.names import FINAL_NORM, Weight, bias_of, layer_of
from moeedge.model.spec import Spec
from moeedge.store.head import COARSE_HEAD
from moeedge.store.layout import Region
from moeedge.store.planes import PANEL, from_planes, to_planes
from moeedge.store.weights import GROUP, SCALE_SHIFT, Matrix, Stored, Table, dequantise, pad_parts, pad_to

ReadStored = Callable[[str], Stored]
Bytes = NDArray[np.uint8]


def pack_weight(spec: Spec, name: str, region: Region, read: ReadStored) -> Bytes:
    """`read` gives the weight, its bias, and the norm that is folded into it."""
    weight, gain = read(name), _gain(spec, name, region.weight, read)
    parts: list[NDArray[Any]]
    if isinstance(weight, Matrix):
        assert weight.rotated == region.rotated
        factors = pad_to(gain / weight.input_scale / _rotation_gain(region.rotated), region.columns)
        scales = _order_rows(weight.scales, region).reshape(-1, PANEL, region.columns // GROUP).swapaxes(1, 2)
        if region.scale_bits == 8:
            scales = (scales.view(np.uint16) >> SCALE_SHIFT).astype(np.uint8)
        # A padding row has a scale of zero, so any code will do for it.
        parts = [factors, to_planes(_order_rows(weight.codes, region), region.bits), scales]
        if region.weight.biased:
            parts.append(_order_rows(dequantise(read(bias_of(name)))[:, None], region))
    elif isinstance(weight, Table):
        parts = [pad_to(weight.codes, region.rows, region.columns), weight.scales]
    elif weight.ndim == 2:
        panels = pad_to(weight * gain, region.rows, region.columns).reshape(-1, PANEL, region.columns)
        halves = panels.astype(np.float16)
        parts = [halves.swapaxes(1, 2), (panels - halves).astype(np.float16).swapaxes(1, 2)]
    else:
        parts = [pad_to(weight * gain, region.columns)]
    return np.concatenate([np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts])


class Cursor:
    """Takes arrays one after another from a run of bytes."""

    def __init__(self, data: Bytes) -> None:
        self._rest = data

    def take(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        array = np.frombuffer(self._rest, dtype, int(np.prod(shape)))
        self._rest = self._rest[array.nbytes :]
        return array.reshape(shape)


def unpack_weight(name: str, region: Region, data: Bytes) -> dict[str, Stored]:
    """Returns the weight, and its bias if it has one. A norm that was folded into it stays there."""
    take, shape = Cursor(data).take, region.weight.shape
    panels, groups = region.rows // PANEL, region.columns // GROUP
    if len(shape) == 1:
        return {name: take(np.float32, shape[0])}
    if region.weight.role == "table":
        codes = take(np.int8, region.rows, region.columns)
        return {name: Table(codes[:, : shape[1]], take(np.float32, region.rows))}
    if region.weight.role == "float":
        whole = take(np.float16, region.bits // 16, panels, region.columns, PANEL).sum(0, np.float32)
        return {name: whole.swapaxes(1, 2).reshape(region.rows, -1)[: shape[0], : shape[1]]}

    input_scale = input_scale_of(take(np.float32, region.columns)[: shape[1]], region.rotated)
    words = take(np.uint32, region.rows * region.columns * region.bits // 32)
    codes = _restore_rows(from_planes(words, region.bits, region.columns), region)
    if region.scale_bits == 8:
        scales = (take(np.uint8, panels, groups, PANEL).astype(np.uint16) << SCALE_SHIFT).view(np.float16)
    else:
        scales = take(np.float16, panels, groups, PANEL)
    scales = _restore_rows(scales.swapaxes(1, 2).reshape(region.rows, groups), region)
    found: dict[str, Stored] = {name: Matrix(region.bits, codes, scales, input_scale, region.rotated)}
    if region.weight.biased:
        found[bias_of(name)] = _restore_rows(take(np.float32, region.rows, 1), region)[:, 0]
    return found


def input_scale_of(factors: NDArray[np.float32], rotated: bool = True) -> NDArray[np.float32]:
    with np.errstate(divide="ignore"):  # A gain of 0 gives an infinite scale, which has the same effect.
        return np.asarray(1 / (_rotation_gain(rotated) * factors), np.float32)


def _rotation_gain(rotated: bool) -> np.float32:
    """The kernels' Hadamard transform only adds and subtracts, so its 1/8 goes into the input factors."""
    return np.float32(8 if rotated else 1)


def unfolding(spec: Spec, unpack: Callable[[str], Stored]) -> ReadStored:
    """Returns a reader that gives a model with the same outputs, from one of the weights as they are stored.

    A norm that is already in the weights that follow it reads as 1.
    """

    @cache
    def folded(layer: int) -> dict[str | None, int]:
        return {weight.norm: weight.shape[-1] for weight in spec.layer_weights(layer).values()}

    def read(name: str) -> Stored:
        layer = layer_of(name)
        if layer is not None and name in folded(layer):
            return np.ones(folded(layer)[name], np.float32)
        weight = unpack(name)
        if name == FINAL_NORM:
            return dequantise(weight) / np.float32(spec.logit_scale)
        if name == COARSE_HEAD:  # The table needs the final norm too, so that norm cannot read as 1.
            assert isinstance(weight, Matrix)
            gains = dequantise(unpack(FINAL_NORM))
            input_scale = weight.input_scale * np.where(gains == 0, 1, gains)
            return Matrix(weight.bits, weight.codes, weight.scales, input_scale, weight.rotated)
        return weight

    return read


def _gain(spec: Spec, name: str, weight: Weight, read: ReadStored) -> NDArray[np.float32] | float:
    """Returns the factor for this weight's input, after that input has been divided by its RMS."""
    if layer_of(name) is None:
        return dequantise(read(FINAL_NORM)) * spec.logit_scale if name == COARSE_HEAD else spec.logit_scale
    return dequantise(read(weight.norm)) if weight.norm else 1.0


def _order_rows(rows: NDArray[Any], region: Region) -> NDArray[Any]:
    """Gate and up rows alternate by the group, so that one task computes a whole group of hidden units."""
    if region.weight.parts == 1:
        return pad_to(rows, region.rows, rows.shape[1])
    halves = pad_parts(rows, 2, GROUP, rows.shape[1])
    return halves.reshape(2, -1, GROUP, rows.shape[1]).swapaxes(0, 1).reshape(region.rows, -1)


def _restore_rows(rows: NDArray[Any], region: Region) -> NDArray[Any]:
    count, columns = region.weight.shape[0], rows.shape[1]
    if region.weight.parts == 1:
        return rows[:count]
    halves = rows.reshape(-1, 2, GROUP, columns).swapaxes(0, 1).reshape(2, -1, columns)
    return halves[:, : count // 2].reshape(count, columns)
