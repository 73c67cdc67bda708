"""A quantised matrix in ONNX, in the form that TensorRT and ONNX Runtime turn into one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.graph import Graph
from moeedge.store.weights import GROUP, HADAMARD, Matrix, pad_parts, pad_to


def multiply(
    graph: Graph, x: str, matrix: Matrix, dtype: str, *, parts: int = 1, bounded: bool = True
) -> str:
    """`x` and the result are float32, and padded with zeros to whole groups, as is each of its `parts`.

    Where no norm has `bounded` the rows, each is brought into FP16's range first and scaled back after.
    """
    inputs = matrix.codes.shape[1]
    groups = graph.op(
        "Reshape", graph.op("Mul", x, pad_to(1 / matrix.input_scale, inputs)), [0, inputs // GROUP, GROUP]
    )
    x = graph.op("Reshape", graph.op("MatMul", groups, HADAMARD), [0, inputs])
    codes = pad_parts(matrix.codes, parts, GROUP, inputs).T
    # TensorRT refuses a scale of zero.
    scales = pad_parts(matrix.scales.astype(dtype), parts, GROUP, matrix.scales.shape[1], value=1).T
    if dtype == "float32":
        if matrix.bits == 4:
            return _int4_product(graph, x, codes, scales)
        return graph.op("MatMul", x, graph.op("DequantizeLinear", codes, scales[0], axis=1))
    peak = None if bounded else graph.op("Add", graph.op("ReduceMax", graph.op("Abs", x), [-1]), 1e-20)
    x = graph.op("Div", x, peak) if peak else x
    if matrix.bits == 4:
        product = graph.cast(_int4_product(graph, graph.cast(x, dtype), codes, scales), "float32")
    else:
        product = _int8_product(graph, x, codes, scales)
    return graph.op("Mul", product, peak) if peak else product


def _int4_product(graph: Graph, x: str, codes: NDArray[np.int8], scales: NDArray[Any]) -> str:
    weights = graph.op("DequantizeLinear", graph.int4_constant(codes), scales, axis=0, block_size=GROUP)
    return graph.op("MatMul", x, weights)


def _int8_product(graph: Graph, x: str, codes: NDArray[np.int8], scales: NDArray[Any]) -> str:
    """TensorRT fuses only INT4 weights into a product, and would expand INT8 ones to FP16.

    So a code is written as 16 * high + low + 8, where high and low are INT4. The 8 needs only the row's sum.
    """
    eights = np.int8(8) * codes.any(axis=0)  # Padding gets none, so that its outputs are exactly zero.
    planes = np.concatenate([codes >> 4, (codes & 15) - eights])
    plane_scales = np.concatenate([16 * scales, scales]).repeat(len(codes) // GROUP, axis=0)
    halves = graph.cast(x, scales.dtype.name)
    product = _int4_product(graph, graph.op("Concat", halves, halves, axis=1), planes, plane_scales)
    offset = graph.op("Mul", graph.op("ReduceSum", x, [1]), eights * scales.astype(np.float32))
    return graph.op("Add", graph.cast(product, "float32"), offset)
