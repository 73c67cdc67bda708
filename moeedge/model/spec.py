"""The shape of a model, free of any family's names."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

Width = Annotated[int, Meta(ge=1, le=1 << 17)]
Count = Annotated[int, Meta(ge=1, le=1024)]
Vocab = Annotated[int, Meta(ge=2, le=1 << 20)]
Positions = Annotated[int, Meta(ge=1, le=1 << 26)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]

MAX_LAYERS = 512
MAX_HEAD_DIM = 512

EMBEDDING, FINAL_NORM, HEAD = "embedding", "final_norm", "head"

# "table" is looked up by row, "float" is never quantised, and the rest are matrices.
Role = Literal["table", "float", "query", "key", "value", "output", "gate_up", "down"]


class Weight(NamedTuple):
    role: Role
    shape: tuple[int, ...]
    share: float = 1.0  # Of tokens that read it, if routing is even.


class Frozen(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Attention(Frozen, frozen=True, tag="attention", omit_defaults=True):
    heads: Count
    kv_heads: Count
    head_dim: Count
    scale: Positive
    rope_theta: Positive
    qk_norm: bool = False
    bias: bool = False  # On queries, keys and values.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key/value heads do not divide {self.heads} attention heads")
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"the head size must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}")

    @property
    def sharing(self) -> int:
        """Query heads for each key/value head."""
        return self.heads // self.kv_heads


class Router(Frozen, frozen=True):
    top_k: Count
    renormalise: bool
    score: Literal["softmax"] = "softmax"


class Bank(Frozen, frozen=True):
    """SwiGLU experts. A dense MLP is a bank of one, with no router."""

    experts: Count
    width: Width
    router: Router | None = None

    def __post_init__(self) -> None:
        if self.active > self.experts or (self.router is None and self.experts > 1):
            raise ValueError(f"a token cannot be routed to {self.active} of {self.experts} experts")

    @property
    def active(self) -> int:
        return self.router.top_k if self.router else 1


class Layer(Frozen, frozen=True):
    mixer: Attention
    bank: Bank


class LayerNames:
    """The names of one layer's weights."""

    def __init__(self, index: int) -> None:
        self.prefix = prefix = f"layers.{index}"
        self.mixer_norm, self.bank_norm = f"{prefix}.mixer_norm", f"{prefix}.bank_norm"
        self.query, self.key, self.value = f"{prefix}.query", f"{prefix}.key", f"{prefix}.value"
        self.query_norm, self.key_norm = f"{prefix}.query_norm", f"{prefix}.key_norm"
        self.query_bias, self.key_bias = f"{prefix}.query_bias", f"{prefix}.key_bias"
        self.value_bias = f"{prefix}.value_bias"
        self.biases = self.query_bias, self.key_bias, self.value_bias
        self.output, self.router = f"{prefix}.output", f"{prefix}.router"

    def gate_up(self, expert: int) -> str:
        """The gate's rows, then the up projection's."""
        return f"{self.prefix}.experts.{expert}.gate_up"

    def down(self, expert: int) -> str:
        return f"{self.prefix}.experts.{expert}.down"


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


class Spec(Frozen, frozen=True):
    vocab: Vocab
    hidden: Width
    max_positions: Positions
    norm_eps: Positive
    tied_head: bool
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    embedding_scale: Positive = 1.0
    logit_scale: Positive = 1.0

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied_head else HEAD

    @property
    def cached_per_position(self) -> int:
        return sum(2 * layer.mixer.kv_heads * layer.mixer.head_dim for layer in self.layers)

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
        """Matrices are [outputs, inputs]."""
        names, mixer, bank = LayerNames(index), self.layers[index].mixer, self.layers[index].bank
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        weights = {
            names.mixer_norm: Weight("float", (self.hidden,)),
            names.query: Weight("query", (queries, self.hidden)),
            names.key: Weight("key", (keys, self.hidden)),
            names.value: Weight("value", (keys, self.hidden)),
            names.output: Weight("output", (self.hidden, queries)),
            names.bank_norm: Weight("float", (self.hidden,)),
        }
        if mixer.qk_norm:
            weights[names.query_norm] = weights[names.key_norm] = Weight("float", (mixer.head_dim,))
        if mixer.bias:
            for name, width in zip(names.biases, (queries, keys, keys), strict=True):
                weights[name] = Weight("float", (width,))
        if bank.router:
            weights[names.router] = Weight("float", (bank.experts, self.hidden))
        share = bank.active / bank.experts
        for expert in range(bank.experts):
            weights[names.gate_up(expert)] = Weight("gate_up", (2 * bank.width, self.hidden), share)
            weights[names.down(expert)] = Weight("down", (self.hidden, bank.width), share)
        return weights
