"""The structure of every model, once.

It branches on the spec and never on a tensor, so a back end may run it directly or record it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

from moeedge.model.spec import FINAL_NORM, Attention, Convolution, DeltaNet, LayerNames, Mlp, Spec

Rows = TypeVar("Rows")
Routing = TypeVar("Routing")
Activation = Literal["linear", "sigmoid", "silu"]


class Operations(Protocol[Rows, Routing]):
    """What a back end supplies. `Rows` stands for one float32 vector per token; strings name weights.

    A product adds its matrix's bias. An operation may work in place on its first argument.
    """

    def embed(self) -> Rows:
        """Returns the embeddings of the current tokens."""

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        """Returns each matrix times the normalised `x`."""

    def attend(self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames) -> Rows:
        """Applies any per-head norms and RoPE, writes the KV cache, and returns causal attention over it."""

    def convolve(
        self, x: Rows, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> Rows:
        """Applies a causal convolution to each channel, and then the activation. The oldest tap is first."""

    def delta_rule(self, qkv: Rows, beta_decay: Rows, mixer: DeltaNet, names: LayerNames) -> Rows:
        """Applies the gated delta rule, after an L2 norm on the queries and keys."""

    def normalise(self, x: Rows, gain: str) -> Rows:
        """Applies an RMS norm to each run of channels that is as long as the gain."""

    def gate(self, x: Rows, by: Rows, activation: Activation) -> Rows:
        """Returns `x` times the activation of `by`."""

    def add_linear(self, residual: Rows, x: Rows, matrix: str) -> Rows:
        """Returns the residual plus the matrix times `x`."""

    def route(self, x: Rows, mlp: Mlp, names: LayerNames) -> Routing:
        """Chooses each token's experts and their gates, from the normalised `x`."""

    def add_experts(self, x: Rows, routing: Routing | None, mlp: Mlp, names: LayerNames) -> Rows:
        """Returns `x` plus the gated sum of its experts, which read the normalised `x`."""

    def logits(self, x: Rows) -> Rows:
        """Returns the head times the normalised `x`."""


class MtpOperations(Operations[Rows, Routing], Protocol[Rows, Routing]):
    def embed_apart(self, purpose: str, scale: float) -> Rows:
        """Returns the current tokens' embeddings times the scale, in rows that nothing else uses."""


def run_mixer(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    mixer = spec.all_layers[index].mixer
    names = LayerNames(index)
    inputs = ops.linear(x, names.mixer_norm, list(mixer.inputs(names, spec.hidden)))
    if isinstance(mixer, Attention):
        query, key, value = inputs[:3]
        if mixer.row_norm:
            query, key = ops.normalise(query, names.query_norm), ops.normalise(key, names.key_norm)
        mixed = ops.attend(query, key, value, mixer, names)
        if mixer.gated:
            mixed = ops.gate(mixed, inputs[3], "sigmoid")
    elif isinstance(mixer, Convolution):
        key, gate, value = inputs
        mixed = ops.gate(ops.convolve(ops.gate(value, key, "linear"), mixer, names, "linear"), gate, "linear")
    else:
        qkv, gate, beta_decay = inputs
        mixed = ops.delta_rule(ops.convolve(qkv, mixer, names, "silu"), beta_decay, mixer, names)
        mixed = ops.gate(ops.normalise(mixed, names.output_norm), gate, "silu")
    return ops.add_linear(x, mixed, names.output)


def run_layer(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    layer = spec.all_layers[index]
    names = LayerNames(index)
    x = run_mixer(ops, spec, index, x)
    routing = ops.route(x, layer.mlp, names) if layer.mlp.router else None
    return ops.add_experts(x, routing, layer.mlp, names)


def run_body(ops: Operations[Rows, Routing], spec: Spec) -> Rows:
    """Runs everything before `logits`, which callers ask for only where they need it."""
    x = ops.embed()
    for index in range(len(spec.layers)):
        x = run_layer(ops, spec, index, x)
    return x


def run_mtp(ops: MtpOperations[Rows, Routing], spec: Spec, hidden: Rows) -> Rows:
    """Takes the result of `run_body`, when the current tokens are those that follow its rows.

    The `logits` of what it returns are a guess at the tokens after those.
    """
    names = LayerNames(len(spec.layers))
    hidden = ops.normalise(ops.normalise(hidden, FINAL_NORM), names.hidden_norm)
    embedded = ops.normalise(ops.embed_apart("next tokens", 1.0), names.embedding_norm)
    x = ops.add_linear(ops.embed_apart("mtp residual", 0.0), hidden, names.from_hidden)
    x = run_layer(ops, spec, names.index, ops.add_linear(x, embedded, names.from_embedding))
    return ops.normalise(x, names.head_norm)
