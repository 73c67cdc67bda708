"""Baidu's ERNIE 4.5 MoE. Its RoPE pairs neighbouring channels."""

from collections.abc import Container
from typing import Annotated

from msgspec import Meta

from moeedge.model.config import Config
from moeedge.model.families._settings import (
    assemble,
    read_attention,
    read_dense_mlp,
    read_layer_count,
    read_sparse_mlp,
)
from moeedge.model.families._tensors import (
    Sources,
    converted,
    pairs_apart,
    reordered,
    sources_with_shared,
    trunk_sources,
)
from moeedge.model.fields import Count, Width
from moeedge.model.names import LayerNames, bias_of
from moeedge.model.spec import Spec


def skipped(config: Config) -> tuple[str, ...]:
    return ("model.mtp_",)


def read_spec(config: Config) -> Spec:
    config.expect("use_bias", False)
    sparse = read_sparse_mlp(
        config,
        "moe_intermediate_size",
        _shared_width(config),
        experts_key="moe_num_experts",
        top_k_key="moe_k",
        renormalise=True,
        bias="selection",
        # The model has a floor under the sum. Adding so small a number has the same effect.
        eps=config.get("moe_norm_min", Annotated[float, Meta(ge=0, le=1e-9)], 1e-12),
    )
    layers = range(read_layer_count(config))
    first, last = config.get("moe_layer_start_index", int, 1), config.get("moe_layer_end_index", int, -1)
    interval = config.get("moe_layer_interval", Count, 1)
    routed = [x for x in layers[interval - 1 :: interval] if first <= x and (x <= last or last == -1)]
    mlps = [sparse if index in routed else read_dense_mlp(config) for index in layers]
    return assemble(config, read_attention(config, theta=500_000.0), mlps, eps=1e-5, tied=True)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names, module = LayerNames(index), f"model.layers.{index}.mlp"
    sources = trunk_sources(index) | sources_with_shared(spec, index, module, _shared_width(config), stored)
    for name in (names.query, names.key):
        sources[name] = reordered(sources[name], pairs_apart(spec.attentions[0].head_dim))
    published, current = (f"{module}{gate}.moe_statics.e_score_correction_bias" for gate in ("", ".gate"))
    bias = published if published in stored else current
    return sources | {
        bias_of(names.router): converted(bias, lambda row: row[0], 1, spec.layers[index].mlp.routed)
    }


def _shared_width(config: Config) -> int:
    shared = config.get("moe_num_shared_experts", Annotated[int, Meta(ge=0, le=1024)], 2)
    return int(shared * config.get("moe_intermediate_size", Width))
