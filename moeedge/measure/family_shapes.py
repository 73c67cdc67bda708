"""A few layers of each family in its published sizes, for timing and testing with random weights."""

from __future__ import annotations

from msgspec.structs import replace

from moeedge.model.mixers import Attention, Convolution, DeltaNet, Latent, Mamba2, Mixer
from moeedge.model.spec import GELU, NO_MLP, Glu, Layer, Mlp, Router, Spec


def _shape(hidden: int, mlp: Mlp, *mixers: Mixer) -> Spec:
    """Four layers. A real vocabulary's head would outweigh so few."""
    return Spec(4096, hidden, 4096, 1e-6, True, tuple(Layer(x, mlp) for x in mixers * (4 // len(mixers))))


def _attention(heads: int, kv_heads: int, size: int, **more: int) -> Attention:
    return replace(Attention(heads, kv_heads, size, size**-0.5, 1e6), **more)


def _latent(heads: int, content_dim: int, value_dim: int, query_rank: int | None = None) -> Attention:
    return Attention(
        heads, 1, 64, 0.07, 1e6, value_norm=True, latent=Latent(512, content_dim, value_dim, query_rank)
    )


_SINKS = _attention(64, 8, 64, bias=True, output_bias=True, sinks=True)
_FILTER, _DELTA = Convolution(2048, 3), DeltaNet(16, 32, 128, 128, 4)
_HYBRID = _DELTA, _DELTA, _attention(16, 2, 256, qk_norm=True, pass_through_dim=192, gated=True), _DELTA
_GEMMA_MLP = Mlp(128, 704, Router(8, True, own_norm=True), activation=GELU)
_GEMMA_LAYERS = [
    Layer(replace(mixer, qk_norm=True, value_norm=True), _GEMMA_MLP, True, Mlp(1, 2112, activation=GELU))
    for mixer in (_attention(16, 8, 256, window=1024), _attention(16, 2, 512, pass_through_dim=384))
]
_GRANITE_MAMBA, _NEMOTRON_MAMBA = Mamba2(1, 48, 128, 64, 4), Mamba2(8, 64, 128, 64, 4)
_NEMOTRON_MLP = Mlp(130, 1856, Router(6, True, "sigmoid", "selection", shared=2), activation=None)
_NEMOTRON_LAYERS = (
    Layer(_NEMOTRON_MAMBA, _NEMOTRON_MLP),
    Layer(_NEMOTRON_MAMBA, NO_MLP),
    Layer(_attention(32, 2, 128, pass_through_dim=128), _NEMOTRON_MLP),
    Layer(_NEMOTRON_MAMBA, _NEMOTRON_MLP),
)
FAMILY_SHAPES = {
    "Mixtral-8x7B": _shape(4096, Mlp(8, 14336, Router(2, True)), _attention(32, 8, 128)),
    "OLMoE-1B-7B": _shape(2048, Mlp(64, 1024, Router(8, False)), _attention(16, 16, 128, row_norm=True)),
    "Qwen1.5-MoE-A2.7B": _shape(
        2048, Mlp(64, 1408, Router(4, False, shared=4, shared_gate=True)), _attention(16, 16, 128, bias=True)
    ),
    "Granite-7B-A1B-shared": _shape(1536, Mlp(64, 512, Router(6, True, shared=2)), _attention(12, 4, 128)),
    "LFM2-8B-A1B": _shape(
        2048,
        Mlp(32, 1792, Router(4, True, "sigmoid", "selection")),
        *(_FILTER, _FILTER, _attention(32, 8, 64, qk_norm=True), _FILTER),
    ),
    "Qwen3.5-35B-A3B": _shape(2048, Mlp(257, 512, Router(8, True, shared=1, shared_gate=True)), *_HYBRID),
    "Qwen3-Next-80B-A3B": _shape(2048, Mlp(513, 512, Router(10, True, shared=1, shared_gate=True)), *_HYBRID),
    "gpt-oss-20b": _shape(
        2880,
        Mlp(32, 2880, Router(4, True, bias="logit"), True, Glu(1.702, 7.0, 1.0)),
        *(replace(_SINKS, window=128), _SINKS),
    ),
    "Gemma-4-26B-A4B": Spec(
        4096, 2816, 4096, 1e-6, True, (*_GEMMA_LAYERS, *_GEMMA_LAYERS[:1] * 2), logit_cap=30
    ),
    "Granite-4.0-H-Tiny": _shape(
        1536,
        Mlp(66, 512, Router(6, True, shared=2)),
        *(_GRANITE_MAMBA, _GRANITE_MAMBA, _attention(12, 4, 128, pass_through_dim=128), _GRANITE_MAMBA),
    ),
    "Nemotron-3-Nano": Spec(4096, 2688, 4096, 1e-5, True, _NEMOTRON_LAYERS),
    "GLM-4.7-Flash": _shape(
        2048, Mlp(65, 1536, Router(4, True, "sigmoid", "selection", shared=1)), _latent(20, 192, 256, 768)
    ),
    "DeepSeek-V2-Lite": _shape(2048, Mlp(66, 1408, Router(6, False, shared=2)), _latent(16, 128, 128)),
    "ERNIE-4.5-21B-A3B": _shape(
        2560, Mlp(66, 1536, Router(6, True, bias="selection", shared=2)), _attention(20, 4, 128)
    ),
}
