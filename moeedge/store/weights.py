"""The quantised weight format, which every back end reads. docs/formats.md describes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 64

# Sylvester's matrix, normalised: it is symmetric and its own inverse.
HADAMARD: NDArray[np.float32] = (reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8).astype(np.float32)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_to(array: NDArray[Any], *shape: int, value: float = 0) -> NDArray[Any]:
    if array.shape == shape:
        return array
    missing = [(0, want - have) for have, want in zip(array.shape, shape, strict=True)]
    return np.pad(array, missing, constant_values=value)


def pad_parts(array: NDArray[Any], parts: int, multiple: int, columns: int, value: float = 0) -> NDArray[Any]:
    """Pads each of the equal parts of the rows on its own, as gate rows and up rows must be."""
    split = array.reshape(parts, -1, array.shape[1])
    return pad_to(split, parts, round_up(split.shape[1], multiple), columns, value=value).reshape(-1, columns)


@dataclass(frozen=True)
class Matrix:
    """y = (codes * scales) @ rotate(x / input_scale), with x padded by zeros to whole groups."""

    bits: int
    codes: NDArray[np.int8]  # [outputs, padded inputs]
    scales: NDArray[np.float16]  # [outputs, groups] for INT4, [outputs, 1] for INT8
    input_scale: NDArray[np.float32]  # [inputs]

    def dequantise(self) -> NDArray[np.float32]:
        """Returns the float matrix, with the rotation and the input scale undone."""
        outputs = len(self.codes)
        rotated = self.codes.reshape(outputs, -1, GROUP) * self.scales.astype(np.float32)[:, :, None]
        # Products this small stay on one thread. BLAS's threads would compete with torch's for the cores.
        plain = (rotated.reshape(-1, math.gcd(outputs, 32), GROUP) @ HADAMARD).reshape(outputs, -1)
        return np.asarray(plain[:, : len(self.input_scale)] / self.input_scale)


@dataclass(frozen=True)
class Table:
    """INT8 rows with a scale each and no transform, so that one row can be looked up alone."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float32]

    def dequantise(self) -> NDArray[np.float32]:
        return np.asarray(self.codes * self.scales[:, None])


Stored = Matrix | Table | NDArray[np.float32]


def dequantise(weight: Stored) -> NDArray[np.float32]:
    return weight if isinstance(weight, np.ndarray) else weight.dequantise()


def to_tensors(weights: dict[str, Stored]) -> dict[str, NDArray[Any]]:
    tensors: dict[str, NDArray[Any]] = {}
    for name, weight in weights.items():
        if isinstance(weight, np.ndarray):
            tensors[name] = weight
            continue
        tensors[f"{name}.codes"], tensors[f"{name}.scales"] = weight.codes, weight.scales
        if isinstance(weight, Matrix):
            tensors[f"{name}.input_scale"] = weight.input_scale
            if weight.bits == 4:
                tensors[f"{name}.codes"] = pack_nibbles(weight.codes)
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def from_tensors(tensors: dict[str, NDArray[Any]], name: str) -> Stored:
    if name in tensors:
        return tensors[name]
    codes, scales = tensors[f"{name}.codes"], tensors[f"{name}.scales"]
    input_scale = tensors.get(f"{name}.input_scale")
    if input_scale is None:
        return Table(codes, scales)
    if codes.dtype == np.uint8:
        return Matrix(4, _unpack_nibbles(codes), scales, input_scale)
    return Matrix(8, codes, scales, input_scale)


def pack_nibbles(codes: NDArray[np.int8]) -> NDArray[np.uint8]:
    pairs = np.ascontiguousarray(codes).view("<u2")
    return np.asarray(pairs & 0x0F | pairs >> 4 & 0xF0, np.uint8)


def _unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.int8]:
    pairs = packed.astype("<u2")
    nibbles = ((pairs | pairs << 4) & 0x0F0F).view(np.int8)
    return np.asarray((nibbles ^ 8) - 8)
