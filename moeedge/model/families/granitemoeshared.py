"""IBM Granite MoE with a shared expert."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families import granite, granitemoe
from moeedge.model.families._tensors import Sources, shared_sources
from moeedge.model.spec import Spec


def read_spec(config: Config) -> Spec:
    return granite.with_mlp(config, granitemoe.read_mlp(config, shared_width(config)))


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    gate_up, down = (f"model.layers.{index}.shared_mlp.{part}_linear.weight" for part in ("input", "output"))
    shared = shared_sources(spec, index, shared_width(config), gate_up, gate_up, down)
    return granitemoe.layer_sources(config, spec, index, stored) | granite.fold_residual(config, shared)


def shared_width(config: Config) -> int:
    return int(config.get("shared_intermediate_size", int, 0))
