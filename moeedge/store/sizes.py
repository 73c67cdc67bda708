"""How large a quantised model will be, before it is made."""

from __future__ import annotations

import math

from moeedge.model.spec import Spec, Weight
from moeedge.store.head import coarse_head_weight
from moeedge.store.manifest import Manifest
from moeedge.store.trace import trace_size
from moeedge.store.weights import GROUP, round_up

CHECK_TOKENS = 8
# With no limit given, how far INT8 may raise the size, and the bytes that a token reads.
DEFAULT_SPARE = 0.03

# Upper bounds on what describes the weights: safetensors headers, the manifest and the calibration record.
_PER_WEIGHT, _PER_LAYER, _PER_MODEL = 560, 800, 2048


def stored_size(weight: Weight, bits: int) -> int:
    rows, inputs = weight.shape[0], weight.shape[-1]
    if weight.role == "float":
        return 4 * math.prod(weight.shape)
    if weight.role == "table":
        return rows * (inputs + 4)
    padded = round_up(inputs, GROUP)
    return 4 * inputs + rows * (padded // 2 + 2 * padded // GROUP if bits == 4 else padded + 2)


def model_size(manifest: Manifest, other_bytes: int) -> int:
    """Of the whole folder: never too low, and a few hundred bytes a matrix too high."""
    spec = manifest.spec
    weights = spec.weights() | coarse_head_weight(spec)
    stored = sum(stored_size(weight, manifest.bits(name)) + _PER_WEIGHT for name, weight in weights.items())
    return stored + check_size(spec) + _PER_LAYER * len(spec.layers) + _PER_MODEL + other_bytes


def check_size(spec: Spec) -> int:
    """Of the files that the self-check reads."""
    return 4 * CHECK_TOKENS * spec.vocab + trace_size(spec)
