"""Qwen1.5 MoE and Qwen2 MoE, which have a shared expert with a gate of its own."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families._settings import (
    assemble,
    read_attention,
    read_qwen_mixers,
    read_qwen_mlps,
    read_sparse_mlp,
)
from moeedge.model.families._tensors import Source, Sources, TensorPart, shared_sources, usual_sources
from moeedge.model.fields import Width
from moeedge.model.names import LayerNames
from moeedge.model.spec import Mlp, Spec

_SHARED_WIDTH = "shared_expert_intermediate_size"


def read_spec(config: Config) -> Spec:
    mixer = read_attention(config, bias=config.get("qkv_bias", bool, True))
    mixers = read_qwen_mixers(
        config, mixer, slides=lambda index, max_window_layers: index < max_window_layers and index % 2 == 0
    )
    return assemble(config, mixers, read_mlps(config, renormalise=config.get("norm_topk_prob", bool, False)))


def read_mlps(config: Config, *, renormalise: bool) -> list[Mlp]:
    shared = config.get(_SHARED_WIDTH, Width)
    sparse = read_sparse_mlp(
        config, "moe_intermediate_size", shared, renormalise=renormalise, shared_gate=True
    )
    return read_qwen_mlps(config, sparse)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    sources = usual_sources(config, spec, index, stored)
    mlp = spec.layers[index].mlp
    if mlp.router:
        module = f"model.layers.{index}.mlp"
        tensors = (f"{module}.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down"))
        sources |= shared_sources(spec, index, config.get(_SHARED_WIDTH, Width), *tensors)
        router = TensorPart(f"{module}.gate.weight", shape=(mlp.routed, spec.hidden))
        gate = TensorPart(f"{module}.shared_expert_gate.weight", shape=(1, spec.hidden))
        sources[LayerNames(index).router] = Source((router, gate))
    return sources
