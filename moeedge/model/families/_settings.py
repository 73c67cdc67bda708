"""The config keys that transformers' decoder families share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.fields import Count, Positions, Positive, Vocab, Width
from moeedge.model.mixers import Attention, Mixer, RopeScaling
from moeedge.model.spec import MAX_LAYERS, Groups, Layer, Mlp, Router, Spec

FULL, SLIDING = "full_attention", "sliding_attention"
Share = Annotated[float, Meta(gt=0, le=1)]


def read_layer_count(config: Config) -> int:
    return int(config.get("num_hidden_layers", Annotated[int, Meta(ge=1, le=MAX_LAYERS)]))


def read_heads(config: Config, **traits: Any) -> Attention:
    """Returns attention with no positions. `traits` are fields of `Attention`."""
    config.expect("attention_bias", traits.get("bias", False))
    heads = config.get("num_attention_heads", Count)
    head_dim = config.get("head_dim", Count, max(1, config.get("hidden_size", Width) // heads))
    kv_heads = config.get("num_key_value_heads", Count, heads)
    usual = {"scale": head_dim**-0.5, "rope_theta": 1.0, "pass_through_dim": head_dim}
    return Attention(heads, kv_heads, head_dim, **usual | traits)


def read_attention(
    config: Config, *, theta: float = 10_000.0, partial_rotary_factor: float | None = None, **traits: Any
) -> Attention:
    return with_rope(config, read_heads(config, **traits), theta, partial_rotary_factor)


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling") or config.section("rope_parameters")  # transformers 5 renamed it.


def with_rope(
    config: Config, mixer: Attention, theta: float = 10_000.0, partial_rotary_factor: float | None = None
) -> Attention:
    """The last two are the family's defaults. With no factor, it always applies RoPE to the whole head."""
    rope = rope_section(config)
    for section in (config, config.section("rope_parameters"), rope):
        theta = section.get("rope_theta", Positive, theta)
        if partial_rotary_factor:
            partial_rotary_factor = section.get("partial_rotary_factor", Share, partial_rotary_factor)
            section.ignore("mrope_section", "mrope_interleaved")  # These matter only for images.
        else:
            section.expect("partial_rotary_factor", 1.0)
    scaling = _read_scaling(rope, config)
    rope.refuse_unread()
    unturned = mixer.head_dim - max(1, int(mixer.head_dim * (partial_rotary_factor or 1)))
    return replace(mixer, rope_theta=theta, rope_scaling=scaling, pass_through_dim=unturned)


def _read_scaling(rope: Config, config: Config) -> RopeScaling | None:
    for key in ("type", "rope_type"):
        rope.expect(key, "default", "linear", "llama3", "yarn")
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind == "default":
        return None
    factor = rope.get("factor", Positive)
    if kind == "linear":
        return RopeScaling(kind, factor)
    key = "original_max_position_embeddings"
    original = config.get(
        key, Positions, rope.get(key, Positions, config.get("max_position_embeddings", Positions))
    )
    if kind == "llama3":
        slow, fast = (rope.get(f"{end}_freq_factor", Positive) for end in ("low", "high"))
        return RopeScaling(kind, factor, original, slow, fast)
    slow, fast = rope.get("beta_slow", Positive, 1.0), rope.get("beta_fast", Positive, 32.0)
    gain = rope.get("attention_factor", Positive, 1 + 0.1 * math.log(max(factor, 1)))
    return RopeScaling(kind, factor, original, slow, fast, rope.get("truncate", bool, True), gain)


def read_mixers(
    config: Config, kinds: Mapping[str, Mixer], usual: Callable[[int], str] = lambda _: FULL
) -> list[Mixer]:
    """Returns each layer's mixer. If the config has no `layer_types`, `usual` gives each layer's type."""
    layer_count = read_layer_count(config)
    named = config.get("layer_types", list[str], list(map(usual, range(layer_count))))
    if len(named) != layer_count or set(named) - set(kinds):
        config.refuse("layer_types", f"each of the {layer_count} layers must be {' or '.join(kinds)}")
    return [kinds[name] for name in named]


