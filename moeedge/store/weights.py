"""Quantised weights as numbers, whatever their layout in a file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

GROUP = 64
WIDTHS = 2, 3, 4, 5, 6, 8  # The bits that a matrix's codes may have.

# A scale is an FP16 number, or one byte of it. That byte has four bits each of exponent and of mantissa.
ScaleBits = Literal[8, 16]
SCALE_SHIFT = 6  # The byte is the FP16 number's bits, shifted right by this much.

# Sylvester's matrix, normalised: it is symmetric and its own inverse.
HADAMARD: NDArray[np.float32] = (reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8).astype(np.float32)


def code_range(bits: int) -> range:
    """Returns the codes of a width. Below 4 bits they are odd numbers, which are symmetric and still INT4."""
    return range(1 - 2**bits, 2**bits, 2) if bits < 4 else range(-(2 ** (bits - 1)), 2 ** (bits - 1))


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
    """y = (codes * scales) @ rotate(x / input_scale), with x padded by zeros to whole groups.

    Codes that were imported from another quantiser have no rotation.
    """

    bits: int
    codes: NDArray[np.int8]  # [outputs, padded inputs]
    scales: NDArray[np.float16]  # [outputs, groups]
    input_scale: NDArray[np.float32]  # [inputs]
    rotated: bool = True

    @property
    def rotation(self) -> NDArray[np.float32]:
        return HADAMARD if self.rotated else np.eye(GROUP, dtype=np.float32)

    def dequantise(self) -> NDArray[np.float32]:
        """Returns the float matrix, with the rotation and the input scale undone."""
        outputs = len(self.codes)
        rotated = self.codes.reshape(outputs, -1, GROUP) * self.scales.astype(np.float32)[:, :, None]
        # Products this small stay on one thread. BLAS's threads would compete with torch's for the cores.
        plain = (rotated.reshape(-1, math.gcd(outputs, 32), GROUP) @ self.rotation).reshape(outputs, -1)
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
