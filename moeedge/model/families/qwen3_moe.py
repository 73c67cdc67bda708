"""Qwen3 MoE, such as Qwen3-30B-A3B."""

from moeedge.model.config import Config
from moeedge.model.families._settings import (
    assemble,
    read_attention,
    read_qwen_mixers,
    read_qwen_mlps,
    read_sparse_mlp,
)
from moeedge.model.families._tensors import usual_sources
from moeedge.model.spec import Spec

layer_sources = usual_sources


def read_spec(config: Config) -> Spec:
    config.expect("shared_expert_intermediate_size", 0)
    renormalise = config.get("norm_topk_prob", bool, False)
    sparse = read_sparse_mlp(config, "moe_intermediate_size", renormalise=renormalise)
    mixers = read_qwen_mixers(config, read_attention(config, qk_norm=True), slides=lambda *_: True)
    return assemble(config, mixers, read_qwen_mlps(config, sparse))
