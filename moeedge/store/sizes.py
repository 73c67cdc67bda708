"""How large a quantised model will be, and how much of it a token will read, before it is made."""

from __future__ import annotations

import math

from moeedge.model.spec import LayerNames, Spec, Weight, bias_of
from moeedge.store.head import RESCORED_ROWS, coarse_head_weight
from moeedge.store.manifest import Manifest
from moeedge.store.trace import trace_size
from moeedge.store.weights import GROUP, round_up

CHECK_TOKENS = 8
# When no limit is given, INT8 may raise the size, and the bytes that a token reads, by this fraction.
DEFAULT_SPARE = 0.03

# Upper bounds on the bytes of metadata: safetensors headers, the manifest and the calibration record.
_PER_WEIGHT, _PER_LAYER, _PER_MODEL = 560, 800, 2048


def stored_size(weight: Weight, bits: int) -> int:
    """Returns the bytes of a weight's tensors in a quantised model's files."""
    rows, inputs = weight.shape[0], weight.shape[-1]
    if weight.role == "float":
        return 4 * math.prod(weight.shape)
    if weight.role == "table":
        return rows * (inputs + 4)
    padded = round_up(inputs, GROUP)
    return 4 * inputs + rows * (padded // 2 + 2 * padded // GROUP if bits == 4 else padded + 2)


def read_size(weight: Weight, bits: int) -> int:
    """Returns the bytes that are read to apply a weight, with its bias. The weight must not be a table.

    This differs from the stored size. Kernels work on whole groups of rows as well as of inputs, they read
    a scale for each group at either width, and they read a router as FP16.
    """
    inputs = round_up(weight.shape[-1], GROUP)
    if len(weight.shape) == 1:
        return 4 * inputs
    if weight.role == "float":
        return 2 * round_up(weight.shape[0], GROUP // 2) * inputs
    rows = round_up(weight.shape[0], 2 * GROUP if weight.role == "gate_up" else GROUP)
    codes, scales = rows * inputs * bits // 8, 2 * rows * inputs // GROUP
    input_scale, bias = 4 * inputs, 4 * rows * weight.biased
    return codes + scales + input_scale + bias


def read_per_token(manifest: Manifest) -> int:
    """Returns the bytes of weights that one token reads, if all experts are chosen equally often."""
    spec = manifest.spec
    weights = coarse_head_weight(spec) | spec.weights()
    # These are folded into a matrix when a bundle is built, and are not read on their own.
    folded = {bias_of(name) for name, weight in weights.items() if weight.biased}
    for names in map(LayerNames, range(len(spec.layers))):
        folded |= {names.mixer_norm, names.mlp_norm}
    whole_weights = sum(
        read_size(weight, manifest.bits(name)) * weight.share
        for name, weight in weights.items()
        if weight.role != "table" and name not in folded
    )
    table_rows = 1 + min(RESCORED_ROWS, spec.vocab)  # The token's embedding, and the head's shortlist.
    return int(whole_weights) + table_rows * spec.hidden


def model_size(manifest: Manifest, other_bytes: int) -> int:
    """Returns an upper bound on the whole folder's size. It is a few hundred bytes too high per matrix."""
    spec = manifest.spec
    weights = spec.weights() | coarse_head_weight(spec)
    stored = sum(stored_size(weight, manifest.bits(name)) + _PER_WEIGHT for name, weight in weights.items())
    return stored + check_size(spec) + _PER_LAYER * len(spec.layers) + _PER_MODEL + other_bytes


def check_size(spec: Spec) -> int:
    """Returns the size of the files that the self-check reads."""
    return 4 * CHECK_TOKENS * spec.vocab + trace_size(spec)
