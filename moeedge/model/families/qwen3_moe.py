"""Qwen3 MoE, such as Qwen3-30B-A3B."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families._common import (
    Source,
    assemble,
    dense_sources,
    expect_full_attention,
    expert_sources,
    read_attention,
    trunk_sources,
    whole,
)
from moeedge.model.spec import Bank, Count, LayerNames, Router, Spec, Width


def read_spec(config: Config) -> Spec:
    expect_full_attention(config)
    config.expect("shared_expert_intermediate_size", 0)
    experts = config.get("num_local_experts", Count, None) or config.get("num_experts", Count)
    config.expect("num_experts", experts)
    router = Router(config.get("num_experts_per_tok", Count), config.get("norm_topk_prob", bool, False))
    sparse = Bank(experts, config.get("moe_intermediate_size", Width), router)
    step = config.get("decoder_sparse_step", Count, 1)
    dense_layers = config.get("mlp_only_layers", set[int], set())

    def bank_at(index: int) -> Bank:
        if index in dense_layers or (index + 1) % step:
            return Bank(1, config.get("intermediate_size", Width))
        return sparse

    return assemble(config, read_attention(config, qk_norm=True), bank_at)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> dict[str, Source]:
    names, bank, mlp = LayerNames(index), spec.layers[index].bank, f"model.layers.{index}.mlp"
    if bank.router is None:
        return dense_sources(config, spec, index, stored)
    router = {names.router: whole(f"{mlp}.gate.weight")}
    return trunk_sources(index) | router | expert_sources(names, bank, f"{mlp}.experts", stored)
