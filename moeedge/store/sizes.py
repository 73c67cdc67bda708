"""How large a quantised model is, and how much of it a token reads, from its manifest alone."""

from __future__ import annotations

import math

from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec
from moeedge.store.layout import stored_matrices
from moeedge.store.manifest import Manifest
from moeedge.store.trace import trace_size
from moeedge.store.weights import WIDTHS

# Upper bounds on the bytes of metadata, in the manifest and the calibration record.
_PER_WEIGHT, _PER_LAYER, _PER_MODEL = 280, 900, 2048


def model_size(manifest: Manifest, other_bytes: int) -> int:
    """Returns an upper bound on the whole folder's size. It is a few dozen bytes too high per matrix."""
    spec = manifest.spec
    weights = sum(entry.size + _PER_WEIGHT for entry in manifest.weights.values())
    return weights + trace_size(spec) + _PER_LAYER * len(spec.layers) + _PER_MODEL + other_bytes


def bytes_per_token(manifest: Manifest) -> int:
    """Returns the bytes of weights that a token reads, if routing is as in calibration or else even."""
    shares = matrix_shares(manifest.expert_shares())
    streamed = sum(
        region.read_size * shares.get(name, 1)
        for name, region in manifest.all_regions().items()
        if region.weight.role != "table" and region.weight.share
    )
    table_rows = 1 + min(manifest.rescored_rows, manifest.spec.vocab)  # The embedding and the shortlist.
    return int(streamed) + table_rows * manifest.spec.hidden


def matrix_shares(expert_shares: list[list[float]]) -> dict[str, float]:
    """Returns the share of tokens that read each routed matrix, from the shares of each layer's experts."""
    return {
        name_of(expert): share
        for index, layer in enumerate(expert_shares)
        for name_of in (LayerNames(index).gate_up, LayerNames(index).down)
        for expert, share in enumerate(layer)
    }


def average_bits(manifest: Manifest) -> float:
    counts = {name: math.prod(weight.shape) for name, weight in stored_matrices(manifest.spec).items()}
    return sum(manifest.bits(name) * count for name, count in counts.items()) / sum(counts.values())


def even_widths(spec: Spec, bits: float) -> dict[str, int]:
    """Returns widths with about this average. Matrices of each shape alternate between the nearest two."""
    narrow = max(width for width in WIDTHS if width <= bits)
    wide = min(width for width in WIDTHS if width >= bits)
    owed: dict[object, float] = {}
    widths = {}
    for name, weight in stored_matrices(spec).items():
        alike = weight._replace(norm=None)
        wanted = bits + owed.get(alike, 0)
        widths[name] = wide if wanted > (narrow + wide) / 2 else narrow
        owed[alike] = wanted - widths[name]
    return widths
