"""Where each weight comes from in a checkpoint, and the tensor names that families share."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from moeedge.model.config import Config
from moeedge.model.names import EMBEDDING, FINAL_NORM, HEAD, LayerNames, bias_of
from moeedge.model.spec import Mlp, Spec

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING_TENSOR, HEAD_TENSOR = "model.embed_tokens.weight", "lm_head.weight"


class TensorPart(NamedTuple):
    """A checkpoint's tensor, or one expert's slice of a tensor that stacks experts along its first axis."""

    tensor: str
    expert: int | None = None
    stacked: int = 0  # The number of experts in the stack.
    shape: tuple[int, ...] | None = None  # The stored shape. None means an even share of the weight's rows.
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


class Source(NamedTuple):
    """A weight is its parts, joined along the rows, times the multiplier."""

    parts: tuple[TensorPart, ...]
    multiplier: float = 1.0
    factor: TensorPart | None = None  # One more multiplier, which the checkpoint stores.


Sources = dict[str, Source]
Shapes = Mapping[str, tuple[int, ...]]


def whole(*tensors: str) -> Source:
    return Source(tuple(map(TensorPart, tensors)))


def converted(tensor: str, convert: Callable[[Tensor], Tensor], *shape: int) -> Source:
    return Source((TensorPart(tensor, shape=shape or None, convert=convert),))


def reordered(source: Source, order: Sequence[int]) -> Source:
    """Puts the channels of each head of one tensor in this order."""

    def convert(tensor: Tensor) -> Tensor:
        heads: Tensor = tensor.unflatten(0, (-1, len(order)))
        return heads[:, list(order)].flatten(0, 1)

    return converted(source.parts[0].tensor, convert)


def pairs_apart(channels: int) -> list[int]:
    """RoPE pairs channel i with i + channels / 2. This order suits a model that pairs neighbours."""
    return [*range(0, channels, 2), *range(1, channels, 2)]


def conv1d_source(tensor: str, channels: int, taps: int) -> Source:
    return converted(tensor, lambda filters: filters[:, 0].T.flatten(), channels, 1, taps)


OUTER_SOURCES = {
    EMBEDDING: whole(EMBEDDING_TENSOR),
    FINAL_NORM: whole("model.norm.weight"),
    HEAD: whole(HEAD_TENSOR),
}


def trunk_sources(index: int) -> Sources:
    """Returns the sources of a layer's norms and attention. A source that the spec lacks is never read."""
    names, layer = LayerNames(index), f"model.layers.{index}"
    sources = {
        names.mixer_norm: whole(f"{layer}.input_layernorm.weight"),
        names.query_norm: whole(f"{layer}.self_attn.q_norm.weight"),
        names.key_norm: whole(f"{layer}.self_attn.k_norm.weight"),
        names.sinks: whole(f"{layer}.self_attn.sinks"),
        names.mlp_norm: whole(f"{layer}.post_attention_layernorm.weight"),
    }
    for name, letter in zip((names.query, names.key, names.value, names.output), "qkvo", strict=True):
        sources[name] = whole(f"{layer}.self_attn.{letter}_proj.weight")
        sources[bias_of(name)] = whole(f"{layer}.self_attn.{letter}_proj.bias")
    return sources


def expert_sources(names: LayerNames, mlp: Mlp, expert: int, module: str, stored: Container[str]) -> Sources:
    *first, down = (
        ("w1", "w3", "w2") if f"{module}.w1.weight" in stored else ("gate_proj", "up_proj", "down_proj")
    )
    return {
        names.gate_up(expert): whole(*(f"{module}.{part}.weight" for part in first[-mlp.parts :])),
        names.down(expert): whole(f"{module}.{down}.weight"),
    }


def fused_sources(names: LayerNames, mlp: Mlp, gate_up: str, down: str) -> Sources:
    """Returns the sources of experts that are stacked in two 3-D tensors."""
    return {
        name(expert): Source((TensorPart(tensor, expert, mlp.routed),))
        for expert in range(mlp.routed)
        for name, tensor in ((names.gate_up, gate_up), (names.down, down))
    }


def mlp_sources(spec: Spec, index: int, module: str, stored: Container[str]) -> Sources:
    """Returns the sources of a dense MLP, or of a router and its experts, which may be fused or separate."""
    names = LayerNames(index)
    mlp = spec.layers[index].mlp
    if mlp.router is None:
        return expert_sources(names, mlp, 0, module, stored)
    sources = {names.router: whole(f"{module}.gate.weight")}
    if (fused := f"{module}.experts.{'gate_' * (mlp.parts - 1)}up_proj") in stored:
        return sources | fused_sources(names, mlp, fused, f"{module}.experts.down_proj")
    for expert in range(mlp.routed):
        sources |= expert_sources(names, mlp, expert, f"{module}.experts.{expert}", stored)
    return sources


def shared_sources(spec: Spec, index: int, width: int, gate: str, up: str, down: str) -> Sources:
    """Cuts a shared expert into pieces as wide as the routed experts, and returns their sources.

    If `gate` and `up` name the same tensor, it holds the gate's rows and then the up projection's.
    """
    names = LayerNames(index)
    mlp = spec.layers[index].mlp
    rows, up_at = (2 * width, width) if gate == up else (width, 0)
    sources = {}

    def piece(tensor: Tensor, first: int, start: int, axis: int = 0) -> Tensor:
        taken = tensor.movedim(axis, 0)[first : first + width][start : start + mlp.width]
        padded = tensor.new_zeros(mlp.width, spec.hidden)
        padded[: len(taken)] = taken
        return padded.movedim(0, axis)

    for expert, start in enumerate(range(0, width, mlp.width), mlp.routed):
        halves = (
            TensorPart(tensor, shape=(rows, spec.hidden), convert=partial(piece, first=first, start=start))
            for tensor, first in ((gate, 0), (up, up_at))[-mlp.parts :]
        )
        sources[names.gate_up(expert)] = Source(tuple(halves))
        sources[names.down(expert)] = converted(
            down, partial(piece, first=0, start=start, axis=1), spec.hidden, width
        )
    return sources


def sources_with_shared(spec: Spec, index: int, module: str, width: int, stored: Container[str]) -> Sources:
    """Also returns those of a router's selection bias, and of a shared expert, under DeepSeek's names."""
    sources = mlp_sources(spec, index, module, stored)
    if not spec.layers[index].mlp.router:
        return sources
    tensors = (f"{module}.shared_experts.{part}_proj.weight" for part in ("gate", "up", "down"))
    sources[bias_of(LayerNames(index).router)] = whole(f"{module}.gate.e_score_correction_bias")
    return sources | shared_sources(spec, index, width, *tensors)


def usual_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    return trunk_sources(index) | mlp_sources(spec, index, f"model.layers.{index}.mlp", stored)
