"""The shape of a model, free of any family's names."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, field

from moeedge.model.fields import Count, Frozen, Positions, Positive, Vocab, Width
from moeedge.model.mixers import Attention, Mixer, NoMixer
from moeedge.model.names import EMBEDDING, FINAL_NORM, HEAD, LayerNames, Weight, after_norm, bias_of, vector

MAX_LAYERS, MAX_EXPERTS = 512, 1 << 16


class Groups(Frozen, frozen=True):
    """The routed experts form equal groups, and a token may use only those of its best few groups."""

    count: Count
    kept: Count
    summed: Literal[1, 2]  # A group's score is the sum of its best one or two.


class Router(Frozen, frozen=True, omit_defaults=True):
    top_k: Count
    renormalise: bool
    score: Literal["softmax", "sigmoid"] = "softmax"
    bias: Literal["logit", "selection"] | None = None  # "selection" affects the choice but not the gates.
    scale: Positive = 1.0
    eps: Annotated[float, Meta(ge=0, le=1)] = 0.0  # Added to the sum that renormalises.
    shared: Annotated[int, Meta(ge=0)] = 0  # This many experts come last, and take every token.
    shared_gate: bool = False  # The router has one more row, whose sigmoid gates them.
    own_norm: bool = False  # Otherwise it shares the experts' norm.
    groups: Groups | None = None

    def norm(self, names: LayerNames) -> str:
        return names.router_norm if self.own_norm else names.mlp_norm


class Glu(Frozen, frozen=True):
    """gate * sigmoid(alpha * (gate + cubic * gate ** 3)) * (up + shift). Gate and up are first clamped."""

    alpha: Positive = field(default=1.0, name="sharpness")
    limit: Positive | None = None
    shift: float = 0.0
    cubic: float = 0.0


SILU, GELU = Glu(), Glu(2 * (2 / math.pi) ** 0.5, cubic=0.044715)  # This is GELU's usual approximation.


class Mlp(Frozen, frozen=True, omit_defaults=True):
    """A layer's experts, if it has any. A dense MLP has one expert and no router."""

    experts: Annotated[int, Meta(ge=0, le=1024)]
    width: Width
    router: Router | None = None
    bias: bool = False
    activation: Glu | None = SILU  # With None, an expert has no gate, and squares the ReLU of its up rows.

    def __post_init__(self) -> None:
        if self.active > self.experts or (self.router is None and self.experts > 1):
            raise ValueError(f"a token cannot be routed to {self.active} of {self.experts} experts")
        if self.router and (groups := self.router.groups):
            size, rest = divmod(self.routed, groups.count)
            if rest or size < groups.summed or not self.top_k <= size * groups.kept <= self.routed:
                raise ValueError(f"{groups.kept} of {groups.count} groups do not suit {self.routed} experts")

    @property
    def parts(self) -> int:
        """The parts of an expert's first matrix."""
        return 2 if self.activation else 1

    @property
    def active(self) -> int:
        return self.router.top_k + self.router.shared if self.router else self.experts

    @property
    def top_k(self) -> int:
        return self.router.top_k if self.router else 0

    @property
    def routed(self) -> int:
        return self.experts - self.router.shared if self.router else 0

    def weights(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        router = self.router
        if router:
            scores = Weight("float", (self.routed + router.shared_gate, hidden))
            weights |= after_norm(router.norm(names), {names.router: scores})
            if router.bias:
                weights[bias_of(names.router)] = vector(self.routed)
        first = Weight(
            "gate_up", (self.parts * self.width, hidden), 1.0, self.bias, names.mlp_norm, self.parts
        )
        for expert in range(self.experts):
            share = router.top_k / self.routed if router and expert < self.routed else 1.0
            weights[names.gate_up(expert)] = first._replace(share=share)
            weights[names.down(expert)] = Weight("down", (hidden, self.width), share, self.bias)
        return weights


NO_MLP = Mlp(0, 1)


class Layer(Frozen, frozen=True, omit_defaults=True):
    mixer: Mixer
    mlp: Mlp = field(name="bank")
    post_norms: bool = False  # Each result is normalised before it is added, and the layer's sum is scaled.
    dense: Mlp | None = None  # It runs beside the experts, and the results of both are normalised and added.

    def __post_init__(self) -> None:
        if self.post_norms and not (self.has_mixer and self.mlp.experts):
            raise ValueError("a layer with post-norms needs both a mixer and an MLP")
        if self.dense and not (self.post_norms and self.mlp.router and self.dense.experts == 1):
            raise ValueError("a second MLP must be dense, beside experts, in a layer with post-norms")

    @property
    def has_mixer(self) -> bool:
        return not isinstance(self.mixer, NoMixer)

    def weights(self, names: LayerNames, hidden: int) -> dict[str, Weight]:
        """Matrices are [outputs, inputs]. Bundles keep this order."""
        weights = after_norm(names.mixer_norm, self.mixer.inputs(names, hidden))
        if others := self.mixer.others(names, hidden):
            weights[names.output] = others.pop(names.output)
        weights |= dict.fromkeys([names.mlp_norm] if self.mlp.experts else [], vector(hidden)) | others
        if self.post_norms:
            weights |= dict.fromkeys((names.post_mixer_norm, names.post_mlp_norm), vector(hidden))
            weights[names.layer_scale] = vector(1)
        if self.dense:
            norms = names.branch_norm, names.dense.branch_norm, names.dense.mlp_norm
            weights |= dict.fromkeys(norms, vector(hidden)) | self.dense.weights(names.dense, hidden)
        return weights | self.mlp.weights(names, hidden)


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
    logit_cap: Positive | None = None  # The soft cap: logits become cap * tanh(logits / cap).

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
        return dict(_layer_weights(self.all_layers[index], index, self.hidden, index == len(self.layers)))


@lru_cache(maxsize=MAX_LAYERS)  # Planning and loading ask for every layer's weights many times.
def _layer_weights(layer: Layer, index: int, hidden: int, is_mtp: bool) -> dict[str, Weight]:
    names = LayerNames(index)
    weights = layer.weights(names, hidden)
    if is_mtp:
        weights = {name: each._replace(share=0.0) for name, each in (names.mtp(hidden) | weights).items()}
    biased = {name: weight for name, weight in weights.items() if weight.biased}
    return weights | {bias_of(name): Weight("float", w.shape[:1], w.share) for name, w in biased.items()}
