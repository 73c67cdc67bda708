"""The structure of every model, once.

It branches on the spec and never on a tensor, so a back end may run it directly or record it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from moeedge.model.spec import Attention, Bank, LayerNames, Spec

Rows = TypeVar("Rows")
Routing = TypeVar("Routing")


class Operations(Protocol[Rows, Routing]):
    """What a back end supplies. `Rows` stands for one float32 vector per token; strings name weights."""

    def embed(self) -> Rows:
        """The current tokens' embeddings."""

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        """Each matrix times the normalised `x`."""

    def attend(self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames) -> Rows:
        """Causal attention over the cache and these tokens, after any biases, norms and rotary positions."""

    def add_linear(self, residual: Rows, x: Rows, matrix: str) -> Rows:
        """The residual plus the matrix times `x`."""

    def route(self, x: Rows, bank: Bank, names: LayerNames) -> Routing:
        """Each token's experts and their gates, from the normalised `x`."""

    def add_experts(self, x: Rows, routing: Routing | None, bank: Bank, names: LayerNames) -> Rows:
        """`x` plus the gated sum of its experts, which read the normalised `x`."""

    def logits(self, x: Rows) -> Rows:
        """The head times the normalised `x`."""


def run_mixer(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    layer, names = spec.layers[index], LayerNames(index)
    query, key, value = ops.linear(x, names.mixer_norm, (names.query, names.key, names.value))
    mixed = ops.attend(query, key, value, layer.mixer, names)
    return ops.add_linear(x, mixed, names.output)


def run_layer(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    layer, names = spec.layers[index], LayerNames(index)
    x = run_mixer(ops, spec, index, x)
    routing = ops.route(x, layer.bank, names) if layer.bank.router else None
    return ops.add_experts(x, routing, layer.bank, names)


def run_body(ops: Operations[Rows, Routing], spec: Spec) -> Rows:
    """Everything before `logits`, which callers ask for only where they need it."""
    x = ops.embed()
    for index in range(len(spec.layers)):
        x = run_layer(ops, spec, index, x)
    return x
