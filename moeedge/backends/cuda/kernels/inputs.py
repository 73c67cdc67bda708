"""Finding a matrix, and transforming its input."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.shared import inverse_rms


@triton.jit
def find_matrix(weights: tl.tensor, entry: tl.tensor, INPUTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """From its entry in a bank's table. layout.py describes the parts."""
    start = tl.multiple_of(tl.load(entry), 64)
    planes = tl.load(entry + 1)
    rows = tl.multiple_of(tl.load(entry + 2), 128)
    factors = (weights + start).to(tl.pointer_type(tl.float32))
    codes = weights + start + INPUTS
    scales = (codes + planes * rows * (INPUTS // 8)).to(tl.pointer_type(tl.float16))
    return factors, codes, scales, planes, rows


@triton.jit
def find_biases(scales: tl.tensor, planes: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return (scales + planes * rows * (INPUTS // 64)).to(tl.pointer_type(tl.float32))


@triton.jit
def transform(
    source: tl.tensor,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
    UP_AT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    """One row as a matrix wants it: [SPAN] values, of which the first WIDTH count.

    With EPS, the row is normalised first. With UP_AT, it holds gates, and from there on the values they gate.
    """
    at = tl.arange(0, SPAN)
    x = tl.load(source + at, at < WIDTH, 0.0)
    if EPS > 0:
        x *= inverse_rms(tl.sum(x * x), WIDTH, EPS)
    if UP_AT:
        up = tl.load(source + UP_AT + at, at < WIDTH, 0.0)
        if LIMIT > 0:  # In a form that keeps a NaN.
            x = tl.where(x > LIMIT, LIMIT, x)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        x *= tl.sigmoid(ALPHA * x) * (up + SHIFT if SHIFT != 0 else up)
    x *= tl.load(factors + at, at < WIDTH, 0.0)
    for stage in tl.static_range(6):  # The Hadamard transform: each pair (a, b) becomes (a + b, a - b).
        x = _butterfly(x, SPAN, 1 << stage)
    return x


@triton.jit
def _butterfly(x: tl.tensor, SPAN: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(x, [SPAN // (2 * DISTANCE), 2, DISTANCE])
    twice_if_second = 2.0 * tl.arange(0, 2)[None, :, None]
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_if_second * pairs, [SPAN])
