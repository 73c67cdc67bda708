"""Quantised weights that are random but well scaled, for timing and testing a shape with no model files."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moeedge.model.spec import Attention, Bank, Layer, Router, Spec, Weight
from moeedge.model.text import TextSettings
from moeedge.store.manifest import Manifest, Origin, Recipe
from moeedge.store.weights import GROUP, Matrix, Stored, Table, round_up

_GRANITE_LAYER = Layer(Attention(16, 8, 64, 1 / 64, 1.5e6), Bank(32, 512, Router(8, renormalise=True)))
_QWEN_LAYER = Layer(
    Attention(32, 4, 128, 128**-0.5, 1e6, qk_norm=True), Bank(128, 768, Router(8, renormalise=True))
)
SHAPES = {
    "granite": Spec(49155, 1024, 131072, 1e-6, True, (_GRANITE_LAYER,) * 24, embedding_scale=12.0),
    "qwen3-30b-a3b": Spec(151936, 2048, 40960, 1e-6, False, (_QWEN_LAYER,) * 48),
}


def manifest_for(spec: Spec, int8: Iterable[str]) -> Manifest:
    text, recipe = TextSettings(None, {}, ()), Recipe("rtn", 4, 0, [])
    return Manifest(
        kind="bundle", origin=Origin("random"), spec=spec, text=text, recipe=recipe, int8=frozenset(int8)
    )


def random_weight(weight: Weight, bits: int, random: np.random.Generator) -> Stored:
    """A product's outputs come out about as large as its inputs."""
    rows, inputs = weight.shape[0], weight.shape[-1]

    def near(value: float, *shape: int) -> np.typing.NDArray[np.float32]:
        return np.asarray(random.uniform(0.7, 1.3, shape) * value, np.float32)

    if len(weight.shape) == 1:
        return near(1, inputs)
    if weight.role == "float":
        return np.asarray(random.standard_normal(weight.shape) * inputs**-0.5, np.float32)
    highest, padded = 7 if bits == 4 and weight.role != "table" else 127, round_up(inputs, GROUP)
    step = (3 / inputs) ** 0.5 / highest
    if weight.role == "table":
        return Table(random.integers(-highest, highest + 1, weight.shape, np.int8), near(step, rows))
    codes = random.integers(-highest, highest + 1, (rows, padded), np.int8)
    return Matrix(
        bits, codes, near(step, rows, padded // GROUP if bits == 4 else 1).astype(np.float16), near(1, inputs)
    )
