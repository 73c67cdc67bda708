"""Multi-head latent attention's settings and tensors, which its families share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families._settings import rope_section, with_rope
from moeedge.model.families._tensors import Source, Sources, converted, pairs_apart, trunk_sources, whole
from moeedge.model.fields import Count, Width
from moeedge.model.mixers import Attention, Latent
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec

if TYPE_CHECKING:
    from torch import Tensor

_LOW_RANK_EPS = 1e-6  # transformers gives the two inner norms this, whatever the config says.


def read_latent_attention(config: Config) -> Attention:
    config.expect("attention_bias", False)
    keys = "num_attention_heads", "qk_rope_head_dim", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
    heads, rotary_dim, rank, content_dim, value_dim = (config.get(key, Count) for key in keys)
    config.expect("num_key_value_heads", heads)
    config.expect("head_dim", rotary_dim)
    query_rank = None if config.is_null("q_lora_rank") else config.get("q_lora_rank", Width)
    rope = rope_section(config)
    own, all_channels = (rope.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
    latent, scale = Latent(rank, content_dim, value_dim, query_rank), (content_dim + rotary_dim) ** -0.5
    mixer = with_rope(config, Attention(heads, 1, rotary_dim, scale, 1.0, value_norm=True, latent=latent))
    if not (scaling := mixer.rope_scaling):
        return mixer

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(scaling.factor, 1))

    if scaling.kind == "yarn" and own and all_channels and not rope.get("attention_factor", float, None):
        mixer = replace(mixer, rope_scaling=replace(scaling, gain=gain(own) / gain(all_channels)))
    return replace(mixer, scale=scale * gain(all_channels) ** 2)


def latent_sources(spec: Spec, index: int, *, interleaved: bool) -> Sources:
    names, module, mixer = LayerNames(index), f"model.layers.{index}.self_attn", spec.layers[index].mixer
    assert isinstance(mixer, Attention) and mixer.latent
    rank, content, query_rank = mixer.latent.rank, mixer.latent.content_dim, mixer.latent.query_rank
    rotary = pairs_apart(mixer.head_dim) if interleaved else list(range(mixer.head_dim))
    # Scaling a norm's input has the same effect as changing its epsilon.
    for_eps = (spec.norm_eps / _LOW_RANK_EPS) ** 0.5

    def queries(channels: list[int]) -> Source:
        def convert(rows: Tensor) -> Tensor:
            return rows.view(mixer.heads, -1, rows.shape[1])[:, channels].flatten(0, 1)

        shape = mixer.heads * (content + mixer.head_dim), query_rank or spec.hidden
        return converted(f"{module}.q{'_b' if query_rank else ''}_proj.weight", convert, *shape)

    def compressed(channels: list[int]) -> Source:
        shape = rank + mixer.head_dim, spec.hidden
        return converted(f"{module}.kv_a_proj_with_mqa.weight", lambda rows: rows[channels], *shape)

    def up(head: int, *, is_key: bool) -> Source:
        def convert(rows: Tensor) -> Tensor:
            own = rows.chunk(mixer.heads)[head]
            return (own[:content].T if is_key else own[content:]).clone()

        assert mixer.latent
        shape = mixer.heads * (content + mixer.latent.value_dim), rank
        return converted(f"{module}.kv_b_proj.weight", convert, *shape)

    return trunk_sources(index) | {
        names.query_down: whole(f"{module}.q_a_proj.weight")._replace(multiplier=for_eps),
        names.query_norm: whole(f"{module}.q_a_layernorm.weight"),
        names.query: queries([content + channel for channel in rotary]),
        names.query_content: queries(list(range(content))),
        names.key: compressed([rank + channel for channel in rotary]),
        names.value: compressed(list(range(rank)))._replace(multiplier=for_eps),
        names.value_norm: whole(f"{module}.kv_a_layernorm.weight"),
        **{name: up(head, is_key=True) for head, name in enumerate(names.key_ups(mixer.heads))},
        **{name: up(head, is_key=False) for head, name in enumerate(names.value_ups(mixer.heads))},
    }


def shared_width(config: Config) -> int:
    return int(config.get("n_shared_experts", Count) * config.get("moe_intermediate_size", Width))
