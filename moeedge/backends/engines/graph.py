"""Building one ONNX graph, node by node."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from moeedge.backends.engines.index import FOLDER, GraphEntry, Port
from moeedge.store.weights import pack_nibbles

OPSET, IR_VERSION = 21, 10
# Past this, weights go in a file of their own. Protobuf cannot hold 2 GB, and copies what it does hold.
EXTERNAL_ABOVE = 64 << 20
_PAGE = 4096

Operand = str | float | Sequence[int] | NDArray[Any]


class Graph:
    """Tensors are known by their names. Python's floats become float32, and lists become int64."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, Port] = {}
        self._outputs: dict[str, Port] = {}
        self._numbers = count()

    def input(self, name: str, dtype: Any, *shape: int | str) -> str:
        self._inputs[name] = Port(dtype, shape)
        return name

    def output(self, name: str, tensor: str, dtype: Any, *shape: int | str) -> None:
        self._outputs[name] = Port(dtype, shape)
        self._nodes.append(helper.make_node("Identity", [tensor], [name], name))

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.multi_op(kind, 1, *operands, **attributes)[0]

    def multi_op(self, kind: str, outputs: int, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        names = [self._fresh(kind) for _ in range(outputs)]
        self._nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names

    def cast(self, tensor: str, dtype: str) -> str:
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def constant(self, value: Operand) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, Sequence) else np.float32)
        self._constants.append(numpy_helper.from_array(value, self._fresh("constant")))
        return self._constants[-1].name

    def int4_constant(self, codes: NDArray[np.int8]) -> str:
        packed = pack_nibbles(codes.reshape(1, -1)).tobytes()
        name = self._fresh("codes")
        self._constants.append(
            TensorProto(name=name, data_type=TensorProto.INT4, dims=codes.shape, raw_data=packed)
        )
        return name

    def serialise(self) -> tuple[GraphEntry, list[bytes]]:
        """Its entry in the index, and the contents of the files that the entry names."""
        file, size = f"{FOLDER}{self.name}.onnx", sum(len(tensor.raw_data) for tensor in self._constants)
        external = {f"{file}.data": self._move_weights(f"{file}.data")} if size > EXTERNAL_ABOVE else {}
        inputs, outputs = (
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), port.shape
                )
                for name, port in ports.items()
            ]
            for ports in (self._inputs, self._outputs)
        )
        model = helper.make_model(
            helper.make_graph(self._nodes, self.name, inputs, outputs, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="moeedge",
        )
        entry = GraphEntry((file, *external), self._inputs, self._outputs, size)
        return entry, [model.SerializeToString(), *external.values()]

    def _move_weights(self, file: str) -> bytes:
        data = bytearray()
        for tensor in self._constants:
            raw = tensor.raw_data
            if len(raw) >= _PAGE:  # Shape inference needs the small ones in the graph.
                place = {"location": PurePosixPath(file).name, "offset": len(data), "length": len(raw)}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = TensorProto.EXTERNAL
                tensor.ClearField("raw_data")
                data += raw + bytes(-len(raw) % _PAGE)
        return bytes(data)

    def _fresh(self, kind: str) -> str:
        return f"{kind.lower()}_{next(self._numbers)}"
