"""The parts of a layer that mix tokens: attention, convolution and recurrence."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, field

from moeedge.model.fields import Count, Frozen, Positions, Positive, Taps, Width
from moeedge.model.names import LayerNames, StateSpec, Weight, after_norm, vector

MAX_HEAD_DIM, MAX_LATENT_ROTARY_DIM = 512, 64
UNIT_EPS = 1e-6  # The epsilon of the L2 norm on DeltaNet's queries and keys.


class RopeScaling(Frozen, frozen=True):
    """RoPE's frequencies for a longer context than the model was first trained on.

    A channel that makes under `slow` rotations in the original context is slowed by the factor, and one that
    makes over `fast` is left alone. The kind says how to blend the channels between.
    """

    kind: Literal["linear", "llama3", "yarn"]
    factor: Positive
    original_positions: Positions = 1
    slow: Positive = 1.0
    fast: Positive = 32.0
    whole_channels: bool = True
    gain: Positive = 1.0

    def __post_init__(self) -> None:
        if self.slow >= self.fast:
            raise ValueError("RoPE scaling's low frequency must be under its high one")


class Latent(Frozen, frozen=True):
    """Multi-head latent attention. A position keeps one short vector, from which each head has its own keys.

    No key is ever expanded. Each head's query goes into the latent space, and its result comes back from it.
    """

    rank: Annotated[int, Meta(ge=64, le=MAX_HEAD_DIM, multiple_of=64)]
    content_dim: Annotated[int, Meta(ge=64, le=MAX_HEAD_DIM, multiple_of=64)]  # A head's part with no RoPE.
    value_dim: Annotated[int, Meta(ge=64, le=MAX_HEAD_DIM, multiple_of=64)]
    query_rank: Width | None = None  # The queries may have a low rank too.


class Attention(Frozen, frozen=True, tag="attention", omit_defaults=True):
    heads: Count
    kv_heads: Count
    head_dim: Count
    scale: Positive
    rope_theta: Positive
    qk_norm: bool = False  # An RMS norm on each head of the queries and keys.
    row_norm: bool = False  # The same norm on all heads together.
    bias: bool = False  # On queries, keys and values.
    output_bias: bool = False
    rope_scaling: RopeScaling | None = None
    # Each head's last channels, which RoPE leaves alone.
    pass_through_dim: Annotated[int, Meta(ge=0)] = field(default=0, name="unturned")
    window: Positions | None = None  # The sliding window: a token attends to this many, itself included.
    sinks: bool = False  # A score for each head that takes part in the softmax, and has no value.
    gated: bool = False
    value_norm: bool = False  # An RMS norm on each head of the values.
    latent: Latent | None = None  # The keys are then only RoPE's channels, and the values are the latent.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key/value heads do not divide {self.heads} attention heads")
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"the head size must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}")
        if self.rotary_dim % 2 or self.rotary_dim < 0:
            raise ValueError(f"{self.rotary_dim} rotary channels do not make pairs")
        if self.latent and (self.kv_heads > 1 or self.head_dim > MAX_LATENT_ROTARY_DIM):
            raise ValueError(f"latent attention has one KV head, with up to {MAX_LATENT_ROTARY_DIM} channels")

    @property
    def gqa_group(self) -> int:
        """The number of query heads that share each key/value head."""
        return self.heads // self.kv_heads

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.pass_through_dim

    @property
    def value_dim(self) -> int:
        return self.latent.rank if self.latent else self.head_dim

    def states(self, names: LayerNames) -> dict[str, StateSpec]:
        return {
            name: StateSpec((self.kv_heads, channels), "float16", per_position=True, window=self.window)
            for name, channels in ((names.key_cache, self.head_dim), (names.value_cache, self.value_dim))
        }

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        rank = self.latent and self.latent.query_rank
        queries = {names.query_down: Weight("input", (rank, hidden))} if rank else self.queries(names, hidden)
        gate = Weight("input", (self.heads * self.head_dim, hidden), biased=self.bias)
        return (
            queries
            | {names.key: Weight("key", (self.kv_heads * self.head_dim, hidden), biased=self.bias)}
            | {names.value: Weight("value", (self.kv_heads * self.value_dim, hidden), biased=self.bias)}
            | ({names.gate: gate} if self.gated else {})
        )

    def queries(self, names: LayerNames, inputs: int) -> dict[str, Weight]:
        weights = {names.query: Weight("query", (self.heads * self.head_dim, inputs), biased=self.bias)}
        if self.latent:
            weights[names.query_content] = Weight("input", (self.heads * self.latent.content_dim, inputs))
        return weights

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        mixed = self.heads * (self.latent or self).value_dim
        weights = {names.output: Weight("output", (hidden, mixed), biased=self.output_bias)}
        if self.qk_norm or self.row_norm:
            weights[names.query_norm] = vector(self.head_dim * (self.heads if self.row_norm else 1))
            weights[names.key_norm] = vector(self.head_dim * (self.kv_heads if self.row_norm else 1))
        if self.value_norm:
            weights[names.value_norm] = vector(self.value_dim)
        if latent := self.latent:
            if latent.query_rank:
                weights |= after_norm(names.query_norm, self.queries(names, latent.query_rank))
            for matrices, shape in (
                (names.key_ups(self.heads), (latent.rank, latent.content_dim)),
                (names.value_ups(self.heads), (latent.value_dim, latent.rank)),
            ):
                weights |= dict.fromkeys(matrices, Weight("output", shape))
        return weights | ({names.sinks: vector(self.heads)} if self.sinks else {})


class Convolution(Frozen, frozen=True, tag="convolution"):
    """A short causal filter on each channel, between two gates."""

    channels: Width
    taps: Taps

    def states(self, names: LayerNames) -> dict[str, StateSpec]:
        return {names.conv_state: StateSpec((self.taps - 1, self.channels))}

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return dict.fromkeys((names.key, names.gate, names.value), Weight("input", (self.channels, hidden)))

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        output = Weight("output", (hidden, self.channels))
        return {names.output: output, names.taps: vector(self.taps * self.channels)}


class _Recurrence(Frozen, frozen=True):
    """Each head keeps a matrix from keys to values, which decays and which each token writes to."""

    key_heads: Count
    heads: Count
    key_dim: Count
    value_dim: Count
    taps: Taps

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.heads} value heads")

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    def states(self, names: LayerNames) -> dict[str, StateSpec]:
        return {
            names.conv_state: StateSpec((self.taps - 1, self.channels)),
            names.recurrent_state: StateSpec((self.heads, self.key_dim, self.value_dim)),
        }

    def _inputs(self, names: LayerNames, hidden: int, rates: int) -> dict[str, Weight]:
        return {
            names.qkv: Weight("input", (self.channels, hidden)),
            names.gate: Weight("input", (self.heads * self.value_dim, hidden)),
            names.rates: Weight("rates", (rates, hidden)),
        }

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        output = Weight("output", (hidden, self.heads * self.value_dim))
        return {names.output: output, names.taps: vector(self.taps * self.channels)}


class DeltaNet(_Recurrence, frozen=True, tag="deltanet"):
    """Gated DeltaNet. A token corrects what the matrix gives for its key. Queries and keys have length 1."""

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return self._inputs(names, hidden, 2 * self.heads)  # The rows for beta, then for decay.

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return super().others(names, hidden) | {
            names.decay: vector(2 * self.heads),  # Each head's exp(A_log), then each one's dt_bias.
            names.output_norm: vector(self.value_dim),
        }


class Mamba2(_Recurrence, frozen=True, tag="mamba2"):
    """A token adds to the matrix, by its time step. The paper calls queries C, keys B, and values x."""

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return self._inputs(names, hidden, self.heads)

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return super().others(names, hidden) | {
            names.conv_bias: vector(self.channels),
            names.decay: vector(3 * self.heads),  # As DeltaNet's, and then each head's skip connection, D.
            names.output_norm: vector(self.heads * self.value_dim),
        }


class NoMixer(Frozen, frozen=True, tag="none"):
    def states(self, names: LayerNames) -> dict[str, StateSpec]:
        return {}

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return {}

    others = inputs


Recurrence = DeltaNet | Mamba2
Mixer = Attention | Convolution | Recurrence | NoMixer
