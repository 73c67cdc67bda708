"""The shape of a model, free of any family's names."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

Width = Annotated[int, Meta(ge=1, le=1 << 17)]
Count = Annotated[int, Meta(ge=1, le=1024)]
Vocab = Annotated[int, Meta(ge=2, le=1 << 20)]
Positions = Annotated[int, Meta(ge=1, le=1 << 26)]
Taps = Annotated[int, Meta(ge=2, le=8)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]

MAX_LAYERS, MAX_EXPERTS = 512, 1 << 16
MAX_HEAD_DIM = 512
UNIT_EPS = 1e-6  # The epsilon of the L2 norm on DeltaNet's queries and keys.

EMBEDDING, FINAL_NORM, HEAD = "embedding", "final_norm", "head"

# "table" is looked up by row, "float" is never quantised, and the rest are matrices.
Role = Literal["table", "float", "query", "key", "value", "input", "rates", "output", "gate_up", "down"]


class Weight(NamedTuple):
    role: Role
    shape: tuple[int, ...]
    share: float = 1.0  # The share of tokens that read it, if routing is even.
    biased: bool = False  # A matrix with a bias, whose name is given by `bias_of`.


class StateSpec(NamedTuple):
    """A tensor that a mixer keeps for each sequence."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    per_position: bool = False  # It is a KV cache, which has this [heads, channels] for every position.
    # In a KV cache, the most positions that a token reads. In any other state, how far it can go back.
    window: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def vector(length: int) -> Weight:
    return Weight("float", (length,))


def bias_of(name: str) -> str:
    return f"{name}_bias"


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


