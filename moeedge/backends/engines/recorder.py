"""The decoder's operations as ONNX, cut wherever the dispatcher must choose experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines import attention, recurrence
from moeedge.backends.engines.graph import Graph, Symbol
from moeedge.backends.engines.index import GROUPER, TOKENS, expert_name, trunk_name
from moeedge.backends.engines.products import multiply
from moeedge.model.decoder import Activation
from moeedge.model.spec import FINAL_NORM, Attention, Convolution, DeltaNet, LayerNames, Mlp, Spec, bias_of
from moeedge.store.head import COARSE_HEAD, coarse_head_weight
from moeedge.store.weights import GROUP, Matrix, Stored, dequantise, pad_parts, pad_to, round_up


class Recorder:
    """Rows are float32 tensors of the current trunk. Only matrix products and the KV cache are in `dtype`.

    The residual is padded to whole groups, which also keeps every row on TensorRT's 256-byte boundary.
    """

    def __init__(
        self, spec: Spec, read: Callable[[str], Stored], dtype: str, save: Callable[[Graph], None]
    ) -> None:
        self._spec = spec
        self._read = read
        self._dtype = dtype
        self._save = save
        self._hidden = round_up(spec.hidden, GROUP)
        self._weights = spec.weights() | coarse_head_weight(spec)
        self._start_trunk(0)

    def embed(self) -> Symbol:
        return self._trunk.input("residual", "float32", TOKENS, self._hidden)

    def linear(self, x: Symbol, norm: str, matrices: Sequence[str]) -> Sequence[Symbol]:
        x = self._normalise_residual(x, norm)
        return [self._unpadded(x, name) for name in matrices]

    def attend(
        self, query: Symbol, key: Symbol, value: Symbol, mixer: Attention, names: LayerNames
    ) -> Symbol:
        if mixer.qk_norm:
            query, key = self.normalise(query, names.query_norm), self.normalise(key, names.key_norm)
        query = query.reshape(0, mixer.heads, mixer.head_dim)
        key, value = (x.reshape(0, mixer.kv_heads, mixer.head_dim) for x in (key, value))
        sinks = self._floats(names.sinks) if mixer.sinks else None
        return attention.attend(query, key, value, mixer, sinks, self._dtype)

    def convolve(
        self, x: Symbol, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> Symbol:
        taps = self._floats(names.taps).reshape(mixer.taps, -1)
        return self._activate(recurrence.convolve(x, taps), activation)

    def delta_rule(self, qkv: Symbol, beta_decay: Symbol, mixer: DeltaNet, names: LayerNames) -> Symbol:
        return recurrence.delta_rule(qkv, beta_decay, mixer, self._floats(names.decay))

    def normalise(self, x: Symbol, gain: str) -> Symbol:
        (width,) = self._weights[gain].shape
        return self._rms_norm(x.reshape(0, -1, width), gain, width).reshape(0, -1)

    def gate(self, x: Symbol, by: Symbol, activation: Activation) -> Symbol:
        return x * self._activate(by, activation)

    def add_linear(self, residual: Symbol, x: Symbol, matrix: str) -> Symbol:
        if missing := -self._weights[matrix].shape[1] % GROUP:
            x = self._trunk.op("Pad", x, [0, 0, 0, missing])
        return residual + self._project(x, matrix, bounded=False)

    def route(self, x: Symbol, mlp: Mlp, names: LayerNames) -> Mlp:
        graph, op = self._trunk, self._trunk.op
        router = mlp.router
        assert router
        x = self._normalise_residual(x, names.mlp_norm)
        rows = self._floats(names.router)
        rows = pad_to(rows, len(rows), self._hidden)
        scores = x @ rows[: mlp.routed].T
        if router.bias == "logit":
            scores += self._floats(bias_of(names.router))
        scores = op("Softmax", scores, axis=1) if router.score == "softmax" else op("Sigmoid", scores)
        if router.bias == "selection":
            keys = scores + self._floats(bias_of(names.router))
            experts = graph.multi_op("TopK", 2, keys, [router.top_k], axis=1)[1]
            gates = op("GatherElements", scores, experts, axis=1)
        else:
            gates, experts = graph.multi_op("TopK", 2, scores, [router.top_k], axis=1)
        if router.renormalise:
            gates /= op("ReduceSum", gates, [1]) + float(router.eps)
        gates *= float(router.scale)
        experts = experts.cast("int32")
        if router.shared:
            pads = [0, 0, 0, router.shared]
            shared = np.arange(mlp.routed, mlp.experts, dtype=np.int32)
            is_shared = (np.arange(mlp.active) >= router.top_k).astype(np.float32)
            gate = op("Sigmoid", x @ rows[-1:].T) if router.shared_gate else 1.0
            gates = op("Pad", gates, pads) + op("Mul", gate, is_shared)
            experts = op("Pad", experts, pads) + np.pad(shared, (router.top_k, 0))
        graph.output("next_gates", gates, "float32", TOKENS, mlp.active)
        graph.output("choices", experts, "int32", TOKENS, mlp.active)
        return mlp

    def add_experts(self, x: Symbol, routing: Mlp | None, mlp: Mlp, names: LayerNames) -> Symbol:
        self._trunk.output("next_residual", x, "float32", TOKENS, self._hidden)
        normalised = self._normalise_residual(x, names.mlp_norm)
        self._trunk.output("normalised", normalised, "float32", TOKENS, self._hidden)
        self._save(self._trunk)
        for expert in range(mlp.experts):
            self._save(self._expert(mlp, names, expert))

        graph = self._start_trunk(names.index + 1)
        if routing is None:
            return self.embed() + graph.input("results", "float32", TOKENS, self._hidden)
        results = graph.input("results", "float32", "results", self._hidden)
        chosen = graph.op("Gather", results, graph.input("slots", "int32", TOKENS, mlp.active), axis=0)
        gates = graph.op("Unsqueeze", graph.input("gates", "float32", TOKENS, mlp.active), [2])
        return self.embed() + graph.op("ReduceSum", chosen * gates, [1], keepdims=0)

    def logits(self, x: Symbol) -> Symbol:
        """Returns the coarse head's logits. The host scores the shortlist again, from `head_inputs`."""
        graph = self._trunk
        x = graph.op("Gather", x, graph.input("rows", "int32", "wanted"), axis=0)
        x = self._normalise_residual(x, FINAL_NORM) * float(self._spec.logit_scale)
        logits = self._unpadded(x, COARSE_HEAD)
        graph.output("head_inputs", x, "float32", "wanted", self._hidden)
        graph.output("logits", logits, "float32", "wanted", self._spec.vocab)
        self._save(graph)
        return logits

    def grouper(self) -> Graph:
        """Returns a graph that sorts a prompt's rows by expert, so that they can stay on the device."""
        graph = Graph(GROUPER)
        rows = graph.input("x", "float32", TOKENS, self._hidden)
        order = graph.input("order", "int32", "results")
        graph.output("y", graph.op("Gather", rows, order, axis=0), "float32", "results", self._hidden)
        return graph

    def _start_trunk(self, layer: int) -> Graph:
        self._trunk = Graph(trunk_name(layer))
        self._normalised: dict[str, Symbol] = {}
        return self._trunk

    def _expert(self, mlp: Mlp, names: LayerNames, expert: int) -> Graph:
        graph = Graph(expert_name(names.index, expert))
        activation = mlp.activation
        x = graph.input("x", "float32", TOKENS, self._hidden)
        gate, up = graph.multi_op("Split", 2, self._project(x, names.gate_up(expert)), axis=1, num_outputs=2)
        if activation.limit:
            gate = graph.op("Min", gate, float(activation.limit))
            up = graph.op("Clip", up, -float(activation.limit), float(activation.limit))
        scaled = gate if activation.alpha == 1 else gate * float(activation.alpha)
        up = up + float(activation.shift) if activation.shift else up
        y = self._project(gate * graph.op("Sigmoid", scaled) * up, names.down(expert), bounded=False)
        graph.output("y", y, "float32", TOKENS, self._hidden)
        return graph

    def _project(self, x: Symbol, name: str, *, bounded: bool = True) -> Symbol:
        matrix, weight = self._read(name), self._weights[name]
        assert isinstance(matrix, Matrix)
        parts = 2 if weight.role == "gate_up" else 1
        product = multiply(x, matrix, self._dtype, parts=parts, bounded=bounded)
        if weight.biased:
            product += pad_parts(self._floats(bias_of(name))[:, None], parts, GROUP, 1).T
        return product

    def _unpadded(self, x: Symbol, matrix: str) -> Symbol:
        product = self._project(x, matrix)
        rows = self._weights[matrix].shape[0]
        return self._trunk.op("Slice", product, [0], [rows], [1]) if rows % GROUP else product

    def _activate(self, x: Symbol, activation: Activation) -> Symbol:
        if activation == "linear":
            return x
        sigmoid = self._trunk.op("Sigmoid", x)
        return sigmoid if activation == "sigmoid" else x * sigmoid

    def _normalise_residual(self, x: Symbol, gain: str) -> Symbol:
        if gain not in self._normalised:  # The router and the experts share one norm.
            self._normalised[gain] = self._rms_norm(x, gain, self._hidden)
        return self._normalised[gain]

    def _rms_norm(self, x: Symbol, gain: str, padded: int) -> Symbol:
        gains = self._floats(gain)
        # The number of channels is folded into the constants, so that the padding does not count.
        squares = self._trunk.op("ReduceSum", x * x, [-1]) + self._spec.norm_eps * len(gains)
        return x / self._trunk.op("Sqrt", squares) * pad_to(gains * np.float32(len(gains) ** 0.5), padded)

    def _floats(self, name: str) -> NDArray[np.float32]:
        return dequantise(self._read(name))
