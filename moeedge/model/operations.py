"""What a back end supplies to the decoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

from moeedge.model.mixers import Attention, Convolution, Recurrence
from moeedge.model.names import LayerNames
from moeedge.model.spec import Mlp

Rows = TypeVar("Rows")
Routing = TypeVar("Routing")
Activation = Literal["linear", "sigmoid", "silu"]


class Operations(Protocol[Rows, Routing]):
    """`Rows` stands for one float32 vector per token; strings name weights.

    A product adds its matrix's bias. An operation may work in place on its first argument.
    """

    def embed(self) -> Rows:
        """Returns the embeddings of the current tokens."""

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        """Returns each matrix times the normalised `x`."""

    def per_head(self, x: Rows, matrices: Sequence[str]) -> Rows:
        """Multiplies each head of `x` by its own matrix."""

    def attend(
        self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames, latent: Rows | None
    ) -> Rows:
        """Applies any QK norm and RoPE, writes the KV cache, and returns causal attention over it.

        In latent attention, each score also has the product of the `latent` query and the value.
        """

    def convolve(
        self, x: Rows, mixer: Convolution | Recurrence, names: LayerNames, activation: Activation
    ) -> Rows:
        """Applies a causal convolution to each channel, and then the activation. The oldest tap is first."""

    def scan(self, qkv: Rows, rates: Rows, mixer: Recurrence, names: LayerNames) -> Rows:
        """Takes each head's matrix through the tokens, and returns what their queries read from it."""

    def normalise(self, x: Rows, gain: str, groups: int = 1) -> Rows:
        """Applies an RMS norm to each run of channels that is as long as the gain, in this many groups."""

    def gate(self, x: Rows, by: Rows, activation: Activation) -> Rows:
        """Returns `x` times the activation of `by`."""

    def add_linear(self, residual: Rows | None, x: Rows, matrix: str) -> Rows:
        """Returns the matrix times `x`, plus the residual if there is one."""

    def add_normalised(self, residual: Rows, branches: Sequence[Rows], gain: str, scale: str | None) -> Rows:
        """Adds the normalised sum of one or two branches to the residual, and applies any scale to that."""

    def route(self, x: Rows, mlp: Mlp, names: LayerNames) -> Routing:
        """Chooses each token's experts and their gates, from the normalised `x`."""

    def add_experts(
        self, residual: Rows | None, x: Rows, routing: Routing | None, mlp: Mlp, names: LayerNames
    ) -> Rows:
        """Returns the gated sum of the experts, which read the normalised `x`, plus any residual."""

    def logits(self, x: Rows) -> Rows:
        """Returns the head times the normalised `x`, under any soft cap."""


class MtpOperations(Operations[Rows, Routing], Protocol[Rows, Routing]):
    def embed_apart(self, purpose: str, scale: float) -> Rows:
        """Returns the current tokens' embeddings times the scale, in rows that nothing else uses."""
