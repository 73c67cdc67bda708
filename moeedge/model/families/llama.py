"""Dense Llama, and models that share its layout, such as SmolLM2."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families._common import Source, assemble, mlp_sources, read_attention, trunk_sources
from moeedge.model.spec import Bank, LayerNames, Spec, Width


def read_spec(config: Config) -> Spec:
    config.expect("mlp_bias", False)
    bank = Bank(1, config.get("intermediate_size", Width))
    return assemble(config, read_attention(config), lambda _: bank)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> dict[str, Source]:
    return trunk_sources(index) | mlp_sources(LayerNames(index), 0, f"model.layers.{index}.mlp")
