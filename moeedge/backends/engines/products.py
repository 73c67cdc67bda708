"""A quantised matrix in ONNX, in the form that TensorRT and ONNX Runtime turn into one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import Symbol
from moeedge.store.weights import GROUP, HADAMARD, Matrix, pad_parts, pad_to


def multiply(x: Symbol, matrix: Matrix, dtype: str, *, parts: int = 1, bounded: bool = True) -> Symbol:
    """`x` and the result are float32 and padded with zeros to whole groups, as are the result's `parts`.

    If no norm has `bounded` the rows, each is scaled into FP16's range first, and scaled back afterwards.
    """
    op = x.graph.op
    inputs = matrix.codes.shape[1]
    groups = (x * pad_to(1 / matrix.input_scale, inputs)).reshape(0, inputs // GROUP, GROUP)
    x = (groups @ HADAMARD).reshape(0, inputs)
    codes = pad_parts(matrix.codes, parts, GROUP, inputs).T
    # TensorRT refuses a scale of zero.
    scales = pad_parts(matrix.scales.astype(dtype), parts, GROUP, matrix.scales.shape[1], value=1).T
    if dtype == "float32":
        if matrix.bits == 4:
            return _int4_product(x, codes, scales)
        return x @ op("DequantizeLinear", codes, scales[0], axis=1)
    peak = None if bounded else op("ReduceMax", op("Abs", x), [-1]) + 1e-20
    x = x / peak if peak else x
    if matrix.bits == 4:
        product = _int4_product(x.cast(dtype), codes, scales).cast("float32")
    else:
        product = _int8_product(x, codes, scales)
    return product * peak if peak else product


def _int4_product(x: Symbol, codes: NDArray[np.int8], scales: NDArray[Any]) -> Symbol:
    return x @ x.graph.op("DequantizeLinear", x.graph.int4_constant(codes), scales, axis=0, block_size=GROUP)


def _int8_product(x: Symbol, codes: NDArray[np.int8], scales: NDArray[Any]) -> Symbol:
    """TensorRT fuses only INT4 weights into a product, and would expand INT8 ones to FP16.

    So a code is written as 16 * high + low + 8, where high and low are INT4. The 8 needs only the row's sum.
    """
    eights = np.int8(8) * codes.any(axis=0)  # Padding gets none, so that its outputs are exactly zero.
    planes = np.concatenate([codes >> 4, (codes & 15) - eights])
    plane_scales = np.concatenate([16 * scales, scales]).repeat(len(codes) // GROUP, axis=0)
    halves = x.cast(scales.dtype.name)
    product = _int4_product(x.graph.op("Concat", halves, halves, axis=1), planes, plane_scales)
    offset = x.graph.op("ReduceSum", x, [1]) * (eights * scales.astype(np.float32))
    return product.cast("float32") + offset
