"""Where each weight lies in a model's files. There is one file for each layer, and one for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from moeedge.model.fields import Frozen
from moeedge.model.names import Weight, bias_of
from moeedge.model.spec import Spec
from moeedge.store.head import coarse_head_weight
from moeedge.store.planes import PANEL
from moeedge.store.weights import GROUP, ScaleBits, round_up

WEIGHTS = "weights"  # The folder of these files.
PAGE_BYTES = 4096
_ALIGNMENT = 256


class WeightEntry(Frozen, frozen=True, array_like=True):
    """A weight's place in its file. Its size and its checksum include the padding after it."""

    bits: int
    offset: int
    size: int
    xxh3: str = ""


class Region(NamedTuple):
    """A weight's shape as it is stored. The rows and the columns include padding."""

    weight: Weight
    bits: int
    scale_bits: ScaleBits
    rows: int
    columns: int
    rotated: bool = True

    @classmethod
    def of(cls, weight: Weight, bits: int, scale_bits: ScaleBits, rotated: bool = True) -> Region:
        rows, columns = weight.shape[0], round_up(weight.shape[-1], GROUP)
        if len(weight.shape) == 1:
            rows = 1
        elif weight.role != "table":
            rows = round_up(rows, PANEL if weight.role == "float" else weight.parts * GROUP)
        return cls(
            weight, {"float": 32, "table": 8}.get(weight.role, bits), scale_bits, rows, columns, rotated
        )

    @property
    def size(self) -> int:
        """The bytes that it takes, with its bias."""
        values = self.rows * self.columns * self.bits // 8
        if not is_matrix(self.weight):
            return values + 4 * self.rows * (self.weight.role == "table")
        scales = self.rows * self.columns // GROUP * self.scale_bits // 8
        return 4 * self.columns + values + scales + 4 * self.rows * self.weight.biased

    @property
    def read_size(self) -> int:
        """The bytes that the kernels read to apply it. They need only the first half of a router."""
        return self.size // 2 if self.weight.role == "float" and self.rows > 1 else self.size


def is_matrix(weight: Weight) -> bool:
    """Whether the weight has codes of a width that may be chosen."""
    return weight.role not in ("float", "table")


def weights_file(layer: int | None, folder: str = WEIGHTS) -> str:
    return f"{folder}/outer.bin" if layer is None else f"{folder}/layer-{layer:03}.bin"


def file_layers(spec: Spec) -> list[int | None]:
    """Returns each file's layer. None stands for the file of the embedding and the head."""
    return [None, *range(len(spec.all_layers))]


def weights_in(spec: Spec, layer: int | None) -> dict[str, Weight]:
    """Returns the weights in one file, in order."""
    if layer is None:
        return spec.outer_weights() | coarse_head_weight(spec)
    # Most norms are folded into the weights that follow them. A bias is stored with its matrix.
    weights = spec.layer_weights(layer)
    folded = {each.norm for each in weights.values()} | {bias_of(x) for x in weights if weights[x].biased}
    return {name: weight for name, weight in weights.items() if name not in folded}


def stored_weights(spec: Spec) -> dict[str, Weight]:
    return {name: weight for layer in file_layers(spec) for name, weight in weights_in(spec, layer).items()}


def stored_matrices(spec: Spec) -> dict[str, Weight]:
    """Returns those whose widths are chosen, which leaves out an MTP head's."""
    return {
        name: weight for name, weight in stored_weights(spec).items() if is_matrix(weight) and weight.share
    }


def _mtp_bits(weight: Weight) -> int:
    """An MTP head's errors cost only speed, so its widths are fixed."""
    return 0 if weight.share else 4 if weight.role in ("gate_up", "down") else 6


def place_weights(spec: Spec, widths: Mapping[str, int], scale_bits: ScaleBits) -> dict[str, WeightEntry]:
    """Returns every weight's entry, with no checksum yet. `widths` has the bits of each matrix."""
    entries: dict[str, WeightEntry] = {}
    for layer in file_layers(spec):
        weights = weights_in(spec, layer)
        regions = {
            name: Region.of(each, widths.get(name, _mtp_bits(each)), scale_bits)
            for name, each in weights.items()
        }
        entries |= place_in_file(weights, {name: (x.bits, x.size) for name, x in regions.items()})
    return entries


def place_in_file(weights: dict[str, Weight], sizes: dict[str, tuple[int, int]]) -> dict[str, WeightEntry]:
    """Places weights with these bits and bytes. An expert starts a page, so one aligned read fetches it."""
    entries = {}
    offset = 0
    following = [weight.role for weight in weights.values()][1:]
    for name, role in zip(weights, [*following, None], strict=True):
        bits, size = sizes[name]
        stop = round_up(offset + size, PAGE_BYTES if role in ("gate_up", None) else _ALIGNMENT)
        entries[name] = WeightEntry(bits, offset, stop - offset)
        offset = stop
    return entries
