"""Pieces that several kernels use."""

import triton
import triton.language as tl

from moeedge.backends.cuda.state import STATE_WORDS

COUNT, POSITION, CONTEXT, ROW, SEED, TOP_K, TOP_P, MIN_P, TEMPERATURE, PENALTY, TOKENS = map(
    tl.constexpr, range(STATE_WORDS + 1)
)


@triton.jit
def load_float(state: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(state + field).to(tl.float32, bitcast=True)


@triton.jit
def inverse_rms(squares: tl.tensor, width: tl.constexpr, eps: tl.constexpr) -> tl.tensor:
    # The last term turns an overflow into NaN, so that it cannot pass as zeros.
    return tl.rsqrt(squares / width + eps) + squares * 0


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True in just one of the programs that share a counter, once all have stored their parts.

    That one joins the parts, in a fixed order, which saves a launch. It leaves the counter at zero.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    if last:
        tl.store(counter, 0)
    tl.debug_barrier()
    return last


@triton.jit
def load_part(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """What another program of this launch stored, which must not come from this core's cache."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")
