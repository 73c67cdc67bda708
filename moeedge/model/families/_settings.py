"""The config keys that transformers' decoder families share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.spec import (
    MAX_LAYERS,
    Attention,
    Count,
    Layer,
    Mixer,
    Mlp,
    Positions,
    Positive,
    RopeScaling,
    Router,
    Spec,
    Vocab,
    Width,
)

FULL, SLIDING = "full_attention", "sliding_attention"
_Share = Annotated[float, Meta(gt=0, le=1)]


def read_layer_count(config: Config) -> int:
    return int(config.get("num_hidden_layers", Annotated[int, Meta(ge=1, le=MAX_LAYERS)]))


def read_attention(
    config: Config, *, theta: float = 10_000.0, partial_rotary_factor: float | None = None, **traits: Any
) -> Attention:
    """`theta` and `partial_rotary_factor` are the family's defaults, and `traits` are fields of `Attention`.

    A family that gives no `partial_rotary_factor` always applies RoPE to the whole head.
    """
    config.expect("attention_bias", traits.get("bias", False))
    heads = config.get("num_attention_heads", Count)
    head_dim = config.get("head_dim", Count, max(1, config.get("hidden_size", Width) // heads))
    # transformers 5 renamed this section.
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    rope = old or new
    for section in (config, new, rope):
        theta = section.get("rope_theta", Positive, theta)
        if partial_rotary_factor:
            partial_rotary_factor = section.get("partial_rotary_factor", _Share, partial_rotary_factor)
            section.ignore("mrope_section", "mrope_interleaved")  # These matter only for images.
        else:
            section.expect("partial_rotary_factor", 1.0)
    scaling = _read_scaling(rope, config)
    rope.refuse_unread()
    rotary_dim = int(head_dim * (partial_rotary_factor or 1))
    return Attention(
        heads,
        config.get("num_key_value_heads", Count, heads),
        head_dim,
        rope_theta=theta,
        rope_scaling=scaling,
        pass_through_dim=head_dim - rotary_dim,
        **{"scale": head_dim**-0.5} | traits,
    )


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


def read_sparse_mlp(config: Config, width_key: str, shared_width: int = 0, **routing: Any) -> Mlp:
    """A shared expert is cut into experts as wide as the rest, so that one kernel serves them all."""
    experts = config.get("num_local_experts", Count, None) or config.get("num_experts", Count)
    config.expect("num_experts", experts)
    width = config.get(width_key, Width)
    shared = -(-shared_width // width)
    return Mlp(
        experts + shared, width, Router(config.get("num_experts_per_tok", Count), shared=shared, **routing)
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
    return Spec(
        vocab=config.get("vocab_size", Vocab),
        hidden=config.get("hidden_size", Width),
        max_positions=config.get("max_position_embeddings", Positions),
        norm_eps=config.get("rms_norm_eps", Positive, eps),
        tied_head=config.get("tie_word_embeddings", bool, tied),
        layers=tuple(map(Layer, mixers, mlps)),
        mtp=None,
        **scales,
    )
