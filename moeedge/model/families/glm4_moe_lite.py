"""GLM-4.7-Flash: latent attention, and a sigmoid router."""

from collections.abc import Container
from typing import Literal

from moeedge.model.config import Config
from moeedge.model.families._latent import latent_sources, read_latent_attention, shared_width
from moeedge.model.families._settings import assemble, read_dense_mlp, read_layer_count, read_sigmoid_mlp
from moeedge.model.families._tensors import Sources, sources_with_shared
from moeedge.model.spec import Spec


def skipped(config: Config) -> tuple[str, ...]:
    """The MTP head is stored as one more layer."""
    return (f"model.layers.{read_layer_count(config)}.",) * bool(
        config.get("num_nextn_predict_layers", int, 0)
    )


def read_spec(config: Config) -> Spec:
    _is_interleaved(config)
    sparse, layer_count = read_sigmoid_mlp(config, shared_width(config), 1.8), read_layer_count(config)
    usual = ["dense"] + ["sparse"] * (layer_count - 1)
    kinds = config.get("mlp_layer_types", list[Literal["dense", "sparse"]], usual)
    if len(kinds) != layer_count:
        config.refuse("mlp_layer_types", f"there are {layer_count} layers")
    mlps = [sparse if kind == "sparse" else read_dense_mlp(config) for kind in kinds]
    return assemble(config, read_latent_attention(config), mlps, eps=1e-5)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    mlp = sources_with_shared(spec, index, f"model.layers.{index}.mlp", shared_width(config), stored)
    return latent_sources(spec, index, interleaved=_is_interleaved(config)) | mlp


def _is_interleaved(config: Config) -> bool:
    return bool(config.get("rope_interleave", bool, True))
