"""The names and shapes of a model's weights and states."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

EMBEDDING, FINAL_NORM, HEAD = "embedding", "final_norm", "head"

# "table" is looked up by row, "float" is never quantised, and the rest are matrices.
Role = Literal["table", "float", "query", "key", "value", "input", "rates", "output", "gate_up", "down"]


class Weight(NamedTuple):
    role: Role
    shape: tuple[int, ...]
    share: float = 1.0  # The share of tokens that read it, if routing is even.
    biased: bool = False  # A matrix with a bias, whose name is given by `bias_of`.
    norm: str | None = None  # The RMS norm just before it, whose gains are folded into it when it is stored.
    parts: int = 1  # A gated expert's first matrix has two: the gate's rows, and then the up projection's.


class StateSpec(NamedTuple):
    """A tensor that a mixer keeps for each sequence."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    per_position: bool = False  # It is a KV cache, which has this [heads, channels] for every position.
    # In a KV cache, the most positions that a token reads. In any other state, how far it can go back.
    window: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def vector(length: int) -> Weight:
    return Weight("float", (length,))


def after_norm(norm: str, matrices: dict[str, Weight]) -> dict[str, Weight]:
    """Returns the norm's gains, and then the matrices that read its result."""
    weights: dict[str, Weight] = {}
    for name, matrix in matrices.items():
        weights |= {norm: vector(matrix.shape[1]), name: matrix._replace(norm=norm)}
    return weights


def bias_of(name: str) -> str:
    return f"{name}_bias"


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


class LayerNames:
    """The names of one layer's weights and states. Its mixer and its MLP say which of them it has.

    The strings are part of the stored formats, so some differ from the attributes' names.
    """

    def __init__(self, index: int, *, is_dense: bool = False) -> None:
        """With `is_dense`, these are the names of the dense MLP that runs beside the layer's experts."""
        self.index, self.is_dense = index, is_dense
        self.prefix = prefix = f"layers.{index}" + ".dense" * is_dense
        self.mixer_norm, self.mlp_norm = f"{prefix}.mixer_norm", f"{prefix}.bank_norm"
        self.query, self.key, self.value = f"{prefix}.query", f"{prefix}.key", f"{prefix}.value"
        self.query_norm, self.key_norm = f"{prefix}.query_norm", f"{prefix}.key_norm"
        self.value_norm = f"{prefix}.value_norm"
        self.query_down, self.query_content = f"{prefix}.query_down", f"{prefix}.query_content"
        self.gate = f"{prefix}.gate"
        self.sinks = f"{prefix}.sinks"
        self.taps, self.conv_bias = f"{prefix}.taps", f"{prefix}.conv_bias"
        self.qkv = f"{prefix}.joint"
        self.rates, self.decay = f"{prefix}.rates", f"{prefix}.decay"
        self.output, self.output_norm = f"{prefix}.output", f"{prefix}.output_norm"
        self.router, self.router_norm = f"{prefix}.router", f"{prefix}.router_norm"
        self.post_mixer_norm, self.post_mlp_norm = f"{prefix}.post_mixer_norm", f"{prefix}.post_mlp_norm"
        self.branch_norm, self.layer_scale = f"{prefix}.branch_norm", f"{prefix}.layer_scale"
        self.key_cache, self.value_cache = f"{prefix}.key cache", f"{prefix}.value cache"
        self.conv_state, self.recurrent_state = f"{prefix}.conv state", f"{prefix}.recurrent state"
        self.embedding_norm, self.from_embedding = f"{prefix}.embedding_norm", f"{prefix}.from_embedding"
        self.hidden_norm, self.from_hidden = f"{prefix}.hidden_norm", f"{prefix}.from_hidden"
        self.head_norm = f"{prefix}.head_norm"

    @property
    def dense(self) -> LayerNames:
        return LayerNames(self.index, is_dense=True)

    def key_ups(self, heads: int) -> list[str]:
        return [f"{self.prefix}.key_up_{head}" for head in range(heads)]

    def value_ups(self, heads: int) -> list[str]:
        return [f"{self.prefix}.value_up_{head}" for head in range(heads)]

    def mtp(self, hidden: int) -> dict[str, Weight]:
        """What an MTP head has besides its layer."""
        norms = dict.fromkeys((self.embedding_norm, self.hidden_norm, self.head_norm), vector(hidden))
        return norms | dict.fromkeys(
            (self.from_embedding, self.from_hidden), Weight("output", (hidden, hidden))
        )

    def gate_up(self, expert: int) -> str:
        return f"{self.prefix}.experts.{expert}.gate_up"

    def down(self, expert: int) -> str:
        return f"{self.prefix}.experts.{expert}.down"
