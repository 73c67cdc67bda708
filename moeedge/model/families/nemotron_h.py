"""NVIDIA's Nemotron-H and Nemotron 3. A block is only a mixer or only an MLP, and experts have no gate."""

import re
from collections.abc import Container

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families._mamba2 import expect_no_time_step_limit, mamba2_sources
from moeedge.model.families._settings import FULL, read_dense_mlp, read_heads, read_sigmoid_mlp, with_layers
from moeedge.model.families._tensors import Sources, sources_with_shared, whole
from moeedge.model.fields import Count, Positive, Taps, Width
from moeedge.model.mixers import Mamba2, Mixer, NoMixer
from moeedge.model.names import FINAL_NORM, LayerNames
from moeedge.model.spec import NO_MLP, Layer, Mlp, Spec

OUTER_SOURCES = {FINAL_NORM: whole("model.norm_f.weight")}
_LETTERS = {"linear_attention": "M", "mamba": "M", FULL: "*", "attention": "*", "moe": "E", "mlp": "-"}
_SHARED_WIDTH = "moe_shared_expert_intermediate_size"


def skipped(config: Config) -> tuple[str, ...]:
    return ("mtp.",)


def read_spec(config: Config) -> Spec:
    config.expect("mlp_hidden_act", "relu2")
    config.expect("mlp_bias", False)
    config.expect("moe_latent_size", 0)
    config.ignore("n_group", "topk_group", "routed_scaling_factor")  # A dense model has these too.
    config.get("head_dim", Count)
    layers = [Layer(_read_mixer(config, letters), _read_mlp(config, letters)) for letters in _layers(config)]
    return with_layers(config, layers, config.get("layer_norm_epsilon", Positive, 1e-5), tied=False)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names, layers = LayerNames(index), _layers(config)
    first, last = (f"model.layers.{len(''.join(layers[: index + end])) - end}" for end in (0, 1))
    sources = {names.mixer_norm: whole(f"{first}.norm.weight"), names.mlp_norm: whole(f"{last}.norm.weight")}
    for name, letter in zip((names.query, names.key, names.value, names.output), "qkvo", strict=True):
        sources[name] = whole(f"{first}.mixer.{letter}_proj.weight")
    if isinstance(mixer := spec.layers[index].mixer, Mamba2):
        sources |= mamba2_sources(names, mixer, f"{first}.mixer", spec.hidden)
    return sources | sources_with_shared(
        spec, index, f"{last}.mixer", config.get(_SHARED_WIDTH, Width, 0), stored
    )


def _layers(config: Config) -> list[str]:
    """Returns the letters of each layer's blocks. A mixer and the MLP that follows it make one layer."""
    key = "layers_block_type" if config.get("layers_block_type", list[str], []) else "hybrid_override_pattern"
    pattern = "".join(_LETTERS.get(block, block) for block in config.get(key, list[str] | str))
    if not re.fullmatch(r"[M*E-]+", pattern):
        config.refuse(key, "each block must be Mamba-2, attention, experts or an MLP")
    return re.findall(r"[M*][E-]?|[E-]", pattern)


def _read_mixer(config: Config, letters: str) -> Mixer:
    if "M" not in letters:
        return read_heads(config) if "*" in letters else NoMixer()
    config.expect("mamba_hidden_act", "silu", "swish")
    config.expect("use_bias", False)
    for key in ("use_conv_bias", "mamba_conv_bias"):
        config.expect(key, True)
    for key in ("time_step_limit", "mamba_dt_limit"):
        expect_no_time_step_limit(config, key)
    keys = "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim"
    groups, heads, state, head_dim = (config.get(key, Count) for key in keys)
    config.expect("mamba_n_groups", groups)
    return Mamba2(groups, heads, state, head_dim, config.get("conv_kernel", Taps, 4))


def _read_mlp(config: Config, letters: str) -> Mlp:
    if "E" in letters:
        return replace(read_sigmoid_mlp(config, config.get(_SHARED_WIDTH, Width), 1.0), activation=None)
    return replace(read_dense_mlp(config), activation=None) if "-" in letters else NO_MLP
