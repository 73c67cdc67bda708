"""Building one ONNX graph, node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from moeedge.backends.engines.index import FOLDER, GraphEntry, Port
from moeedge.store.layout import PAGE_BYTES

OPSET, IR_VERSION = 21, 10
# Weights above this size go in a file of their own. Protobuf cannot hold 2 GB, and copies what it holds.
EXTERNAL_ABOVE = 64 << 20
END = np.iinfo(np.int32).max  # As the end of a slice, it means the end of the axis.

Operand: TypeAlias = "Symbol | float | Sequence[int] | NDArray[Any]"


def _operator(kind: str) -> Callable[[Symbol, Operand], Symbol]:
    return lambda left, right: left.graph.op(kind, left, right)


@dataclass(frozen=True)
class Symbol:
    """A tensor in a graph. Each operation on it adds a node to that graph."""

    graph: Graph
    name: str

    __add__, __sub__ = _operator("Add"), _operator("Sub")
    __mul__, __truediv__, __matmul__ = _operator("Mul"), _operator("Div"), _operator("MatMul")

    def reshape(self, *shape: int) -> Symbol:
        """As in ONNX, a size of 0 keeps that axis as it is."""
        return self.graph.op("Reshape", self, shape)

    def transpose(self, *axes: int) -> Symbol:
        return self.graph.op("Transpose", self, perm=axes)

    def cast(self, dtype: str) -> Symbol:
        return self.graph.op("Cast", self, to=_onnx_type(dtype))


class Graph:
    """As operands, Python's floats become float32 constants, and its sequences become int64 ones."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, Port] = {}
        self._outputs: dict[str, Port] = {}
        self._numbers = count()

    def input(self, name: str, dtype: Any, *shape: int | str) -> Symbol:
        self._inputs[name] = Port(dtype, shape)
        return Symbol(self, name)

    def output(self, name: str, tensor: Symbol, dtype: Any, *shape: int | str) -> None:
        self._outputs[name] = Port(dtype, shape)
        self._nodes.append(helper.make_node("Identity", [tensor.name], [name], name))

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Symbol:
        return self.multi_op(kind, 1, *operands, **attributes)[0]

    def multi_op(self, kind: str, outputs: int, *operands: Operand, **attributes: Any) -> list[Symbol]:
        inputs = [x.name if isinstance(x, Symbol) else self._constant(x) for x in operands]
        names = [self._new_name(kind) for _ in range(outputs)]
        self._nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return [Symbol(self, name) for name in names]

    def int4_constant(self, codes: NDArray[np.int8]) -> Symbol:
        pairs = np.ascontiguousarray(codes).reshape(-1).view("<u2")
        packed = (pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8).tobytes()
        name = self._new_name("codes")
        tensor = TensorProto(name=name, data_type=TensorProto.INT4, dims=codes.shape, raw_data=packed)
        self._constants.append(tensor)
        return Symbol(self, name)

    def serialise(self) -> tuple[GraphEntry, list[bytes]]:
        """Returns the graph's entry in the index, and the contents of the files that the entry names."""
        file = f"{FOLDER}{self.name}.onnx"
        size = sum(len(tensor.raw_data) for tensor in self._constants)
        external = {f"{file}.data": self._move_weights(f"{file}.data")} if size > EXTERNAL_ABOVE else {}
        inputs, outputs = _value_infos(self._inputs), _value_infos(self._outputs)
        model = helper.make_model(
            helper.make_graph(self._nodes, self.name, inputs, outputs, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="moeedge",
        )
        entry = GraphEntry((file, *external), self._inputs, self._outputs, size)
        return entry, [model.SerializeToString(), *external.values()]

    def _constant(self, value: Operand) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, Sequence) else np.float32)
        self._constants.append(numpy_helper.from_array(value, self._new_name("constant")))
        return self._constants[-1].name

    def _move_weights(self, file: str) -> bytes:
        data = bytearray()
        for tensor in self._constants:
            raw = tensor.raw_data
            if len(raw) >= PAGE_BYTES:  # Shape inference needs the small ones in the graph.
                place = {"location": PurePosixPath(file).name, "offset": len(data), "length": len(raw)}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = TensorProto.EXTERNAL
                tensor.ClearField("raw_data")
                data += raw + bytes(-len(raw) % PAGE_BYTES)
        return bytes(data)

    def _new_name(self, kind: str) -> str:
        return f"{kind.lower()}_{next(self._numbers)}"


def _onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_infos(ports: dict[str, Port]) -> list[ValueInfoProto]:
    return [helper.make_tensor_value_info(name, _onnx_type(x.dtype), x.shape) for name, x in ports.items()]
