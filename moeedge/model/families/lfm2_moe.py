"""Liquid's LFM2 MoE: mostly short convolutions, and a sigmoid router."""

from collections.abc import Container
from operator import itemgetter

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families._settings import (
    FULL,
    assemble,
    read_attention,
    read_dense_mlp,
    read_mixers,
    read_sparse_mlp,
)
from moeedge.model.families._tensors import (
    Sources,
    conv1d_source,
    converted,
    mlp_sources,
    trunk_sources,
    whole,
)
from moeedge.model.fields import Positive, Taps, Width
from moeedge.model.mixers import Convolution, Mixer
from moeedge.model.names import FINAL_NORM, LayerNames, bias_of
from moeedge.model.spec import Spec

OUTER_SOURCES = {FINAL_NORM: whole("model.embedding_norm.weight")}


def read_spec(config: Config) -> Spec:
    config.expect("conv_bias", False)
    kinds: dict[str, Mixer] = {
        FULL: read_attention(config, theta=1e6, qk_norm=True),
        "conv": Convolution(config.get("hidden_size", Width), config.get("conv_L_cache", Taps, 3)),
    }
    sparse = read_sparse_mlp(
        config,
        "moe_intermediate_size",
        renormalise=config.get("norm_topk_prob", bool, True),
        score="sigmoid",
        bias="selection" if config.get("use_expert_bias", bool, True) else None,
        scale=config.get("routed_scaling_factor", Positive, 1.0),
        eps=1e-6,
    )
    mixers = read_mixers(config, kinds)
    dense = config.get("num_dense_layers", int, 2)
    mlps = [read_dense_mlp(config) if index < dense else sparse for index in range(len(mixers))]
    spec = assemble(config, mixers, mlps, tied=True)
    # This family has its own keys for these two settings, and they override the usual ones.
    eps = config.get("norm_eps", Positive, 1e-5)
    tied = config.get("tie_embedding", bool, spec.tied_head)
    return replace(spec, norm_eps=eps, tied_head=tied)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names = LayerNames(index)
    layer = f"model.layers.{index}"
    mixer = spec.layers[index].mixer
    sources = trunk_sources(index) | {
        names.mixer_norm: whole(f"{layer}.operator_norm.weight"),
        names.query_norm: whole(f"{layer}.self_attn.q_layernorm.weight"),
        names.key_norm: whole(f"{layer}.self_attn.k_layernorm.weight"),
        names.output: whole(f"{layer}.self_attn.out_proj.weight"),
        names.mlp_norm: whole(f"{layer}.ffn_norm.weight"),
        bias_of(names.router): whole(f"{layer}.feed_forward.expert_bias"),
    }
    if isinstance(mixer, Convolution):
        for third, name in enumerate((names.key, names.gate, names.value)):
            rows = itemgetter(slice(third * spec.hidden, (third + 1) * spec.hidden))
            sources[name] = converted(f"{layer}.conv.in_proj.weight", rows, 3 * spec.hidden, spec.hidden)
        sources[names.taps] = conv1d_source(f"{layer}.conv.conv.weight", mixer.channels, mixer.taps)
        sources[names.output] = whole(f"{layer}.conv.out_proj.weight")
    return sources | mlp_sources(spec, index, f"{layer}.feed_forward", stored)
