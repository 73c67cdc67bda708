"""IBM Granite 3 MoE."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families import granite
from moeedge.model.families._settings import read_sparse_mlp
from moeedge.model.families._tensors import Sources, fused_sources, trunk_sources, whole
from moeedge.model.names import LayerNames
from moeedge.model.spec import Mlp, Spec


def read_spec(config: Config) -> Spec:
    return granite.with_mlp(config, read_mlp(config))


def read_mlp(config: Config, shared_width: int = 0) -> Mlp:
    # Granite takes the softmax after the top-k, which equals renormalising.
    return read_sparse_mlp(config, "intermediate_size", shared_width, renormalise=True)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names = LayerNames(index)
    moe = f"model.layers.{index}.block_sparse_moe"
    if f"{moe}.experts.gate_up_proj" in stored:  # transformers 5 saves these names.
        router, gate_up, down = "router.weight", "experts.gate_up_proj", "experts.down_proj"
    else:
        router, gate_up, down = "router.layer.weight", "input_linear.weight", "output_linear.weight"
    experts = fused_sources(names, spec.layers[index].mlp, f"{moe}.{gate_up}", f"{moe}.{down}")
    return granite.fold_residual(
        config, trunk_sources(index) | {names.router: whole(f"{moe}.{router}")} | experts
    )
