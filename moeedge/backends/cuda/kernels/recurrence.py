"""The gated delta rule, token by token."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import COUNT


@triton.jit
def delta_rule(
    state: tl.tensor,
    qkv: tl.tensor,
    beta_decay: tl.tensor,
    target: tl.tensor,
    decay: tl.tensor,
    memories: tl.tensor,
    STRIDE: tl.constexpr,
    BETA_DECAY_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_SPAN: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program takes a STRIP of one head's value channels, and holds their memory in registers."""
    wait_for_previous_kernel()
    head = tl.program_id(0)
    channel = tl.program_id(1) * STRIP + tl.arange(0, STRIP)
    at = tl.arange(0, KEY_SPAN)
    places = memories + (head * VALUE_DIM + channel[:, None]) * KEY_DIM + at[None, :]
    inside = (channel < VALUE_DIM)[:, None] & (at < KEY_DIM)[None, :]
    memory, factor, bias = tl.load(places, inside, 0.0), tl.load(decay + head), tl.load(decay + HEADS + head)
    queries, column = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + at, head * VALUE_DIM + channel
    for token in range(tl.load(state + COUNT)):
        query = _unit(tl.load(queries + token * STRIDE, at < KEY_DIM, 0.0), EPS) * KEY_DIM**-0.5
        key = _unit(tl.load(queries + token * STRIDE + KEY_HEADS * KEY_DIM, at < KEY_DIM, 0.0), EPS)
        value = tl.load(qkv + token * STRIDE + 2 * KEY_HEADS * KEY_DIM + column, channel < VALUE_DIM, 0.0)
        beta = tl.sigmoid(tl.load(beta_decay + token * BETA_DECAY_STRIDE + head))
        memory *= tl.exp(
            -factor * _softplus(tl.load(beta_decay + token * BETA_DECAY_STRIDE + HEADS + head) + bias)
        )
        memory += (beta * (value - tl.sum(memory * key[None, :], 1)))[:, None] * key[None, :]
        tl.store(
            target + token * TARGET_STRIDE + column, tl.sum(memory * query[None, :], 1), channel < VALUE_DIM
        )
    tl.store(places, memory, inside)


@triton.jit
def _unit(x: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # Adding 1 would lose most digits of a very small one.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
