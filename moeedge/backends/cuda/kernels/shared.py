"""Pieces that several kernels use."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
span = triton.next_power_of_2  # The length of a Triton tensor must be a power of two.


@triton.jit
def load_row(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads WIDTH values, and pads them with zeros."""
    at = tl.arange(0, span(WIDTH))
    return tl.load(start + at, at < WIDTH, 0)


@triton.jit
def store_row(start: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    at = tl.arange(0, span(WIDTH))
    tl.store(start + at, x, at < WIDTH)


@triton.jit
def rms_scale(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    squares = tl.sum(x * x, -1, keep_dims=len(x.shape) > 1)
    # The last term turns an overflow into NaN. Without it, the result would be a row of zeros.
    return tl.rsqrt(squares / WIDTH + EPS) + squares * 0


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "silu":
        x *= sigmoid(x)
    return x


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Is true only in the last of the programs that share a counter. It sets the counter back to zero.

    All the programs have then stored their parts. The last joins them in a fixed order, which saves a launch.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    if last:
        tl.store(counter, 0)
    tl.debug_barrier()
    return last


@triton.jit
def load_part(pointers: tl.tensor, mask: tl.tensor = None, other: tl.constexpr = None) -> tl.tensor:
    """Loads what another program of this launch stored. It skips the L1 cache, which may be out of date."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")
