"""Work on rows channel by channel."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.overlap import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import COUNT, inverse_rms


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    return x


@triton.jit
def normalise(
    rows: tl.tensor,
    gains: tl.tensor,
    STRIDE: tl.constexpr,
    RUN: tl.constexpr,
    SPAN: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    at = tl.arange(0, SPAN)
    run = rows + tl.program_id(0) * STRIDE + tl.program_id(1) * RUN + at
    x = tl.load(run, at < RUN, 0.0)
    tl.store(run, x * inverse_rms(tl.sum(x * x), RUN, EPS) * tl.load(gains + at, at < RUN, 0.0), at < RUN)


@triton.jit
def gate(
    rows: tl.tensor,
    by: tl.tensor,
    STRIDE: tl.constexpr,
    BY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factor = _activate(tl.load(by + token * BY_STRIDE + at, at < WIDTH, 0.0), ACTIVATION)
    tl.store(
        rows + token * STRIDE + at, tl.load(rows + token * STRIDE + at, at < WIDTH, 0.0) * factor, at < WIDTH
    )


@triton.jit
def convolve(
    state: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    taps: tl.tensor,
    history: tl.tensor,
    STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A program takes a BLOCK of channels through every token, so none other touches their history."""
    wait_for_previous_kernel()
    count, at = tl.load(state + COUNT), (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    for start in range(0, count, TILE):
        token, total = (start + tl.arange(0, TILE))[:, None], tl.zeros([TILE, BLOCK], tl.float32)
        inside = (token < count) & (at < WIDTH)
        for tap in tl.static_range(TAPS):
            x = _inputs(source + at, history + at, token + tap - (TAPS - 1), inside, STRIDE, WIDTH, TAPS)
            total += x * tl.load(taps + tap * WIDTH + at, at < WIDTH, 0.0)
        tl.store(target + token * TARGET_STRIDE + at, _activate(total, ACTIVATION), inside)
    slot = tl.arange(0, 8)[:, None]
    kept = (slot < TAPS - 1) & (at < WIDTH)
    latest = _inputs(source + at, history + at, count + slot - (TAPS - 1), kept, STRIDE, WIDTH, TAPS)
    tl.debug_barrier()  # Every thread has read the old history.
    tl.store(history + slot * WIDTH + at, latest, kept)


@triton.jit
def _inputs(
    source: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Tokens before the first are in the history."""
    earlier = tl.load(history + (token + TAPS - 1) * WIDTH, wanted & (token < 0), 0.0)
    return earlier + tl.load(source + token * STRIDE, wanted & (token >= 0), 0.0)
