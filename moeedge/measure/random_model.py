"""Random quantised weights with realistic scales, to time and test a model's shape without its files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
import safetensors.numpy
from msgspec.structs import replace
from tokenizers import Tokenizer
from tokenizers.models import BPE

from moeedge.model.spec import Attention, Layer, Mlp, Router, Spec, Weight
from moeedge.model.text import TOKENIZER, TextSettings
from moeedge.store.cache import cache_folder, digest
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.head import coarse_head_weight
from moeedge.store.manifest import Manifest, Origin, Recipe
from moeedge.store.weights import GROUP, Matrix, Stored, Table, round_up

_GRANITE_LAYER = Layer(Attention(16, 8, 64, 1 / 64, 1.5e6), Mlp(32, 512, Router(8, renormalise=True)))
_QWEN_LAYER = Layer(
    Attention(32, 4, 128, 128**-0.5, 1e6, qk_norm=True), Mlp(128, 768, Router(8, renormalise=True))
)
SHAPES = {
    "granite": Spec(49155, 1024, 131072, 1e-6, True, (_GRANITE_LAYER,) * 24, embedding_scale=12.0),
    "qwen3-30b-a3b": Spec(151936, 2048, 40960, 1e-6, False, (_QWEN_LAYER,) * 48),
}


def manifest_for(spec: Spec, int8: Iterable[str]) -> Manifest:
    text = TextSettings(None, {}, ())
    recipe = Recipe("rtn", 4, 0, [])
    return Manifest(
        kind="bundle", origin=Origin("random"), spec=spec, text=text, recipe=recipe, int8=frozenset(int8)
    )


class RandomModel(Folder):
    """Acts as the folder of a quantised model, and generates each weight when it is read."""

    def __init__(self, spec: Spec, bits: Literal[4, 8] = 4, tokenizer: Tokenizer | None = None) -> None:
        self._weights = spec.weights() | coarse_head_weight(spec)
        tokenizer = tokenizer or Tokenizer(BPE({chr(32 + id): id for id in range(min(spec.vocab, 95))}, []))
        empty_check = {"tokens": np.zeros(0, np.int32), "logits": np.zeros((0, spec.vocab), np.float32)}
        self._files = {
            TOKENIZER: tokenizer.to_str().encode(),
            SELF_CHECK: safetensors.numpy.save(empty_check),
        }
        manifest = manifest_for(spec, self._weights if bits == 8 else [])
        manifest = replace(manifest, kind="quantised model", recipe=replace(manifest.recipe, bits=bits))
        super().__init__(cache_folder() / "random" / digest([spec, bits, tokenizer.to_str()]), manifest)

    def read(self, name: str) -> bytes:
        return self._files[name]

    def weight_reader(self) -> Callable[[str], Stored]:
        return lambda name: random_weight(
            self._weights[name], self.manifest.bits(name), np.random.default_rng(list(name.encode()))
        )


def random_weight(weight: Weight, bits: int, random: np.random.Generator) -> Stored:
    """The weight is scaled so that a matrix's outputs are about as large as its inputs."""
    rows, inputs = weight.shape[0], weight.shape[-1]

    def near(value: float, *shape: int) -> np.typing.NDArray[np.float32]:
        return np.asarray(random.uniform(0.7, 1.3, shape) * value, np.float32)

    if len(weight.shape) == 1:
        return near(1, inputs)
    if weight.role == "float":
        return np.asarray(random.standard_normal(weight.shape) * inputs**-0.5, np.float32)
    max_code = 7 if bits == 4 and weight.role != "table" else 127
    padded = round_up(inputs, GROUP)
    scale = (3 / inputs) ** 0.5 / max_code
    if weight.role == "table":
        return Table(random.integers(-max_code, max_code + 1, weight.shape, np.int8), near(scale, rows))
    codes = random.integers(-max_code, max_code + 1, (rows, padded), np.int8)
    return Matrix(
        bits,
        codes,
        near(scale, rows, padded // GROUP if bits == 4 else 1).astype(np.float16),
        near(1, inputs),
    )
