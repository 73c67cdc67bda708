"""Mixtral."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families._settings import assemble, read_attention, read_sparse_mlp
from moeedge.model.families._tensors import Sources, mlp_sources, trunk_sources
from moeedge.model.fields import Positions
from moeedge.model.spec import Spec


def read_spec(config: Config) -> Spec:
    mixer = read_attention(config, theta=1e6, window=config.get("sliding_window", Positions, None))
    return assemble(config, mixer, read_sparse_mlp(config, "intermediate_size", renormalise=True), eps=1e-5)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    layer = f"model.layers.{index}"
    module = "mlp" if f"{layer}.mlp.gate.weight" in stored else "block_sparse_moe"
    return trunk_sources(index) | mlp_sources(spec, index, f"{layer}.{module}", stored)
