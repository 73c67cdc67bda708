"""A quantised matrix in ONNX, in the form that TensorRT and ONNX Runtime turn into one kernel."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from moeedge.backends.engines.graph import Graph
from moeedge.store.weights import GROUP, HADAMARD, Matrix, pad_to, round_up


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
    codes = _as_columns(matrix.codes, parts, filler=0)
    scales = _as_columns(matrix.scales.astype(dtype), parts, filler=1)  # TensorRT refuses a scale of zero.
    if matrix.bits == 4:
        weights = graph.op("DequantizeLinear", graph.int4_constant(codes), scales, axis=0, block_size=GROUP)
    else:
        weights = graph.op("DequantizeLinear", codes, scales[0], axis=1)
    if dtype == "float32":
        return graph.op("MatMul", x, weights)
    peak = None if bounded else graph.op("Add", graph.op("ReduceMax", graph.op("Abs", x), [-1]), 1e-20)
    halves = graph.cast(graph.op("Div", x, peak) if peak else x, dtype)
    product = graph.cast(graph.op("MatMul", halves, weights), "float32")
    return graph.op("Mul", product, peak) if peak else product


def _as_columns(rows: NDArray[Any], parts: int, filler: float) -> NDArray[Any]:
    split = rows.reshape(parts, -1, rows.shape[1])
    padded = pad_to(split, parts, round_up(split.shape[1], GROUP), rows.shape[1], value=filler)
    return padded.reshape(-1, rows.shape[1]).T
