"""A quantised matrix in ONNX, in the form that TensorRT and ONNX Runtime turn into one kernel."""

from __future__ import annotations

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
