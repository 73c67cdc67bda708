"""DeepSeek-V2 and its Lite and Coder models: latent attention, and routing that may be in groups."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families._latent import latent_sources, read_latent_attention, shared_width
from moeedge.model.families._settings import (
    assemble,
    read_dense_mlp,
    read_groups,
    read_layer_count,
    read_sparse_mlp,
)
from moeedge.model.families._tensors import Sources, sources_with_shared
from moeedge.model.fields import Positive
from moeedge.model.spec import Spec


def read_spec(config: Config) -> Spec:
    config.expect("topk_method", "greedy", "group_limited_greedy")
    config.expect("norm_topk_prob", False)
    config.expect("moe_layer_freq", 1)
    config.ignore("n_group", "topk_group")
    sparse = read_sparse_mlp(
        config,
        "moe_intermediate_size",
        shared_width(config),
        experts_key="n_routed_experts",
        renormalise=False,
        scale=config.get("routed_scaling_factor", Positive, 1.0),
        groups=None
        if config.get("topk_method", str, "greedy") == "greedy"
        else read_groups(config, summed=1),
    )
    dense = config.get("first_k_dense_replace", int, 0)
    mlps = [read_dense_mlp(config) if index < dense else sparse for index in range(read_layer_count(config))]
    return assemble(config, read_latent_attention(config), mlps)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    mlp = sources_with_shared(spec, index, f"model.layers.{index}.mlp", shared_width(config), stored)
    return latent_sources(spec, index, interleaved=True) | mlp
