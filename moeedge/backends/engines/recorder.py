"""The decoder's operations as ONNX, cut wherever the dispatcher must choose experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from moeedge.backends.engines.graph import Graph
from moeedge.backends.engines.index import GROUPER, expert_name, trunk_name
from moeedge.backends.engines.products import multiply
from moeedge.model.spec import FINAL_NORM, Attention, Bank, LayerNames, Spec
from moeedge.store.weights import DRAFT_HEAD, GROUP, Matrix, Stored, dequantise, pad_to, round_up

TOKENS, CAPACITY = "tokens", "capacity"


class Recorder:
    """Rows are float32 tensors of the open trunk. Only matrix products and the cache are in `dtype`.

    The residual is padded to whole groups, which also keeps every row on TensorRT's 256-byte boundary.
    """

    def __init__(
        self, spec: Spec, read: Callable[[str], Stored], dtype: str, save: Callable[[Graph], None]
    ) -> None:
        self._spec, self._read, self._dtype, self._save = spec, read, dtype, save
        self._hidden, self._layer = round_up(spec.hidden, GROUP), 0
        self._trunk = Graph(trunk_name(0))
        self._normalised: dict[str, str] = {}

    def embed(self) -> str:
        return self._trunk.input("residual", "float32", TOKENS, self._hidden)

    def linear(self, x: str, norm: str, matrices: Sequence[str]) -> Sequence[str]:
        x = self._normalise_residual(x, norm)
        return [self._unpadded(x, self._matrix(name)) for name in matrices]

    def attend(self, query: str, key: str, value: str, mixer: Attention, names: LayerNames) -> str:
        """The cache is only read. Tokens attend to it and to each other apart, so it is never joined."""
        graph, op, size, kv_heads = self._trunk, self._trunk.op, mixer.head_dim, mixer.kv_heads
        width, sharing = mixer.heads * size, mixer.sharing
        if mixer.bias:
            biases = (dequantise(self._read(name)) for name in names.biases)
            query, key, value = (op("Add", x, b) for x, b in zip((query, key, value), biases, strict=True))
        query, key, value = (
            op("Reshape", x, [0, heads, size])
            for x, heads in ((query, mixer.heads), (key, kv_heads), (value, kv_heads))
        )
        if mixer.qk_norm:
            query, key = (
                self._normalise(query, names.query_norm, size),
                self._normalise(key, names.key_norm, size),
            )
        query, key = op("Mul", self._turn(query, size), float(mixer.scale)), self._turn(key, size)
        # Each key/value head gets one matrix of queries, token by token, so that it is read once.
        query = op("Transpose", op("Reshape", query, [0, kv_heads, sharing * size]), perm=[1, 0, 2])
        query = self._narrow(op("Reshape", query, [kv_heads, -1, size]))
        key, value = (self._narrow(op("Transpose", x, perm=[1, 0, 2])) for x in (key, value))
        graph.output("new_keys", key, self._dtype, kv_heads, TOKENS, size)
        graph.output("new_values", value, self._dtype, kv_heads, TOKENS, size)

        keys, values = (
            graph.input(name, self._dtype, kv_heads, CAPACITY, size) for name in ("keys", "values")
        )
        masks = (
            graph.input("cache_mask", "float32", CAPACITY),
            graph.input("causal_mask", "float32", "queries", TOKENS),
        )
        scores = [
            op("Add", self._widen(op("MatMul", query, op("Transpose", each, perm=[0, 2, 1]))), mask)
            for each, mask in zip((keys, key), masks, strict=True)
        ]
        weights, cut = (
            self._narrow(op("Softmax", op("Concat", *scores, axis=2), axis=2)),
            op("Shape", masks[0]),
        )
        earlier = op("MatMul", op("Slice", weights, [0], cut, [2]), values)
        latest = op("MatMul", op("Slice", weights, cut, [np.iinfo(np.int32).max], [2]), value)
        mixed = op(
            "Reshape", op("Add", self._widen(earlier), self._widen(latest)), [kv_heads, -1, sharing * size]
        )
        mixed = op("Reshape", op("Transpose", mixed, perm=[1, 0, 2]), [0, width])
        return op("Pad", mixed, [0, 0, 0, -width % GROUP]) if width % GROUP else mixed

    def add_linear(self, residual: str, x: str, matrix: str) -> str:
        product = multiply(self._trunk, x, self._matrix(matrix), self._dtype, bounded=False)
        return self._trunk.op("Add", residual, product)

    def route(self, x: str, bank: Bank, names: LayerNames) -> Bank:
        assert bank.router
        graph, router = self._trunk, pad_to(dequantise(self._read(names.router)), bank.experts, self._hidden)
        scores = graph.op("MatMul", self._normalise_residual(x, names.bank_norm), router.T)
        gates, experts = graph.multi_op("TopK", 2, graph.op("Softmax", scores, axis=1), [bank.active], axis=1)
        if bank.router.renormalise:
            gates = graph.op("Div", gates, graph.op("ReduceSum", gates, [1]))
        graph.output("next_gates", gates, "float32", TOKENS, bank.active)
        graph.output("choices", graph.cast(experts, "int32"), "int32", TOKENS, bank.active)
        return bank

    def add_experts(self, x: str, routing: Bank | None, bank: Bank, names: LayerNames) -> str:
        self._trunk.output("next_residual", x, "float32", TOKENS, self._hidden)
        self._trunk.output(
            "normalised", self._normalise_residual(x, names.bank_norm), "float32", TOKENS, self._hidden
        )
        self._save(self._trunk)
        for expert in range(bank.experts):
            self._save(self._expert(names, expert))

        self._layer += 1
        self._trunk = graph = Graph(trunk_name(self._layer))
        if routing is None:
            return graph.op("Add", self.embed(), graph.input("results", "float32", TOKENS, self._hidden))
        results = graph.input("results", "float32", "results", self._hidden)
        chosen = graph.op("Gather", results, graph.input("slots", "int32", TOKENS, bank.active), axis=0)
        gates = graph.op("Unsqueeze", graph.input("gates", "float32", TOKENS, bank.active), [2])
        return graph.op(
            "Add", self.embed(), graph.op("ReduceSum", graph.op("Mul", chosen, gates), [1], keepdims=0)
        )

    def logits(self, x: str) -> str:
        """The draft head's. The dispatcher scores its best rows again, from `head_inputs`."""
        graph = self._trunk
        x = graph.op("Gather", x, graph.input("rows", "int32", "wanted"), axis=0)
        x = graph.op("Mul", self._normalise_residual(x, FINAL_NORM), float(self._spec.logit_scale))
        logits = self._unpadded(x, self._matrix(DRAFT_HEAD))
        graph.output("head_inputs", x, "float32", "wanted", self._hidden)
        graph.output("logits", logits, "float32", "wanted", self._spec.vocab)
        self._save(graph)
        return logits

    def grouper(self) -> Graph:
        """Puts a prompt's rows in the order of their experts, without their leaving the device."""
        graph = Graph(GROUPER)
        rows, order = (
            graph.input("x", "float32", TOKENS, self._hidden),
            graph.input("order", "int32", "results"),
        )
        graph.output("y", graph.op("Gather", rows, order, axis=0), "float32", "results", self._hidden)
        return graph

    def _expert(self, names: LayerNames, expert: int) -> Graph:
        graph = Graph(expert_name(self._layer, expert))
        x = graph.input("x", "float32", TOKENS, self._hidden)
        both = multiply(graph, x, self._matrix(names.gate_up(expert)), self._dtype, parts=2)
        gate, up = graph.multi_op("Split", 2, both, axis=1, num_outputs=2)
        hidden = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
        y = multiply(graph, hidden, self._matrix(names.down(expert)), self._dtype, bounded=False)
        graph.output("y", y, "float32", TOKENS, self._hidden)
        return graph

    def _unpadded(self, x: str, matrix: Matrix) -> str:
        product, rows = multiply(self._trunk, x, matrix, self._dtype), len(matrix.codes)
        return self._trunk.op("Slice", product, [0], [rows], [1]) if rows % GROUP else product

    def _normalise_residual(self, x: str, gain: str) -> str:
        if gain not in self._normalised:  # The router and the experts share theirs.
            self._normalised[gain] = self._normalise(x, gain, self._hidden)
        return self._normalised[gain]

    def _normalise(self, x: str, gain: str, padded: int) -> str:
        op, gains = self._trunk.op, dequantise(self._read(gain))
        # The count of channels is folded into the constants, so that the padding does not count.
        root = op("Sqrt", op("Add", op("ReduceSum", op("Mul", x, x), [-1]), self._spec.norm_eps * len(gains)))
        return op("Mul", op("Div", x, root), pad_to(gains * np.float32(len(gains) ** 0.5), padded))

    def _turn(self, heads: str, size: int) -> str:
        """The sines come with their first half negated."""
        graph = self._trunk
        cos, sin = (graph.input(name, "float32", TOKENS, 1, size) for name in ("cosines", "sines"))
        swapped = graph.op(
            "Concat", *reversed(graph.multi_op("Split", 2, heads, axis=2, num_outputs=2)), axis=2
        )
        return graph.op("Add", graph.op("Mul", heads, cos), graph.op("Mul", swapped, sin))

    def _narrow(self, x: str) -> str:
        return x if self._dtype == "float32" else self._trunk.cast(x, self._dtype)

    def _widen(self, x: str) -> str:
        return x if self._dtype == "float32" else self._trunk.cast(x, "float32")

    def _matrix(self, name: str) -> Matrix:
        matrix = self._read(name)
        assert isinstance(matrix, Matrix)
        return matrix
