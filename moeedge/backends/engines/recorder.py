"""The decoder's operations as ONNX, cut wherever the dispatcher must choose experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines import attention, recurrence
from moeedge.backends.engines.graph import Graph
from moeedge.backends.engines.index import GROUPER, TOKENS, expert_name, trunk_name
from moeedge.backends.engines.products import multiply
from moeedge.model.decoder import Activation
from moeedge.model.spec import FINAL_NORM, Attention, Convolution, DeltaNet, LayerNames, Mlp, Spec, bias_of
from moeedge.store.head import COARSE_HEAD, coarse_head_weight
from moeedge.store.weights import GROUP, Matrix, Stored, dequantise, pad_parts, pad_to, round_up


class Recorder:
    """Rows are float32 tensors of the open trunk. Only matrix products and the cache are in `dtype`.

    The residual is padded to whole groups, which also keeps every row on TensorRT's 256-byte boundary.
    """

    def __init__(
        self, spec: Spec, read: Callable[[str], Stored], dtype: str, save: Callable[[Graph], None]
    ) -> None:
        self._spec, self._read, self._dtype, self._save = spec, read, dtype, save
        self._hidden, self._layer = round_up(spec.hidden, GROUP), 0
        self._weights, self._trunk = spec.weights() | coarse_head_weight(spec), Graph(trunk_name(0))
        self._normalised: dict[str, str] = {}

    def embed(self) -> str:
        return self._trunk.input("residual", "float32", TOKENS, self._hidden)

    def linear(self, x: str, norm: str, matrices: Sequence[str]) -> Sequence[str]:
        x = self._normalise_residual(x, norm)
        return [self._unpadded(x, name) for name in matrices]

    def attend(self, query: str, key: str, value: str, mixer: Attention, names: LayerNames) -> str:
        if mixer.qk_norm:
            query, key = self.normalise(query, names.query_norm), self.normalise(key, names.key_norm)
        query, key, value = (
            self._trunk.op("Reshape", x, [0, heads, mixer.head_dim])
            for x, heads in ((query, mixer.heads), (key, mixer.kv_heads), (value, mixer.kv_heads))
        )
        sinks = self._floats(names.sinks) if mixer.sinks else None
        return attention.attend(self._trunk, query, key, value, mixer, sinks, self._dtype)

    def convolve(
        self, x: str, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> str:
        return self._activate(
            recurrence.convolve(self._trunk, x, self._floats(names.taps).reshape(mixer.taps, -1)), activation
        )

    def delta_rule(self, qkv: str, beta_decay: str, mixer: DeltaNet, names: LayerNames) -> str:
        return recurrence.delta_rule(self._trunk, qkv, beta_decay, mixer, self._floats(names.decay))

    def normalise(self, x: str, gain: str) -> str:
        op, (run,) = self._trunk.op, self._weights[gain].shape
        return op("Reshape", self._normalise(op("Reshape", x, [0, -1, run]), gain, run), [0, -1])

    def gate(self, x: str, by: str, activation: Activation) -> str:
        return self._trunk.op("Mul", x, self._activate(by, activation))

    def add_linear(self, residual: str, x: str, matrix: str) -> str:
        if missing := -self._weights[matrix].shape[1] % GROUP:
            x = self._trunk.op("Pad", x, [0, 0, 0, missing])
        return self._trunk.op("Add", residual, self._project(self._trunk, x, matrix, bounded=False))

    def route(self, x: str, mlp: Mlp, names: LayerNames) -> Mlp:
        graph, op, router = self._trunk, self._trunk.op, mlp.router
        assert router
        x, rows = self._normalise_residual(x, names.mlp_norm), self._floats(names.router)
        rows = pad_to(rows, len(rows), self._hidden)
        scores = op("MatMul", x, rows[: mlp.routed].T)
        if router.bias == "logit":
            scores = op("Add", scores, self._floats(bias_of(names.router)))
        scores = op("Softmax", scores, axis=1) if router.score == "softmax" else op("Sigmoid", scores)
        if router.bias == "selection":
            keys = op("Add", scores, self._floats(bias_of(names.router)))
            experts = graph.multi_op("TopK", 2, keys, [router.top_k], axis=1)[1]
            gates = op("GatherElements", scores, experts, axis=1)
        else:
            gates, experts = graph.multi_op("TopK", 2, scores, [router.top_k], axis=1)
        if router.renormalise:
            gates = op("Div", gates, op("Add", op("ReduceSum", gates, [1]), float(router.eps)))
        gates, experts = op("Mul", gates, float(router.scale)), graph.cast(experts, "int32")
        if router.shared:
            room, shared = [0, 0, 0, router.shared], np.arange(mlp.routed, mlp.experts, dtype=np.int32)
            is_shared = (np.arange(mlp.active) >= router.top_k).astype(np.float32)
            gate = op("Sigmoid", op("MatMul", x, rows[-1:].T)) if router.shared_gate else 1.0
            gates = op("Add", op("Pad", gates, room), op("Mul", gate, is_shared))
            experts = op("Add", op("Pad", experts, room), np.pad(shared, (router.top_k, 0)))
        graph.output("next_gates", gates, "float32", TOKENS, mlp.active)
        graph.output("choices", experts, "int32", TOKENS, mlp.active)
        return mlp

    def add_experts(self, x: str, routing: Mlp | None, mlp: Mlp, names: LayerNames) -> str:
        self._trunk.output("next_residual", x, "float32", TOKENS, self._hidden)
        self._trunk.output(
            "normalised", self._normalise_residual(x, names.mlp_norm), "float32", TOKENS, self._hidden
        )
        self._save(self._trunk)
        for expert in range(mlp.experts):
            self._save(self._expert(mlp, names, expert))

        self._layer += 1
        self._trunk = graph = Graph(trunk_name(self._layer))
        if routing is None:
            return graph.op("Add", self.embed(), graph.input("results", "float32", TOKENS, self._hidden))
        results = graph.input("results", "float32", "results", self._hidden)
        chosen = graph.op("Gather", results, graph.input("slots", "int32", TOKENS, mlp.active), axis=0)
        gates = graph.op("Unsqueeze", graph.input("gates", "float32", TOKENS, mlp.active), [2])
        return graph.op(
            "Add", self.embed(), graph.op("ReduceSum", graph.op("Mul", chosen, gates), [1], keepdims=0)
        )

    def logits(self, x: str) -> str:
        """The coarse head's. The dispatcher scores its best rows again, from `head_inputs`."""
        graph = self._trunk
        x = graph.op("Gather", x, graph.input("rows", "int32", "wanted"), axis=0)
        x = graph.op("Mul", self._normalise_residual(x, FINAL_NORM), float(self._spec.logit_scale))
        logits = self._unpadded(x, COARSE_HEAD)
        graph.output("head_inputs", x, "float32", "wanted", self._hidden)
        graph.output("logits", logits, "float32", "wanted", self._spec.vocab)
        self._save(graph)
        return logits

    def grouper(self) -> Graph:
        """Puts a prompt's rows in the order of their experts, without their leaving the device."""
        graph = Graph(GROUPER)
        rows = graph.input("x", "float32", TOKENS, self._hidden)
        order = graph.input("order", "int32", "results")
        graph.output("y", graph.op("Gather", rows, order, axis=0), "float32", "results", self._hidden)
        return graph

    def _expert(self, mlp: Mlp, names: LayerNames, expert: int) -> Graph:
        graph, activation = Graph(expert_name(self._layer, expert)), mlp.activation
        op, x = graph.op, graph.input("x", "float32", TOKENS, self._hidden)
        gate, up = graph.multi_op(
            "Split", 2, self._project(graph, x, names.gate_up(expert)), axis=1, num_outputs=2
        )
        if activation.limit:
            gate = op("Min", gate, float(activation.limit))
            up = op("Clip", up, -float(activation.limit), float(activation.limit))
        sharpened = gate if activation.alpha == 1 else op("Mul", gate, float(activation.alpha))
        up = op("Add", up, float(activation.shift)) if activation.shift else up
        hidden = op("Mul", op("Mul", gate, op("Sigmoid", sharpened)), up)
        graph.output(
            "y",
            self._project(graph, hidden, names.down(expert), bounded=False),
            "float32",
            TOKENS,
            self._hidden,
        )
        return graph

    def _project(self, graph: Graph, x: str, name: str, *, bounded: bool = True) -> str:
        matrix, weight = self._read(name), self._weights[name]
        assert isinstance(matrix, Matrix)
        parts = 2 if weight.role == "gate_up" else 1
        product = multiply(graph, x, matrix, self._dtype, parts=parts, bounded=bounded)
        if not weight.biased:
            return product
        return graph.op("Add", product, pad_parts(self._floats(bias_of(name))[:, None], parts, GROUP, 1).T)

    def _unpadded(self, x: str, matrix: str) -> str:
        product, rows = self._project(self._trunk, x, matrix), self._weights[matrix].shape[0]
        return self._trunk.op("Slice", product, [0], [rows], [1]) if rows % GROUP else product

    def _activate(self, x: str, activation: Activation) -> str:
        if activation == "linear":
            return x
        sigmoid = self._trunk.op("Sigmoid", x)
        return sigmoid if activation == "sigmoid" else self._trunk.op("Mul", x, sigmoid)

    def _normalise_residual(self, x: str, gain: str) -> str:
        if gain not in self._normalised:  # The router and the experts share theirs.
            self._normalised[gain] = self._normalise(x, gain, self._hidden)
        return self._normalised[gain]

    def _normalise(self, x: str, gain: str, padded: int) -> str:
        op, gains = self._trunk.op, self._floats(gain)
        # The count of channels is folded into the constants, so that the padding does not count.
        root = op("Sqrt", op("Add", op("ReduceSum", op("Mul", x, x), [-1]), self._spec.norm_eps * len(gains)))
        return op("Mul", op("Div", x, root), pad_to(gains * np.float32(len(gains) ** 0.5), padded))

    def _floats(self, name: str) -> NDArray[np.float32]:
        return dequantise(self._read(name))
