"""Where each weight lies in a CPU bundle. It follows from the manifest, and suits every ISA."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from moeedge.backends.cpu.emit import Value
from moeedge.model.spec import LayerNames, Weight
from moeedge.store.folder import part_name
from moeedge.store.manifest import Manifest
from moeedge.store.weights import DRAFT_HEAD, GROUP, round_up

N = TypeVar("N", int, Value)

PANEL = 32  # Rows of a matrix that are stored together. A block is a panel's share of one group.
STEPS = GROUP // 4  # In a block. Each holds four inputs of every row.
# A block's steps are dealt out to this many distant places, as a core that reads several streams at once
# draws about a fifth more from memory than with one.
STREAMS = 4
HALF_PANEL = 32  # Columns of an FP16 matrix that are stored together.
PAGE_BYTES = 4096


def stream_bytes(bits: N) -> N:
    """A block's codes in each stream."""
    return bits * (PANEL * GROUP // 8 // STREAMS)


class Region(NamedTuple):
    """A matrix is its input factors, its streams of codes and its scales. A table has no factors."""

    kind: str  # "matrix", "table", "router" or "vector"
    weight: Weight
    offset: int
    size: int
    rows: int  # With padding, as are the columns.
    columns: int
    bits: int


def file_name(layer: int | None) -> str:
    return f"cpu/{part_name(layer)}.bin"


def regions(manifest: Manifest, layer: int | None) -> dict[str, Region]:
    """The weights in one file, in order."""
    spec, found, offset = manifest.spec, {}, 0
    if layer is None:
        weights = spec.outer_weights() | {DRAFT_HEAD: Weight("output", (spec.vocab, spec.hidden))}
    else:
        # These two gains are folded into the weights that follow them.
        folded = LayerNames(layer).mixer_norm, LayerNames(layer).bank_norm
        weights = {name: weight for name, weight in spec.layer_weights(layer).items() if name not in folded}
    for name, weight in weights.items():
        # An expert starts a page, so that one aligned read fetches all of it.
        offset = round_up(offset, PAGE_BYTES if weight.role == "gate_up" else 64)
        found[name] = _region(weight, offset, 8 if name in manifest.int8 else 4)
        offset += found[name].size
    return found


def file_size(in_file: dict[str, Region]) -> int:
    return round_up(max(region.offset + region.size for region in in_file.values()), PAGE_BYTES)


def _region(weight: Weight, offset: int, bits: int) -> Region:
    rows, columns = weight.shape[0], round_up(weight.shape[-1], GROUP)
    if len(weight.shape) == 1:
        return Region("vector", weight, offset, 4 * columns, 1, columns, 32)
    if weight.role == "table":
        return Region("table", weight, offset, rows * (columns + 4), rows, columns, 8)
    if weight.role == "float":
        rows = round_up(rows, HALF_PANEL)
        return Region("router", weight, offset, 2 * rows * columns, rows, columns, 16)
    rows = round_up(rows, 2 * GROUP if weight.role == "gate_up" else GROUP)
    size = 4 * columns + rows // PANEL * (columns // GROUP) * (STREAMS * stream_bytes(bits) + 2 * PANEL)
    return Region("matrix", weight, offset, size, rows, columns, bits)
