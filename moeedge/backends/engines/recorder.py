"""The decoder's operations as ONNX, cut wherever the dispatcher must choose experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines import attention, recurrence
from moeedge.backends.engines.graph import Graph, Symbol
from moeedge.backends.engines.index import GROUPER, TOKENS, expert_name, trunk_name
from moeedge.backends.engines.products import multiply
from moeedge.model.mixers import Attention, Convolution, Mamba2, Recurrence
from moeedge.model.names import FINAL_NORM, LayerNames, bias_of, layer_of
from moeedge.model.operations import Activation
from moeedge.model.spec import Glu, Groups, Mlp, Spec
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
        layer = layer_of(norm) or 0
        if norm == LayerNames(layer).mixer_norm:
            x = self._normalise_residual(self._in_trunk(x, layer), norm)
        else:
            x = self._padded(self.normalise(x, norm), matrices[0])
        return [self._unpadded(x, name) for name in matrices]

    def per_head(self, x: Symbol, matrices: Sequence[str]) -> Symbol:
        heads = self._trunk.multi_op("Split", len(matrices), x, axis=1, num_outputs=len(matrices))
        return self._trunk.op("Concat", *map(partial(self._project, bounded=False), heads, matrices), axis=1)

    def attend(
        self,
        query: Symbol,
        key: Symbol,
        value: Symbol,
        mixer: Attention,
        names: LayerNames,
        latent: Symbol | None,
    ) -> Symbol:
        if mixer.qk_norm:
            query, key = self.normalise(query, names.query_norm), self.normalise(key, names.key_norm)
        query = query.reshape(0, mixer.heads, mixer.head_dim)
        key, value = key.reshape(0, mixer.kv_heads, -1), value.reshape(0, mixer.kv_heads, -1)
        sinks = self._floats(names.sinks) if mixer.sinks else None
        return attention.attend(query, key, value, latent, mixer, sinks, self._dtype)

    def convolve(
        self, x: Symbol, mixer: Convolution | Recurrence, names: LayerNames, activation: Activation
    ) -> Symbol:
        x = recurrence.convolve(x, self._floats(names.taps).reshape(mixer.taps, -1))
        return self._activate(
            x + self._floats(names.conv_bias) if isinstance(mixer, Mamba2) else x, activation
        )

    def scan(self, qkv: Symbol, rates: Symbol, mixer: Recurrence, names: LayerNames) -> Symbol:
        return recurrence.scan(qkv, rates, mixer, self._floats(names.decay))

    def normalise(self, x: Symbol, gain: str, groups: int = 1) -> Symbol:
        if x in self._branches:
            self._branches.add(x := self._rms_norm(x, self._floats(gain), self._hidden))
            return x
        gains = self._floats(gain).reshape(groups, -1)
        return self._rms_norm(x.reshape(0, -1, gains.shape[1]), gains, gains.shape[1]).reshape(0, -1)

    def gate(self, x: Symbol, by: Symbol, activation: Activation) -> Symbol:
        return x * self._activate(by, activation)

    def add_linear(self, residual: Symbol | None, x: Symbol, matrix: str) -> Symbol:
        return self._add(residual, self._project(self._padded(x, matrix), matrix, bounded=False))

    def add_normalised(
        self, residual: Symbol, branches: Sequence[Symbol], gain: str, scale: str | None
    ) -> Symbol:
        x = self._add(
            residual, self._rms_norm(sum(branches[1:], branches[0]), self._floats(gain), self._hidden)
        )
        if scale:  # The layer ends here, in the next trunk. The self-check reads this output.
            self._trunk.output("layer_output", x := x * self._floats(scale), "float32", TOKENS, self._hidden)
        return x

    def route(self, x: Symbol, mlp: Mlp, names: LayerNames) -> Mlp:
        router = mlp.router
        assert router
        x = self._normalise_residual(self._in_trunk(x, names.index), router.norm(names))
        graph, op = self._trunk, self._trunk.op
        rows = self._floats(names.router)
        rows = pad_to(rows, len(rows), self._hidden)
        scores = x @ rows[: mlp.routed].T
        if router.bias == "logit":
            scores += self._floats(bias_of(names.router))
        scores = op("Softmax", scores, axis=1) if router.score == "softmax" else op("Sigmoid", scores)
        if router.bias == "selection" or router.groups:
            keys = scores + self._floats(bias_of(names.router)) if router.bias == "selection" else scores
            keys = _in_best_groups(keys, router.groups) if router.groups else keys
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

    def add_experts(
        self, residual: Symbol | None, x: Symbol, routing: Mlp | None, mlp: Mlp, names: LayerNames
    ) -> Symbol:
        if names.is_dense:  # The next trunk has begun, and runs this MLP itself.
            x = self._normalise_residual(self._in_trunk(x, self._layer), names.mlp_norm)
            return self._add(None, self._expert(x, mlp, names, 0))
        x = self._in_trunk(x, names.index)
        self._trunk.output("next_residual", x, "float32", TOKENS, self._hidden)
        normalised = self._normalise_residual(x, names.mlp_norm)
        self._trunk.output("normalised", normalised, "float32", TOKENS, self._hidden)
        self._save(self._trunk)
        for expert in range(mlp.experts):
            graph = Graph(expert_name(names.index, expert))
            y = self._expert(graph.input("x", "float32", TOKENS, self._hidden), mlp, names, expert)
            graph.output("y", y, "float32", TOKENS, self._hidden)
            self._save(graph)

        graph = self._start_trunk(names.index + 1)
        if routing is None:
            return self._add(residual, graph.input("results", "float32", TOKENS, self._hidden))
        results = graph.input("results", "float32", "results", self._hidden)
        chosen = graph.op("Gather", results, graph.input("slots", "int32", TOKENS, mlp.active), axis=0)
        gates = graph.op("Unsqueeze", graph.input("gates", "float32", TOKENS, mlp.active), [2])
        return self._add(residual, graph.op("ReduceSum", chosen * gates, [1], keepdims=0))

    def logits(self, x: Symbol) -> Symbol:
        """Returns the coarse head's logits. The host scores the shortlist again, from `head_inputs`."""
        x, graph = self._in_trunk(x, len(self._spec.layers)), self._trunk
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
        self._layer, self._trunk = layer, Graph(trunk_name(layer))
        self._normalised: dict[str, Symbol] = {}
        self._branches: set[Symbol] = set()  # These are padded as the residual is.
        return self._trunk

    def _in_trunk(self, residual: Symbol, layer: int) -> Symbol:
        """Returns the residual in this layer's trunk. A layer with no experts has left its own trunk open."""
        if layer > self._layer:
            self._trunk.output("next_residual", residual, "float32", TOKENS, self._hidden)
            self._save(self._trunk)
            self._start_trunk(layer)
        return residual if residual.graph is self._trunk else self.embed()

    def _add(self, residual: Symbol | None, x: Symbol) -> Symbol:
        if residual:
            return self._in_trunk(residual, self._layer) + x
        self._branches.add(x)
        return x

    def _expert(self, x: Symbol, mlp: Mlp, names: LayerNames, expert: int) -> Symbol:
        hidden = _activate_expert(self._project(x, names.gate_up(expert)), mlp.activation)
        return self._project(hidden, names.down(expert), bounded=False)

    def _padded(self, x: Symbol, matrix: str) -> Symbol:
        missing = -self._weights[matrix].shape[1] % GROUP
        return self._trunk.op("Pad", x, [0, 0, 0, missing]) if missing else x

    def _project(self, x: Symbol, name: str, *, bounded: bool = True) -> Symbol:
        matrix, weight = self._read(name), self._weights[name]
        assert isinstance(matrix, Matrix)
        product = multiply(x, matrix, self._dtype, parts=weight.parts, bounded=bounded)
        if weight.biased:
            product += pad_parts(self._floats(bias_of(name))[:, None], weight.parts, GROUP, 1).T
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
            self._normalised[gain] = self._rms_norm(x, self._floats(gain), self._hidden)
        return self._normalised[gain]

    def _rms_norm(self, x: Symbol, gains: NDArray[np.float32], padded: int) -> Symbol:
        # The number of channels is folded into the constants, so that the padding does not count.
        *groups, width = gains.shape
        squares = self._trunk.op("ReduceSum", x * x, [-1]) + self._spec.norm_eps * width
        return x / self._trunk.op("Sqrt", squares) * pad_to(gains * np.float32(width**0.5), *groups, padded)

    def _floats(self, name: str) -> NDArray[np.float32]:
        return dequantise(self._read(name))


