"""Finding a matrix's parts. store/planes.py describes its codes, and `Workspace.bank` its entry."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels.shared import load_row
from moeedge.store import planes
from moeedge.store.weights import GROUP as _GROUP
from moeedge.store.weights import SCALE_SHIFT

GROUP, PANEL, STREAMS, LINE = map(tl.constexpr, (_GROUP, planes.PANEL, planes.STREAMS, planes.LINE_WORDS))
BYTE_SCALE_SHIFT = tl.constexpr(SCALE_SHIFT)


@triton.jit
def find_matrix(
    weights: tl.tensor, entry: tl.tensor, INPUTS: tl.constexpr, SCALE_BITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Reads a matrix's entry in its bank. The input factors come loaded."""
    start = weights + tl.multiple_of(tl.load(entry), 64)
    encoding = tl.load(entry + 1)
    rows = tl.multiple_of(tl.load(entry + 2), 64)
    factors = load_row(start.to(tl.pointer_type(tl.float32)), INPUTS)
    codes = start + INPUTS
    scales = codes + stream_words(encoding, rows, INPUTS) * STREAMS
    biases = (scales + rows // 32 * (INPUTS // GROUP * SCALE_BITS)).to(tl.pointer_type(tl.float32))
    scales = scales.to(tl.pointer_type(tl.uint8 if SCALE_BITS == 8 else tl.float16))
    return factors, codes, scales, biases, encoding, rows


@triton.jit
def block_words(encoding: tl.tensor) -> tl.tensor:
    """Gives the words that a block has in each stream."""
    return (encoding & 15) * LINE


@triton.jit
def stream_words(encoding: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return rows // PANEL * (INPUTS // GROUP) * block_words(encoding)


@triton.jit
def find_plane(encoding: tl.tensor, plane: tl.tensor) -> tuple[tl.tensor, ...]:
    """Gives a plane's width, its place and its first line. A plane that is not there has a width of 0."""
    fields = encoding >> 4 + 8 * plane
    return fields & 15, fields >> 4 & 15, plane * (encoding >> 4 & 15)


@triton.jit
def lowest_code(encoding: tl.tensor) -> tl.tensor:
    return encoding >> 20
