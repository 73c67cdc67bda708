"""IBM Granite 4 with experts: mostly Mamba-2, and usually attention with no positions."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families import granite, granitemoe, granitemoeshared
from moeedge.model.families._mamba2 import expect_no_time_step_limit, mamba2_sources
from moeedge.model.families._settings import FULL, read_mixers, with_rope
from moeedge.model.families._tensors import Sources
from moeedge.model.fields import Count, Taps, Width
from moeedge.model.mixers import Attention, Mamba2, Mixer
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec


def read_spec(config: Config) -> Spec:
    def mixers(attention: Attention) -> list[Mixer]:
        if config.get("position_embedding_type", str, "nope") == "rope":
            attention = with_rope(config, attention)
        mamba = _read_mamba(config)
        kinds: dict[str, Mixer] = {FULL: attention, "attention": attention}
        return read_mixers(config, kinds | {"linear_attention": mamba, "mamba": mamba}, lambda _: "mamba")

    config.expect("position_embedding_type", "rope", "nope")
    config.get("shared_intermediate_size", int)
    return granite.with_mlp(
        config, granitemoe.read_mlp(config, granitemoeshared.shared_width(config)), mixers
    )


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    sources = granitemoeshared.layer_sources(config, spec, index, stored)
    if isinstance(mixer := spec.layers[index].mixer, Mamba2):
        mamba = mamba2_sources(LayerNames(index), mixer, f"model.layers.{index}.mamba", spec.hidden)
        sources |= granite.fold_residual(config, mamba)
    return sources


def _read_mamba(config: Config) -> Mamba2:
    if config.is_null("mamba_conv_bias") or not config.get("mamba_conv_bias", bool, True):
        config.refuse("mamba_conv_bias", "moeedge implements only True")
    config.expect("mamba_proj_bias", False)
    expect_no_time_step_limit(config)
    heads = config.get("mamba_n_heads", Count)
    head_dim = config.get("mamba_expand", Count, 2) * config.get("hidden_size", Width) // heads
    config.expect("mamba_d_head", head_dim, "auto")
    groups, state = config.get("mamba_n_groups", Count, 1), config.get("mamba_d_state", Count)
    return Mamba2(groups, heads, state, head_dim, config.get("mamba_d_conv", Taps, 4))