def _in_best_groups(keys: Symbol, groups: Groups) -> Symbol:
    graph, grouped = keys.graph, keys.reshape(0, groups.count, -1)
    best = graph.multi_op("TopK", 2, grouped, [groups.summed], axis=2)[0]
    kept = graph.multi_op("TopK", 2, graph.op("ReduceSum", best, [2], keepdims=0), [groups.kept], axis=1)[1]
    is_kept = graph.op("ReduceSum", graph.op("Gather", np.eye(groups.count, dtype=np.float32), kept), [1])
    return (grouped + (is_kept.transpose(0, 2, 1) - 1.0) * 1e30).reshape(0, -1)


def _activate_expert(x: Symbol, glu: Glu | None) -> Symbol:
    op = x.graph.op
    if not glu:
        return op("Relu", x) * x
    gate, up = x.graph.multi_op("Split", 2, x, axis=1, num_outputs=2)
    if glu.limit:
        gate, up = op("Min", gate, float(glu.limit)), op("Clip", up, -float(glu.limit), float(glu.limit))
    exponent = gate + gate * gate * gate * float(glu.cubic) if glu.cubic else gate
    exponent = exponent if glu.alpha == 1 else exponent * float(glu.alpha)
    return gate * op("Sigmoid", exponent) * (up + float(glu.shift) if glu.shift else up)