class LayerNames:
    """The names of one layer's weights and states. Its mixer and its MLP say which of them it has.

    The strings are part of the stored formats, so some differ from the attributes' names.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.prefix = prefix = f"layers.{index}"
        self.mixer_norm, self.mlp_norm = f"{prefix}.mixer_norm", f"{prefix}.bank_norm"
        self.query, self.key, self.value = f"{prefix}.query", f"{prefix}.key", f"{prefix}.value"
        self.query_norm, self.key_norm = f"{prefix}.query_norm", f"{prefix}.key_norm"
        self.gate = f"{prefix}.gate"
        self.sinks = f"{prefix}.sinks"
        self.taps = f"{prefix}.taps"
        self.qkv = f"{prefix}.joint"
        self.beta_decay, self.decay = f"{prefix}.rates", f"{prefix}.decay"
        self.output, self.output_norm = f"{prefix}.output", f"{prefix}.output_norm"
        self.router = f"{prefix}.router"
        self.key_cache, self.value_cache = f"{prefix}.key cache", f"{prefix}.value cache"
        self.conv_state, self.recurrent_state = f"{prefix}.conv state", f"{prefix}.recurrent state"
        self.embedding_norm, self.from_embedding = f"{prefix}.embedding_norm", f"{prefix}.from_embedding"
        self.hidden_norm, self.from_hidden = f"{prefix}.hidden_norm", f"{prefix}.from_hidden"
        self.head_norm = f"{prefix}.head_norm"

    def mtp(self, hidden: int) -> dict[str, Weight]:
        """What an MTP head has besides its layer."""
        norms = dict.fromkeys((self.embedding_norm, self.hidden_norm, self.head_norm), vector(hidden))
        return norms | dict.fromkeys(
            (self.from_embedding, self.from_hidden), Weight("output", (hidden, hidden))
        )

    def gate_up(self, expert: int) -> str:
        """This matrix has the gate's rows, and then the up projection's."""
        return f"{self.prefix}.experts.{expert}.gate_up"

    def down(self, expert: int) -> str:
        return f"{self.prefix}.experts.{expert}.down"


class Frozen(Struct, frozen=True, forbid_unknown_fields=True):
    pass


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

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key/value heads do not divide {self.heads} attention heads")
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"the head size must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}")
        if self.rotary_dim % 2 or self.rotary_dim < 2:
            raise ValueError(f"{self.rotary_dim} rotary channels do not make pairs")

    @property
    def gqa_group(self) -> int:
        """The number of query heads that share each key/value head."""
        return self.heads // self.kv_heads

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.pass_through_dim

    def states(self, names: LayerNames) -> dict[str, StateSpec]:
        cache = StateSpec((self.kv_heads, self.head_dim), "float16", per_position=True, window=self.window)
        return {names.key_cache: cache, names.value_cache: cache}

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            names.query: Weight("query", (queries, hidden), biased=self.bias),
            names.key: Weight("key", (keys, hidden), biased=self.bias),
            names.value: Weight("value", (keys, hidden), biased=self.bias),
        } | ({names.gate: Weight("input", (queries, hidden), biased=self.bias)} if self.gated else {})

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        weights = {
            names.output: Weight("output", (hidden, self.heads * self.head_dim), biased=self.output_bias)
        }
        if self.qk_norm or self.row_norm:
            weights[names.query_norm] = vector(self.head_dim * (self.heads if self.row_norm else 1))
            weights[names.key_norm] = vector(self.head_dim * (self.kv_heads if self.row_norm else 1))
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


class DeltaNet(Frozen, frozen=True, tag="deltanet"):
    """Gated DeltaNet. Each head keeps a matrix from keys to values, which decays and which tokens correct."""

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

    def inputs(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return {
            names.qkv: Weight("input", (self.channels, hidden)),
            names.gate: Weight("input", (self.heads * self.value_dim, hidden)),
            names.beta_decay: Weight("rates", (2 * self.heads, hidden)),  # The rows for beta, then for decay.
        }

    def others(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        return {
            names.output: Weight("output", (hidden, self.heads * self.value_dim)),
            names.taps: vector(self.taps * self.channels),
            names.decay: vector(2 * self.heads),  # Each head's exp(A_log), then each one's dt_bias.
            names.output_norm: vector(self.value_dim),
        }


Mixer = Attention | Convolution | DeltaNet


class Router(Frozen, frozen=True, omit_defaults=True):
    top_k: Count
    renormalise: bool
    score: Literal["softmax", "sigmoid"] = "softmax"
    bias: Literal["logit", "selection"] | None = None  # "selection" affects the choice but not the gates.
    scale: Positive = 1.0
    eps: Annotated[float, Meta(ge=0, le=1)] = 0.0  # Added to the sum that renormalises.
    shared: Annotated[int, Meta(ge=0)] = 0  # This many experts come last, and take every token.
    shared_gate: bool = False  # The router has one more row, whose sigmoid gates them.


class SwiGlu(Frozen, frozen=True):
    """gate * sigmoid(alpha * gate) * (up + shift), with gate and up first clamped to the limit."""

    alpha: Positive = field(default=1.0, name="sharpness")
    limit: Positive | None = None
    shift: float = 0.0


class Mlp(Frozen, frozen=True, omit_defaults=True):
    """A layer's gated experts. A dense MLP has one expert and no router."""

    experts: Count
    width: Width
    router: Router | None = None
    bias: bool = False
    activation: SwiGlu = SwiGlu()

    def __post_init__(self) -> None:
        if self.active > self.experts or (self.router is None and self.experts > 1):
            raise ValueError(f"a token cannot be routed to {self.active} of {self.experts} experts")

    @property
    def active(self) -> int:
        return self.router.top_k + self.router.shared if self.router else 1

    @property
    def top_k(self) -> int:
        return self.router.top_k if self.router else 0

    @property
    def routed(self) -> int:
        return self.experts - self.router.shared if self.router else 0

    def weights(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        weights = {}
        router = self.router
        if router:
            weights[names.router] = Weight("float", (self.routed + router.shared_gate, hidden))
            if router.bias:
                weights[bias_of(names.router)] = vector(self.routed)
        for expert in range(self.experts):
            share = router.top_k / self.routed if router and expert < self.routed else 1.0
            weights[names.gate_up(expert)] = Weight("gate_up", (2 * self.width, hidden), share, self.bias)
            weights[names.down(expert)] = Weight("down", (hidden, self.width), share, self.bias)
        return weights


class Layer(Frozen, frozen=True):
    mixer: Mixer
    mlp: Mlp = field(name="bank")


class Spec(Frozen, frozen=True):
    vocab: Vocab
    hidden: Width
    max_positions: Positions
    norm_eps: Positive
    tied_head: bool
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    embedding_scale: Positive = 1.0
    logit_scale: Positive = 1.0
    mtp: Layer | None = None  # A head for multi-token prediction. It only makes drafts, and is numbered last.

    def __post_init__(self) -> None:
        if (experts := sum(layer.mlp.experts for layer in self.layers)) > MAX_EXPERTS:
            raise ValueError(f"{experts:,} experts in all are over the limit of {MAX_EXPERTS:,}")

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied_head else HEAD

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return (*self.layers, self.mtp) if self.mtp else self.layers

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def outer_weights(self) -> dict[str, Weight]:
        table = Weight("table", (self.vocab, self.hidden))
        return {EMBEDDING: table, self.head: table, FINAL_NORM: Weight("float", (self.hidden,))}

    def weights(self) -> dict[str, Weight]:
        weights = self.outer_weights()
        for index in range(len(self.layers)):
            weights |= self.layer_weights(index)
        return weights

    def mixer_matrices(self, index: int) -> list[str]:
        weights = self.layer_weights(index)
        return [name for name, weight in weights.items() if weight.role not in ("float", "gate_up", "down")]

    def layer_weights(self, index: int) -> dict[str, Weight]:
        """Matrices are [outputs, inputs]. Bundles keep this order."""
        names = LayerNames(index)
        layer = self.all_layers[index]
        hidden = self.hidden
        others = layer.mixer.others(names, hidden)
        weights = (
            {names.mixer_norm: vector(hidden)}
            | layer.mixer.inputs(names, hidden)
            | {names.output: others.pop(names.output), names.mlp_norm: vector(hidden)}
            | others
            | layer.mlp.weights(names, hidden)
        )
        if index == len(self.layers):
            weights = {name: each._replace(share=0.0) for name, each in (names.mtp(hidden) | weights).items()}
        biased = {name: weight for name, weight in weights.items() if weight.biased}
        return weights | {
            bias_of(name): w._replace(role="float", shape=w.shape[:1], biased=False)
            for name, w in biased.items()
        }
