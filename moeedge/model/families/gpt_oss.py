"""OpenAI's gpt-oss."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families._settings import (
    FULL,
    SLIDING,
    assemble,
    read_attention,
    read_mixers,
    read_sparse_mlp,
)
from moeedge.model.families._tensors import Source, Sources, TensorPart, trunk_sources, whole
from moeedge.model.fields import Positions, Positive
from moeedge.model.names import LayerNames, bias_of
from moeedge.model.spec import Glu, Spec

if TYPE_CHECKING:
    from torch import Tensor

EXPERTS_HAVE_INPUTS_FIRST = True


def read_spec(config: Config) -> Spec:
    # One of the two sections is required. Without both, transformers would assume the published model's YaRN.
    if not config.section("rope_scaling"):
        config.get("rope_parameters", dict)
    bias = config.get("attention_bias", bool, True)
    mixer = read_attention(config, theta=150_000.0, bias=bias, output_bias=bias, sinks=True)
    kinds = {FULL: mixer, SLIDING: replace(mixer, window=config.get("sliding_window", Positions, 128))}
    mixers = read_mixers(config, kinds, lambda index: FULL if index % 2 else SLIDING)
    mlp = read_sparse_mlp(config, "intermediate_size", renormalise=True, bias="logit")
    config.expect("experts_per_token", mlp.active)
    activation = Glu(
        config.get("swiglu_alpha", Positive, 1.702), config.get("swiglu_limit", Positive, 7.0), 1.0
    )
    return assemble(config, mixers, replace(mlp, bias=True, activation=activation), eps=1e-5)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names = LayerNames(index)
    mlp = spec.layers[index].mlp
    module = f"model.layers.{index}.mlp"
    sources = trunk_sources(index) | {
        names.router: whole(f"{module}.router.weight"),
        bias_of(names.router): whole(f"{module}.router.bias"),
    }
    # Matrices are stored as [inputs, outputs], and gate and up outputs alternate.
    for name, tensor, shape, convert in [
        (names.gate_up, "gate_up_proj", (spec.hidden, 2 * mlp.width), _gates_first),
        (names.down, "down_proj", (mlp.width, spec.hidden), _outputs_first),
    ]:
        for expert in range(mlp.experts):
            matrix = TensorPart(f"{module}.experts.{tensor}", expert, mlp.experts, shape, convert)
            bias = matrix._replace(tensor=f"{matrix.tensor}_bias", shape=shape[1:])
            sources |= {name(expert): Source((matrix,)), bias_of(name(expert)): Source((bias,))}
    return sources


def _outputs_first(tensor: Tensor) -> Tensor:
    return tensor.movedim(-1, 0)


def _gates_first(tensor: Tensor) -> Tensor:
    pairs: Tensor = _outputs_first(tensor).unflatten(0, (-1, 2))
    return pairs.transpose(0, 1).flatten(0, 1)
