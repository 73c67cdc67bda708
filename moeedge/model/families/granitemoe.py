"""IBM Granite 3 MoE."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families import granite
from moeedge.model.families._common import (
    Source,
    assemble,
    fused_sources,
    trunk_sources,
    whole,
)
from moeedge.model.spec import Bank, Count, LayerNames, Router, Spec, Width


def read_spec(config: Config) -> Spec:
    # Granite takes the softmax after the top-k, which equals renormalising.
    router = Router(config.get("num_experts_per_tok", Count), renormalise=True)
    bank = Bank(config.get("num_local_experts", Count), config.get("intermediate_size", Width), router)
    return assemble(config, granite.read_mixer(config), lambda _: bank, **granite.read_multipliers(config))


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> dict[str, Source]:
    names, moe = LayerNames(index), f"model.layers.{index}.block_sparse_moe"
    if f"{moe}.experts.gate_up_proj" in stored:  # transformers 5's own names
        router, gate_up, down = "router.weight", "experts.gate_up_proj", "experts.down_proj"
    else:
        router, gate_up, down = "router.layer.weight", "input_linear.weight", "output_linear.weight"
    residual_scale = granite.residual_scale(config)
    return (
        trunk_sources(index, residual_scale)
        | {names.router: whole(f"{moe}.{router}")}
        | fused_sources(names, spec.layers[index].bank, f"{moe}.{gate_up}", f"{moe}.{down}", residual_scale)
    )
