"""Random quantised weights with realistic scales, to time and test a model's shape without its files."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer
from tokenizers.models import BPE

from moeedge.model.mixers import Attention, DeltaNet
from moeedge.model.names import Weight
from moeedge.model.spec import Layer, Mlp, Router, Spec
from moeedge.model.text import TOKENIZER, TextSettings
from moeedge.store.cache import cache_folder, digest
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.head import coarse_head_weight
from moeedge.store.manifest import Manifest, Origin, Recipe
from moeedge.store.sizes import even_widths
from moeedge.store.weights import GROUP, SCALE_SHIFT, Matrix, ScaleBits, Stored, Table, code_range, round_up

_GRANITE_LAYER = Layer(Attention(16, 8, 64, 1 / 64, 1.5e6), Mlp(32, 512, Router(8, renormalise=True)))
_QWEN_LAYER = Layer(
    Attention(32, 4, 128, 128**-0.5, 1e6, qk_norm=True), Mlp(128, 768, Router(8, renormalise=True))
)
_HYBRID_MLP = Mlp(257, 512, Router(8, renormalise=True, shared=1, shared_gate=True))
_HYBRID_LAYERS = (
    *[Layer(DeltaNet(16, 32, 128, 128, 4), _HYBRID_MLP)] * 3,
    Layer(Attention(16, 2, 256, 256**-0.5, 1e7, qk_norm=True, pass_through_dim=192, gated=True), _HYBRID_MLP),
)
SHAPES = {
    "granite": Spec(49155, 1024, 131072, 1e-6, True, (_GRANITE_LAYER,) * 24, embedding_scale=12.0),
    "qwen3-30b-a3b": Spec(151936, 2048, 40960, 1e-6, False, (_QWEN_LAYER,) * 48),
    "qwen3.6-35b-a3b": Spec(248320, 2048, 262144, 1e-6, False, _HYBRID_LAYERS * 10),
}


def manifest_for(spec: Spec, bits: float = 4, scale_bits: ScaleBits = 8) -> Manifest:
    """Returns the manifest of a model whose matrices have this many bits on average."""
    manifest = Manifest(
        kind="quantised model",
        origin=Origin("random"),
        spec=spec,
        text=TextSettings(None, {}, ()),
        recipe=Recipe("rtn", bits, 0, []),
        scale_bits=scale_bits,
    )
    return manifest.with_widths(even_widths(spec, bits))


class RandomModel(Folder):
    """Acts as the folder of a quantised model, and generates each weight when it is read."""

    def __init__(self, spec: Spec, bits: float = 4, tokenizer: Tokenizer | None = None) -> None:
        self._weights = spec.weights() | coarse_head_weight(spec)
        tokenizer = tokenizer or Tokenizer(BPE({chr(32 + id): id for id in range(min(spec.vocab, 95))}, []))
        empty_check = {"tokens": np.zeros(0, np.int32), "logits": np.zeros((0, spec.vocab), np.float32)}
        self._files = {
            TOKENIZER: tokenizer.to_str().encode(),
            SELF_CHECK: safetensors.numpy.save(empty_check),
        }
        manifest = manifest_for(spec, bits)
        super().__init__(cache_folder() / "random" / digest([spec, bits, tokenizer.to_str()]), manifest)

    def read(self, name: str) -> bytes:
        return self._files[name]

    def weight_reader(self) -> Callable[[str], Stored]:
        def read(name: str) -> Stored:
            bits = self.manifest.bits(name) if name in self.manifest.weights else 0
            return random_weight(self._weights[name], bits, np.random.default_rng(list(name.encode())))

        return read


def random_weight(weight: Weight, bits: int, random: np.random.Generator) -> Stored:
    """The weight is scaled so that a matrix's outputs are about as large as its inputs."""
    rows, inputs = weight.shape[0], weight.shape[-1]

    def near(value: float, *shape: int) -> np.typing.NDArray[np.float32]:
        return np.asarray(random.uniform(0.7, 1.3, shape) * value, np.float32)

    if len(weight.shape) == 1:
        return near(1, inputs)
    if weight.role == "float":
        return np.asarray(random.standard_normal(weight.shape) * inputs**-0.5, np.float32)
    choices = code_range(8 if weight.role == "table" else bits)[1 if bits >= 4 else 0 :]  # Symmetric.
    scale = 1 / (np.std(choices) * inputs**0.5)
    if weight.role == "table":
        return Table(random.integers(-127, 128, weight.shape, np.int8), near(scale, rows))
    padded = round_up(inputs, GROUP)
    steps = random.integers(len(choices), size=(rows, padded), dtype=np.uint8)
    codes = (steps * np.uint8(choices.step) - np.uint8(-choices.start)).view(np.int8)
    scales = near(scale, rows, padded // GROUP).astype(np.float16).view(np.uint16)
    return Matrix(bits, codes, (scales >> SCALE_SHIFT << SCALE_SHIFT).view(np.float16), near(1, inputs))
