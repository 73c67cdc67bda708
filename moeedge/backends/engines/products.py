"""A quantised matrix in ONNX, in the form that TensorRT and ONNX Runtime turn into one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import Symbol
from moeedge.store.weights import GROUP, HADAMARD, Matrix, pad_parts, pad_to

_LARGEST_SUM = 16 * 7 + 7


def multiply(x: Symbol, matrix: Matrix, dtype: str, *, parts: int = 1, bounded: bool = True) -> Symbol:
    """`x` and the result are float32 and padded with zeros to whole groups, as are the result's `parts`.

    If no norm has `bounded` the rows, each is scaled into FP16's range first, and scaled back afterwards.
    """
    op = x.graph.op
    inputs = matrix.codes.shape[1]
    x = x * pad_to(1 / matrix.input_scale, inputs)
    if matrix.rotated:
        x = (x.reshape(0, inputs // GROUP, GROUP) @ HADAMARD).reshape(0, inputs)
    codes = pad_parts(matrix.codes, parts, GROUP, inputs).T
    # TensorRT refuses a scale of zero.
    scales = pad_parts(matrix.scales.astype(dtype), parts, GROUP, matrix.scales.shape[1], value=1).T
    peak = None if bounded or dtype == "float32" else op("ReduceMax", op("Abs", x), [-1]) + 1e-20
    x = x / peak if peak else x
    product = _int4_product(x, codes, scales) if matrix.bits <= 4 else _two_products(x, codes, scales)
    return product * peak if peak else product


def _int4_product(x: Symbol, codes: NDArray[np.int8], scales: NDArray[Any]) -> Symbol:
    weights = x.graph.op("DequantizeLinear", x.graph.int4_constant(codes), scales, axis=0, block_size=GROUP)
    return (
        x @ weights if scales.dtype == np.float32 else (x.cast(scales.dtype.name) @ weights).cast("float32")
    )


def _two_products(x: Symbol, codes: NDArray[np.int8], scales: NDArray[Any]) -> Symbol:
    """TensorRT fuses only INT4 weights into a product, and would expand wider ones to FP16.

    So a code is written as 16 * high + low, where high and low are INT4. That reaches only 119, so in a
    matrix with larger codes, 8 is first taken from each. Those eights need only each group's sum.
    """
    op = x.graph.op
    # Padding keeps its zeros, so that its outputs are exactly zero.
    eights = np.int8(8) * (codes.any(axis=0) & (codes.max() > _LARGEST_SUM))
    high = (codes - eights.astype(np.int16) + 8) >> 4
    planes = np.concatenate([high, codes - eights.astype(np.int16) - 16 * high]).astype(np.int8)
    product = _int4_product(op("Concat", x, x, axis=1), planes, np.concatenate([16 * scales, scales]))
    if not eights.any():
        return product
    sums = op("ReduceSum", x.reshape(0, len(scales), GROUP), [2], keepdims=0)
    return op("Add", product, sums @ (eights * scales.astype(np.float32)))