def read_qwen_mixers(config: Config, mixer: Attention, slides: Callable[[int, int], bool]) -> list[Mixer]:
    """`slides` says whether a layer has a sliding window, given its index and `max_window_layers`."""
    window = config.get("sliding_window", int, None)
    max_window_layers = config.get("max_window_layers", int, 28)
    if not (config.get("use_sliding_window", bool, False) and window):
        return read_mixers(config, {FULL: mixer})
    kinds = {FULL: mixer, SLIDING: replace(mixer, window=window)}
    return read_mixers(config, kinds, lambda index: SLIDING if slides(index, max_window_layers) else FULL)


def read_dense_mlp(config: Config) -> Mlp:
    config.expect("mlp_bias", False)
    return Mlp(1, config.get("intermediate_size", Width))


def read_sparse_mlp(
    config: Config,
    width_key: str,
    shared_width: int = 0,
    *,
    experts_key: str = "num_experts",
    top_k_key: str = "num_experts_per_tok",
    **routing: Any,
) -> Mlp:
    """A shared expert is cut into experts as wide as the rest, so that one kernel serves them all."""
    experts = config.get("num_local_experts", Count, None) or config.get(experts_key, Count)
    width, top_k = config.get(width_key, Width), config.get(top_k_key, Count)
    for key, value in ((experts_key, experts), ("num_experts", experts), ("num_experts_per_tok", top_k)):
        config.expect(key, value)
    shared = -(-shared_width // width)
    return Mlp(experts + shared, width, Router(top_k, shared=shared, **routing))


def read_groups(config: Config, summed: Literal[1, 2]) -> Groups | None:
    count, kept = config.get("n_group", Count, 1), config.get("topk_group", Count, 1)
    return None if count == kept else Groups(count, kept, summed)


def read_sigmoid_mlp(config: Config, shared_width: int, scale: float) -> Mlp:
    """DeepSeek-V3's routing. `scale` is the family's default."""
    config.expect("topk_method", "noaux_tc")
    config.expect("scoring_func", "sigmoid")
    return read_sparse_mlp(
        config,
        "moe_intermediate_size",
        shared_width,
        experts_key="n_routed_experts",
        renormalise=config.get("norm_topk_prob", bool, not config.is_null("norm_topk_prob")),
        score="sigmoid",
        bias="selection",
        scale=config.get("routed_scaling_factor", Positive, scale),
        eps=1e-20,
        groups=read_groups(config, summed=2),
    )


def read_qwen_mlps(config: Config, sparse: Mlp) -> list[Mlp]:
    step = config.get("decoder_sparse_step", Count, 1)
    dense = config.get("mlp_only_layers", set[int], set())
    return [
        read_dense_mlp(config) if index in dense or (index + 1) % step else sparse
        for index in range(read_layer_count(config))
    ]


def assemble(
    config: Config,
    mixers: Mixer | list[Mixer],
    mlps: Mlp | list[Mlp],
    *,
    eps: float = 1e-6,
    tied: bool = False,
    **scales: float,
) -> Spec:
    """Builds the spec. One mixer or MLP may serve all layers. `eps` and `tied` are the family's defaults."""
    config.expect("hidden_act", "silu", "swish")
    layer_count = read_layer_count(config)
    mixers = mixers if isinstance(mixers, list) else [mixers] * layer_count
    mlps = mlps if isinstance(mlps, list) else [mlps] * layer_count
    eps = config.get("rms_norm_eps", Positive, eps)
    return with_layers(config, map(Layer, mixers, mlps), eps, tied=tied, **scales)


def with_layers(config: Config, layers: Iterable[Layer], eps: float, *, tied: bool, **more: Any) -> Spec:
    return Spec(
        vocab=config.get("vocab_size", Vocab),
        hidden=config.get("hidden_size", Width),
        max_positions=config.get("max_position_embeddings", Positions),
        norm_eps=eps,
        tied_head=config.get("tie_word_embeddings", bool, tied),
        layers=tuple(layers),
        **more,
    )
