"""Qwen3-Next. It differs from Qwen3.5 in how it stores DeltaNet's inputs, and in one setting."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families import qwen3_5_moe_text as successor
from moeedge.model.families._tensors import Source, Sources
from moeedge.model.mixers import DeltaNet
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec

OUTER_SOURCES, read_mtp = successor.OUTER_SOURCES, successor.read_mtp


def read_spec(config: Config) -> Spec:
    return successor.read_spec(config, renormalise=config.get("norm_topk_prob", bool, True))


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names = LayerNames(index)
    mixer = spec.layers[index].mixer
    sources = successor.layer_sources(config, spec, index, stored)
    if not isinstance(mixer, DeltaNet):
        return sources
    module = f"model.layers.{index}.linear_attn"
    values_per_key = mixer.heads // mixer.key_heads
    sizes = [mixer.key_dim] * 2 + [values_per_key * mixer.value_dim] * 2
    *qkv, gate = successor.split_by_head(f"{module}.in_proj_qkvz.weight", mixer.key_heads, sizes, spec.hidden)
    rates = successor.split_by_head(
        f"{module}.in_proj_ba.weight", mixer.key_heads, [values_per_key] * 2, spec.hidden
    )
    return sources | {
        names.qkv: Source(tuple(qkv)),
        names.gate: Source((gate,)),
        names.rates: Source(tuple(rates)),
    }
