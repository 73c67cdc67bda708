"""The gated delta rule, token by token."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.fields import COUNT
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import load_row, span


@triton.jit
def delta_rule(
    state: tl.tensor,
    qkv: tl.tensor,
    beta_decay: tl.tensor,
    target: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    BETA_DECAY_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program takes a STRIP of one head's value channels, and holds their recurrent state in registers."""
    wait_for_previous_kernel()
    head = tl.program_id(0)
    channel = tl.program_id(1) * STRIP + tl.arange(0, STRIP)
    column = head * VALUE_DIM + channel
    at = tl.arange(0, span(KEY_DIM))
    states += column[:, None] * KEY_DIM + at
    inside = (channel < VALUE_DIM)[:, None] & (at < KEY_DIM)
    memory = tl.load(states, inside, 0.0)
    decay_rate = tl.load(decay + head)
    decay_bias = tl.load(decay + HEADS + head)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM
    for token in range(tl.load(state + COUNT)):
        query = _l2_norm(load_row(queries + token * QKV_STRIDE, KEY_DIM), EPS) * KEY_DIM**-0.5
        key = _l2_norm(load_row(queries + token * QKV_STRIDE + KEY_HEADS * KEY_DIM, KEY_DIM), EPS)
        value = tl.load(qkv + token * QKV_STRIDE + 2 * KEY_HEADS * KEY_DIM + column, channel < VALUE_DIM, 0.0)
        gates = beta_decay + token * BETA_DECAY_STRIDE + head
        beta = tl.sigmoid(tl.load(gates))
        memory *= tl.exp(-decay_rate * _softplus(tl.load(gates + HEADS) + decay_bias))
        memory += (beta * (value - tl.sum(memory * key, 1)))[:, None] * key
        tl.store(target + token * TARGET_STRIDE + column, tl.sum(memory * query, 1), channel < VALUE_DIM)
    tl.store(states, memory, inside)


@triton.jit
def _l2_norm(x: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # If this is very small, adding 1 would lose most of its digits.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
