"""The list of an export's graphs. docs/formats.md describes their inputs and outputs."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec

from moeedge.model.fields import Frozen
from moeedge.model.mixers import Attention
from moeedge.store.folder import Folder

FOLDER = "onnx/"
INDEX, TABLES = f"{FOLDER}graphs.json", f"{FOLDER}tables.safetensors"
GROUPER = "group"
TOKENS, CAPACITY = "tokens", "capacity"
STATES = (
    "history",
    "memory",
)  # The convolution and recurrent states. Each has an output with `next_` before it.

# The most tokens in one run of a trunk, and in one run of the head.
CHUNK, HEAD_CHUNK = 256, 64
DELTA_CHUNK = 64  # A model with a recurrence uses this as its chunk, as DeltaNet's cost grows with the cube.
# The KV cache's capacity is a multiple of the minimum. An engine must be built for a maximum.
MIN_CAPACITY, MAX_CAPACITY = 128, 16384

Precision = Literal["fp16", "fp32"]


class Port(Frozen, frozen=True):
    dtype: Literal["float16", "float32", "int32"]
    shape: tuple[int | str, ...]


class GraphEntry(Frozen, frozen=True):
    files: tuple[str, ...]  # The graph, then its external data if it has any.
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    weight_bytes: int


class Index(Frozen, frozen=True):
    precision: Precision
    axes: dict[str, tuple[int, int, int]]  # The least, the usual and the most of each named axis.
    graphs: dict[str, GraphEntry]

    @property
    def kv_dtype(self) -> str:
        return "float16" if self.precision == "fp16" else "float32"


def queries_axis(mixer: Attention) -> str:
    """It has a row for each token and each head of a GQA group."""
    return f"queries_{mixer.gqa_group}"


def trunk_name(layer: int) -> str:
    """A trunk ends the layer before, and runs its own up to the router. The last one runs the head."""
    return f"trunk-{layer:03}"


def expert_name(layer: int, expert: int) -> str:
    return f"layer-{layer:03}/expert-{expert:03}"


def read_index(bundle: Folder) -> Index:
    return msgspec.json.decode(bundle.read(INDEX), type=Index)


def checked_path(bundle: Folder, entry: GraphEntry) -> Path:
    """The libraries open graphs by path, to find their external data."""
    for name in entry.files:
        bundle.read(name)
    return bundle.location / entry.files[0]
