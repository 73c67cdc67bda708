"""Gemma 4's text model: GELU experts beside a dense MLP, and a norm after every part of a layer."""

from collections.abc import Container
from typing import Any

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families._settings import (
    FULL,
    SLIDING,
    Share,
    read_dense_mlp,
    read_heads,
    read_mixers,
    read_sparse_mlp,
    with_layers,
)
from moeedge.model.families._tensors import (
    Sources,
    TensorPart,
    converted,
    expert_sources,
    mlp_sources,
    reordered,
    trunk_sources,
    whole,
)
from moeedge.model.fields import Count, Positions, Positive, Width
from moeedge.model.mixers import Attention
from moeedge.model.names import LayerNames
from moeedge.model.spec import GELU, Layer, Spec

_USUAL_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def read_spec(config: Config, tied: bool = True) -> Spec:
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", "vision")
    if config.get("hidden_size_per_layer_input", int):
        config.refuse("hidden_size_per_layer_input", "moeedge has no embeddings for each layer")
    mlp, dense = replace(read_dense_mlp(config), activation=GELU), None
    if config.get("enable_moe_block", bool, False):
        sparse = read_sparse_mlp(
            config, "moe_intermediate_size", top_k_key="top_k_experts", renormalise=True, own_norm=True
        )
        mlp, dense = replace(sparse, activation=GELU), mlp
    return with_layers(
        config,
        (Layer(mixer, mlp, post_norms=True, dense=dense) for mixer in _read_attentions(config)),
        config.get("rms_norm_eps", Positive, 1e-6),
        tied=tied,
        embedding_scale=config.get("hidden_size", Width) ** 0.5,
        logit_cap=config.get("final_logit_softcapping", Positive, None),
    )


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names, layer, module = LayerNames(index), spec.layers[index], f"model.layers.{index}"
    sources = _attention_sources(config, spec.attentions[index], index) | {
        names.post_mixer_norm: whole(f"{module}.post_attention_layernorm.weight"),
        names.post_mlp_norm: whole(f"{module}.post_feedforward_layernorm.weight"),
        names.layer_scale: whole(f"{module}.layer_scalar"),
    }
    dense = names.dense if layer.dense else names
    sources[dense.mlp_norm] = whole(f"{module}.pre_feedforward_layernorm.weight")
    sources |= expert_sources(dense, layer.dense or layer.mlp, 0, f"{module}.mlp", stored)
    if not layer.dense:
        return sources
    sources |= mlp_sources(spec, index, module, stored) | {
        names.router: whole(f"{module}.router.proj.weight"),
        names.router_norm: whole(f"{module}.router.scale")._replace(multiplier=spec.hidden**-0.5),
        names.mlp_norm: whole(f"{module}.pre_feedforward_layernorm_2.weight"),
        names.branch_norm: whole(f"{module}.post_feedforward_layernorm_2.weight"),
        dense.branch_norm: whole(f"{module}.post_feedforward_layernorm_1.weight"),
    }
    for expert in range(layer.mlp.experts):
        factor = TensorPart(f"{module}.router.per_expert_scale", expert, layer.mlp.experts)
        sources[names.down(expert)] = sources[names.down(expert)]._replace(factor=factor)
    return sources


def _read_attentions(config: Config) -> list[Attention]:
    for key in ("head_dim", "num_key_value_heads"):  # Their defaults are not the usual ones.
        config.get(key, Count)
    full = read_heads(config, scale=1.0, qk_norm=True, value_norm=True)
    kinds = {FULL: full, SLIDING: replace(full, window=config.get("sliding_window", Positions, 512))}
    *mixers, _ = read_mixers(config, kinds, lambda index: SLIDING if (index + 1) % 6 else FULL)
    of_full: dict[str, Any] = {"head_dim": config.get("global_head_dim", Count, 512)}
    if config.get("attention_k_eq_v", bool, False):
        of_full["num_key_value_heads"] = config.get("num_global_key_value_heads", Count, None)
    by_layer = config.get("per_layer_config", dict[str, dict[str, int]], None)
    by_layer = by_layer and {index.lstrip("0") or "0": own for index, own in by_layer.items()}
    attentions = []
    for index, mixer in enumerate([*mixers, full]):  # The last layer never slides.
        assert isinstance(mixer, Attention)
        own = (of_full if mixer is full else {}) if by_layer is None else by_layer.get(str(index), {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config", "only the heads may differ between layers")
        heads = own.get("num_key_value_heads") or mixer.kv_heads, own.get("head_dim") or mixer.head_dim
        attentions.append(_with_rope(config, mixer, *heads))
    return attentions


def _with_rope(config: Config, mixer: Attention, kv_heads: int, head_dim: int) -> Attention:
    """Proportional RoPE turns only a head's fastest pairs. That is partial RoPE with a smaller theta."""
    kind = SLIDING if mixer.window else FULL
    rope = (config.section("rope_parameters") or Config(_USUAL_ROPE)).section(kind)
    rope.expect("rope_type", "default", "proportional")
    rope.expect("factor", 1.0)
    is_partial = rope.get("rope_type", str, "default") == "proportional"
    turned = 2 * int(head_dim * (rope.get("partial_rotary_factor", Share, 1.0) if is_partial else 1) // 2)
    theta = rope.get("rope_theta", Positive) ** (turned / head_dim)
    return replace(
        mixer, kv_heads=kv_heads, head_dim=head_dim, rope_theta=theta, pass_through_dim=head_dim - turned
    )


def _attention_sources(config: Config, mixer: Attention, index: int) -> Sources:
    names, sources = LayerNames(index), trunk_sources(index)
    if config.get("attention_k_eq_v", bool, False) and not mixer.window:
        sources[names.value] = sources[names.key]
    sources[names.value_norm] = converted(
        sources[names.key_norm].parts[0].tensor, lambda gains: gains * 0 + 1
    )
    turned_first = sorted(
        range(mixer.head_dim), key=lambda x: x % (mixer.head_dim // 2) >= mixer.rotary_dim // 2
    )
    for name in (names.query, names.key, names.query_norm, names.key_norm):
        sources[name] = reordered(sources[name], turned_first)
    return sources
