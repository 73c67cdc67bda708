"""Finding a matrix, and transforming its input."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.shared import load_row, rms_scale


@triton.jit
def find_matrix(weights: tl.tensor, entry: tl.tensor, INPUTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Reads a matrix's entry in its bank. layout.py describes the parts. The input factors come loaded."""
    start = weights + tl.multiple_of(tl.load(entry), 64)
    planes = tl.load(entry + 1)
    rows = tl.multiple_of(tl.load(entry + 2), 128)
    factors = load_row(start.to(tl.pointer_type(tl.float32)), INPUTS)
    codes = start + INPUTS
    scales = (codes + planes * rows * (INPUTS // 8)).to(tl.pointer_type(tl.float16))
    biases = (scales + planes * rows * (INPUTS // 64)).to(tl.pointer_type(tl.float32))
    return factors, codes, scales, biases, planes, rows


@triton.jit
def transform(
    source: tl.tensor,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    UP_AT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    """Loads a row of WIDTH values, multiplies it by a matrix's factors, and applies the Hadamard transform.

    With EPS, it applies RMSNorm first. With UP_AT, it applies SwiGLU first, and the up values start there.
    """
    at = tl.arange(0, factors.shape[0])
    x = tl.load(source + at, at < WIDTH, 0.0)
    if EPS > 0:
        x *= rms_scale(x, WIDTH, EPS)
    if UP_AT:
        up = tl.load(source + UP_AT + at, at < WIDTH, 0.0)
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
