"""Laying weights out in flat files, one for each layer, for a back end's own kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.model.spec import FINAL_NORM, LayerNames, Spec, Weight, bias_of
from moeedge.progress import progress_bar
from moeedge.store.folder import Folder, part_name
from moeedge.store.head import COARSE_HEAD, RESCORED_ROWS, coarse_head_weight
from moeedge.store.manifest import Manifest
from moeedge.store.output import Output
from moeedge.store.weights import Matrix, Stored, dequantise, pad_to, round_up

PAGE_BYTES = 4096
_ALIGNMENT = 256

Gain = NDArray[np.float32] | float


class Region(NamedTuple):
    weight: Weight
    bits: int
    offset: int
    rows: int  # The rows and the columns include padding.
    columns: int
    size: int


Files = dict[int | None, dict[str, Region]]  # By layer. None is the file of the embedding and the head.


@dataclass(frozen=True)
class Layout:
    """Offsets are not stored: they follow from the manifest."""

    folder: str
    measure: Callable[[Weight, int], tuple[int, int, int]]  # From the bits to the rows, columns and size.
    pack: Callable[[Stored, Region, Gain], list[NDArray[Any]]]
    order_rows: Callable[[NDArray[Any], Region], NDArray[Any]]  # Orders and pads them as a matrix's rows.

    def file_name(self, layer: int | None) -> str:
        return f"{self.folder}/{part_name(layer)}.bin"

    def regions(self, manifest: Manifest, layer: int | None) -> dict[str, Region]:
        """Returns the weights in one file, in order."""
        spec = manifest.spec
        if layer is None:
            weights = spec.outer_weights() | coarse_head_weight(spec)
        else:
            # The two norms are folded into the weights that follow them. A bias is stored with its matrix.
            weights = spec.layer_weights(layer)
            biases = [bias_of(name) for name, weight in weights.items() if weight.biased]
            for name in (LayerNames(layer).mixer_norm, LayerNames(layer).mlp_norm, *biases):
                del weights[name]
        found: dict[str, Region] = {}
        offset = 0
        for name, weight in weights.items():
            # An expert starts a page, so that one aligned read fetches all of it.
            offset = round_up(offset, PAGE_BYTES if weight.role == "gate_up" else _ALIGNMENT)
            bits = manifest.bits(name)
            rows, columns, size = self.measure(weight, bits)
            found[name] = Region(weight, bits, offset, rows, columns, size + 4 * rows * weight.biased)
            offset += found[name].size
        return found

    def files(self, manifest: Manifest) -> Files:
        return {layer: self.regions(manifest, layer) for layer in [None, *range(len(manifest.spec.layers))]}

    def pack_file(
        self, manifest: Manifest, layer: int | None, read: Callable[[str], Stored]
    ) -> NDArray[np.uint8]:
        in_file = self.regions(manifest, layer)
        data = np.zeros(file_size(in_file), np.uint8)
        for name, region in in_file.items():
            parts = self.pack(read(name), region, _gain(manifest.spec, layer, name, region.weight, read))
            if region.weight.biased:
                parts.append(self.order_rows(dequantise(read(bias_of(name)))[:, None], region))
            flat = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
            data[region.offset : region.offset + region.size] = np.concatenate(flat)
        return data

    def write(self, model: Folder, output: Output) -> None:
        read = model.weight_reader()
        for layer in progress_bar(self.files(model.manifest), "Packing", unit="file"):
            output.write(self.file_name(layer), self.pack_file(model.manifest, layer, read).data)

    def bytes_per_token(self, manifest: Manifest, files: Files | None = None) -> int:
        """Returns the bytes of weights that a token reads, if routing is as in calibration or else even."""
        shares = {
            name_of(expert): share
            for index, layer in enumerate(manifest.expert_shares())
            for name_of in (LayerNames(index).gate_up, LayerNames(index).down)
            for expert, share in enumerate(layer)
        }
        streamed = sum(
            region.size * shares.get(name, 1)
            for in_file in (files or self.files(manifest)).values()
            for name, region in in_file.items()
            if region.weight.role != "table"
        )
        return int(streamed) + (1 + min(RESCORED_ROWS, manifest.spec.vocab)) * manifest.spec.hidden


def input_factors(matrix: Matrix, region: Region, gain: Gain) -> NDArray[np.float32]:
    """The kernels' Hadamard transform only adds and subtracts, so its 1/8 goes here too."""
    return pad_to(gain / matrix.input_scale / np.float32(8), region.columns)


def file_size(in_file: dict[str, Region]) -> int:
    return round_up(max(region.offset + region.size for region in in_file.values()), PAGE_BYTES)


def _gain(spec: Spec, layer: int | None, name: str, weight: Weight, read: Callable[[str], Stored]) -> Gain:
    """Returns the factor for this weight's input, after that input has been divided by its RMS."""
    if layer is None:
        return dequantise(read(FINAL_NORM)) * spec.logit_scale if name == COARSE_HEAD else spec.logit_scale
    if weight.role in ("query", "key", "value", "input", "rates"):
        return dequantise(read(LayerNames(layer).mixer_norm))
    if weight.role == "gate_up" or name == LayerNames(layer).router:
        return dequantise(read(LayerNames(layer).mlp_norm))
    return 1.0
