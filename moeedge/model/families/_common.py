"""The config keys and tensor names that transformers' decoder families share."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Annotated, NamedTuple

from msgspec import Meta

from moeedge.model.config import Config
from moeedge.model.spec import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    MAX_LAYERS,
    Attention,
    Bank,
    Count,
    Layer,
    LayerNames,
    Positions,
    Positive,
    Spec,
    Vocab,
    Width,
)

HEAD_TENSOR = "lm_head.weight"


class Part(NamedTuple):
    """A stored tensor, or one expert of the `stacked` along its first axis."""

    tensor: str
    expert: int | None = None
    stacked: int = 0


class Source(NamedTuple):
    """A weight is its parts, joined along the rows, times the multiplier."""

    parts: tuple[Part, ...]
    multiplier: float = 1.0


def whole(*tensors: str, multiplier: float = 1.0) -> Source:
    return Source(tuple(map(Part, tensors)), multiplier)


OUTER_SOURCES = {
    EMBEDDING: whole("model.embed_tokens.weight"),
    FINAL_NORM: whole("model.norm.weight"),
    HEAD: whole(HEAD_TENSOR),
}


def read_attention(
    config: Config, *, scale: float | None = None, qk_norm: bool = False, bias: bool = False
) -> Attention:
    config.expect("attention_bias", bias)
    heads = config.get("num_attention_heads", Count)
    head_dim = config.get("head_dim", Count, max(1, config.get("hidden_size", Width) // heads))
    theta = config.get("rope_theta", Positive, 10_000.0)
    for key in ("rope_scaling", "rope_parameters"):  # The names before and since transformers 5.
        rope = config.section(key)
        rope.expect("rope_type", "default")
        rope.expect("type", "default")
        rope.expect("partial_rotary_factor", 1.0)
        theta = rope.get("rope_theta", Positive, theta)
        rope.refuse_unread()
    config.expect("partial_rotary_factor", 1.0)
    kv_heads = config.get("num_key_value_heads", Count, heads)
    return Attention(heads, kv_heads, head_dim, scale or head_dim**-0.5, theta, qk_norm, bias)


def expect_full_attention(config: Config) -> None:
    config.expect("use_sliding_window", False)
    config.ignore("sliding_window", "max_window_layers")  # They apply only with the switch above.
    if set(config.get("layer_types", list[str], [])) - {"full_attention"}:
        config.refuse("layer_types", "moeedge implements only 'full_attention'")


def read_dense(config: Config, mixer: Attention, **scales: float) -> Spec:
    config.expect("mlp_bias", False)
    bank = Bank(1, config.get("intermediate_size", Width))
    return assemble(config, mixer, lambda _: bank, **scales)


def assemble(
    config: Config,
    mixer: Attention,
    bank_at: Callable[[int], Bank],
    *,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> Spec:
    config.expect("hidden_act", "silu", "swish")
    depth = config.get("num_hidden_layers", Annotated[int, Meta(ge=1, le=MAX_LAYERS)])
    return Spec(
        vocab=config.get("vocab_size", Vocab),
        hidden=config.get("hidden_size", Width),
        max_positions=config.get("max_position_embeddings", Positions),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        tied_head=config.get("tie_word_embeddings", bool, False),
        layers=tuple(Layer(mixer, bank_at(index)) for index in range(depth)),
        embedding_scale=embedding_scale,
        logit_scale=logit_scale,
    )


def trunk_sources(index: int, residual_scale: float = 1.0) -> dict[str, Source]:
    """A layer's norms and attention."""
    names, layer = LayerNames(index), f"model.layers.{index}"
    return {
        names.mixer_norm: whole(f"{layer}.input_layernorm.weight"),
        names.query: whole(f"{layer}.self_attn.q_proj.weight"),
        names.key: whole(f"{layer}.self_attn.k_proj.weight"),
        names.value: whole(f"{layer}.self_attn.v_proj.weight"),
        names.query_bias: whole(f"{layer}.self_attn.q_proj.bias"),
        names.key_bias: whole(f"{layer}.self_attn.k_proj.bias"),
        names.value_bias: whole(f"{layer}.self_attn.v_proj.bias"),
        names.query_norm: whole(f"{layer}.self_attn.q_norm.weight"),
        names.key_norm: whole(f"{layer}.self_attn.k_norm.weight"),
        names.output: whole(f"{layer}.self_attn.o_proj.weight", multiplier=residual_scale),
        names.bank_norm: whole(f"{layer}.post_attention_layernorm.weight"),
    }


def mlp_sources(
    names: LayerNames, expert: int, module: str, residual_scale: float = 1.0
) -> dict[str, Source]:
    return {
        names.gate_up(expert): whole(f"{module}.gate_proj.weight", f"{module}.up_proj.weight"),
        names.down(expert): whole(f"{module}.down_proj.weight", multiplier=residual_scale),
    }


def dense_sources(
    config: Config, spec: Spec, index: int, stored: Container[str], residual_scale: float = 1.0
) -> dict[str, Source]:
    mlp = mlp_sources(LayerNames(index), 0, f"model.layers.{index}.mlp", residual_scale)
    return trunk_sources(index, residual_scale) | mlp


def fused_sources(
    names: LayerNames, bank: Bank, gate_up: str, down: str, residual_scale: float = 1.0
) -> dict[str, Source]:
    """Experts stacked in two 3-D tensors."""
    sources = {}
    for expert in range(bank.experts):
        sources[names.gate_up(expert)] = Source((Part(gate_up, expert, bank.experts),))
        sources[names.down(expert)] = Source((Part(down, expert, bank.experts),), residual_scale)
    return sources


def expert_sources(names: LayerNames, bank: Bank, module: str, stored: Container[str]) -> dict[str, Source]:
    """Experts saved either fused or one by one."""
    if f"{module}.gate_up_proj" in stored:
        return fused_sources(names, bank, f"{module}.gate_up_proj", f"{module}.down_proj")
    sources: dict[str, Source] = {}
    for expert in range(bank.experts):
        sources |= mlp_sources(names, expert, f"{module}.{expert}")
    return sources
