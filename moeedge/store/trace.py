"""What the reference back end computed on a fixed text, for the self-check. docs/formats.md describes it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.model.spec import Spec

TRACE = "trace.safetensors"

# This many tokens span more than one prefill chunk, several tiles of a product and several attention splits.
TRACE_TOKENS = 584
SKETCH_WIDTH, TOP_LOGITS = 8, 16


class Trace(NamedTuple):
    tokens: NDArray[np.int32]
    sketches: NDArray[np.float16]  # [1 + mixers + MLPs, tokens, SKETCH_WIDTH]
    experts: NDArray[np.int16]  # [tokens, every router's choices side by side]
    gates: NDArray[np.float16]
    top_tokens: NDArray[np.int32]  # [tokens, TOP_LOGITS]
    top_logits: NDArray[np.float32]  # [tokens, TOP_LOGITS + 1]: those tokens' logits, then the log-sum-exp.
    rounding: NDArray[np.float32]  # [operations, 2]: the mean and the worst error that INT8 inputs cause.


def trace_shapes(spec: Spec, tokens: int) -> list[tuple[int, ...]]:
    routed = [layer.mlp for layer in spec.layers if layer.mlp.router]
    residuals = 1 + sum(layer.has_mixer + bool(layer.mlp.experts) for layer in spec.layers)
    choices = sum(mlp.active for mlp in routed)
    top = min(TOP_LOGITS, spec.vocab)
    return [
        (tokens,),
        (residuals, tokens, min(SKETCH_WIDTH, spec.hidden)),
        (tokens, choices),
        (tokens, choices),
        (tokens, top),
        (tokens, top + 1),
        (residuals + 2 * len(routed) + 1, 2),
    ]


def trace_size(spec: Spec) -> int:
    """Returns the size of the trace's file, with an allowance for its header."""
    shapes = trace_shapes(spec, min(TRACE_TOKENS, spec.max_positions))
    return 1024 + sum(
        int(np.prod(shape)) * size for shape, size in zip(shapes, (4, 2, 2, 2, 4, 4, 4), strict=True)
    )
