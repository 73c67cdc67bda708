"""Transforming a matrix's input."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.shared import rms_scale
from moeedge.backends.cuda.kernels.weights import GROUP


@triton.jit
def transform(
    source: tl.tensor,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    SWIGLU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    """Loads a row of WIDTH values, multiplies it by a matrix's factors, and applies the Hadamard transform.

    With EPS, it applies RMSNorm first. With SWIGLU, groups of gate values and up values alternate.
    """
    at = tl.arange(0, factors.shape[0])
    source += at + at // GROUP * GROUP if SWIGLU else at
    x = tl.load(source, at < WIDTH, 0.0)
    if EPS > 0:
        x *= rms_scale(x, WIDTH, EPS)
    if SWIGLU:
        up = tl.load(source + GROUP, at < WIDTH, 0.0)
        if LIMIT > 0:  # Unlike tl.minimum, tl.where keeps a NaN.
            x = tl.where(x > LIMIT, LIMIT, x)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        x *= tl.sigmoid(ALPHA * x) * (up + SHIFT if SHIFT != 0 else up)
    x *= factors
    for stage in tl.static_range(6):  # Each stage turns pairs (a, b) into (a + b, a - b).
        pairs = tl.reshape(x, [x.shape[0] >> stage + 1, 2, 1 << stage])
        twice_if_second = 2.0 * tl.arange(0, 2)[None, :, None]
        x = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_if_second * pairs, x.shape)
    return x
