"""The text model of Qwen3.5 and Qwen3.6 MoE: Gated DeltaNet, with gated attention in some layers."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import TYPE_CHECKING

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families import qwen2_moe
from moeedge.model.families._settings import FULL, assemble, read_attention, read_mixers
from moeedge.model.families._tensors import Source, Sources, TensorPart, conv1d_source, converted, whole
from moeedge.model.fields import Count, Taps
from moeedge.model.mixers import Attention, DeltaNet, Mixer
from moeedge.model.names import FINAL_NORM, LayerNames
from moeedge.model.spec import Layer, Spec

if TYPE_CHECKING:
    from torch import Tensor

_LINEAR = "linear_attention"


def _plus_one(gain: Tensor) -> Tensor:
    return gain + 1


OUTER_SOURCES = {FINAL_NORM: converted("model.norm.weight", _plus_one)}


def skipped(config: Config) -> tuple[str, ...]:
    return ("model.visual.",)


def read_spec(config: Config, tied: bool = False, renormalise: bool = True) -> Spec:
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "swish", "silu")
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    key_heads, heads, key_dim, value_dim = (config.get(f"linear_{size}", Count) for size in sizes)
    kinds: dict[str, Mixer] = {
        FULL: read_attention(config, partial_rotary_factor=0.25, qk_norm=True, gated=True),
        _LINEAR: DeltaNet(key_heads, heads, key_dim, value_dim, config.get("linear_conv_kernel_dim", Taps)),
    }
    interval = config.get("full_attention_interval", Count, 4)
    mixers = read_mixers(config, kinds, lambda index: _LINEAR if (index + 1) % interval else FULL)
    return assemble(config, mixers, qwen2_moe.read_mlps(config, renormalise=renormalise), tied=tied)


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    names = LayerNames(index)
    layer = f"model.layers.{index}"
    mixer = spec.layers[index].mixer
    sources = qwen2_moe.layer_sources(config, spec, index, stored)
    for norm in (names.mixer_norm, names.mlp_norm, names.query_norm, names.key_norm):
        sources[norm] = converted(sources[norm].parts[0].tensor, _plus_one)
    if isinstance(mixer, Attention):
        q_proj = f"{layer}.self_attn.q_proj.weight"
        query, gate = split_by_head(q_proj, mixer.heads, [mixer.head_dim] * 2, spec.hidden)
        return sources | {names.query: Source((query,)), names.gate: Source((gate,))}
    assert isinstance(mixer, DeltaNet)
    module = f"{layer}.linear_attn"
    return sources | {
        names.qkv: whole(f"{module}.in_proj_qkv.weight"),
        names.gate: whole(f"{module}.in_proj_z.weight"),
        names.rates: whole(f"{module}.in_proj_b.weight", f"{module}.in_proj_a.weight"),
        names.taps: conv1d_source(f"{module}.conv1d.weight", mixer.channels, mixer.taps),
        names.decay: Source(
            (TensorPart(f"{module}.A_log", convert=lambda log: log.exp()), TensorPart(f"{module}.dt_bias"))
        ),
        names.output_norm: whole(f"{module}.norm.weight"),
        names.output: whole(f"{module}.out_proj.weight"),
    }


def read_mtp(config: Config, spec: Spec, stored: Collection[str]) -> tuple[Layer, Sources] | None:
    """The head's layer is like the model's last layer with attention. A fine-tune has often lost it."""
    own, names, hidden = "mtp.layers.0.", LayerNames(len(spec.layers)), spec.hidden
    if f"{own}input_layernorm.weight" not in stored or not spec.attentions:
        return None
    layer, usual = Layer(spec.attentions[-1], spec.layers[-1].mlp), f"model.layers.{names.index}."
    renamed = {name.replace(own, usual) for name in stored}
    sources = layer_sources(config, replace(spec, layers=(*spec.layers, layer)), names.index, renamed)
    return layer, {
        name: Source(tuple(part._replace(tensor=part.tensor.replace(usual, own)) for part in source.parts))
        for name, source in sources.items()
    } | {
        names.embedding_norm: converted("mtp.pre_fc_norm_embedding.weight", _plus_one),
        names.hidden_norm: converted("mtp.pre_fc_norm_hidden.weight", _plus_one),
        names.head_norm: converted("mtp.norm.weight", _plus_one),
        names.from_embedding: converted("mtp.fc.weight", lambda fc: fc[:, :hidden], hidden, 2 * hidden),
        names.from_hidden: converted("mtp.fc.weight", lambda fc: fc[:, hidden:], hidden, 2 * hidden),
    }


def split_by_head(tensor: str, heads: int, sizes: list[int], hidden: int) -> list[TensorPart]:
    """Splits a tensor that interleaves several matrices. Each head has `sizes[i]` rows of matrix i."""

    def part(which: int) -> TensorPart:
        def convert(rows: Tensor) -> Tensor:
            return rows.view(heads, -1, hidden).narrow(1, sum(sizes[:which]), sizes[which]).flatten(0, 1)

        return TensorPart(tensor, shape=(heads * sum(sizes), hidden), convert=convert)

    return list(map(part, range(len(sizes))))
