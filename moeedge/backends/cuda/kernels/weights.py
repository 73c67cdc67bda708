"""Finding a matrix's parts, and unpacking its codes. store/planes.py describes their layout."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import ptx
from moeedge.store import planes, weights

GROUP, PANEL, STREAMS = map(tl.constexpr, (weights.GROUP, planes.PANEL, planes.STREAMS))
LINE = tl.constexpr(planes.LINE_WORDS)
_SCALE_SHIFT = tl.constexpr(weights.SCALE_SHIFT)
_SCALE_MASK = tl.constexpr(0x00FF00FF << weights.SCALE_SHIFT)
_LOWEST_CODES = {bits: weights.code_range(bits).start for bits in weights.WIDTHS}
_LOW_NIBBLES, _HIGH_NIBBLES = tl.constexpr(0x0F0F0F0F), tl.constexpr(~0x0F0F0F0F)


@triton.jit
def find_factors(weights: tl.tensor, bank: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """A matrix begins with the factors for its inputs. `Workspace.bank` describes its entry."""
    return (weights + tl.load(bank + 3 * matrix)).to(tl.pointer_type(tl.float32))


@triton.jit
def find_matrix(
    weights: tl.tensor, bank: tl.tensor, matrix: tl.tensor, GROUPS: tl.constexpr, SCALE_BITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Gives its bits, its codes, the words from one stream to the next, its scales and its biases."""
    entry = bank + 3 * matrix
    codes = weights + tl.load(entry) + GROUPS * GROUP
    bits, panels = tl.load(entry + 1), tl.load(entry + 2) >> 5
    stream_words = panels * bits * (GROUPS * LINE)
    scales = codes + stream_words * STREAMS
    biases = (scales + panels * (GROUPS * SCALE_BITS)).to(tl.pointer_type(tl.float32))
    return bits, codes, stream_words, scales, biases


@triton.constexpr_function
def lowest_code(bits: int) -> int:
    return _LOWEST_CODES[bits]


@triton.constexpr_function
def high_row_factor(bits: int) -> int:
    """Codes of up to 4 bits stay in their nibbles, so those of the high rows are 16 times too large."""
    return 16 if bits <= 4 else 1


@triton.constexpr_function
def _plane_count(bits: int) -> int:
    return len(planes.PLANES[bits])


@triton.constexpr_function
def _line(bits: int, plane: int, step: int) -> int:
    return planes.PLANES[bits][plane].locate(step)[0]


@triton.constexpr_function
def _rise(bits: int, plane: int, step: int) -> int:
    """How far a step's bits must move up, to reach their place in a nibble."""
    found = planes.PLANES[bits][plane]
    return found.place % 4 - found.locate(step)[1]


@triton.constexpr_function
def _mask(bits: int, plane: int) -> int:
    """A plane's place in every nibble, as a signed word."""
    found = planes.PLANES[bits][plane]
    word: int = (2**found.width - 1 << found.place % 4) * 0x11111111
    return word - (word >> 31 << 32)


@triton.jit
def _nibbles(
    lines: tl.tuple, BITS: tl.constexpr, PLANE: tl.constexpr, STEP: tl.constexpr, WORD: tl.constexpr
) -> tl.tensor:
    RISE: tl.constexpr = _rise(BITS, PLANE, STEP)
    word = lines[_line(BITS, PLANE, STEP)][WORD]
    return word << RISE if RISE >= 0 else word >> -RISE


@triton.jit
def unpack(lines: tl.tuple, BITS: tl.constexpr, STEP: tl.constexpr, WORD: tl.constexpr) -> tl.tuple:
    """Gives four stored codes of a low row, and of a high row, as the bytes of two words."""
    first = _nibbles(lines, BITS, 0, STEP, WORD)
    if BITS > 4:
        second = _nibbles(lines, BITS, 1, STEP, WORD) & _mask(BITS, 1)
        low = ptx.select_bits(_LOW_NIBBLES, first, second << 4)
        high = ptx.select_bits(_LOW_NIBBLES, first >> 4, second)
    else:
        USED: tl.constexpr = _mask(BITS, 0) | _mask(BITS, _plane_count(BITS) - 1)
        if _plane_count(BITS) > 1:
            first = ptx.select_bits(_mask(BITS, 0), first, _nibbles(lines, BITS, 1, STEP, WORD))
        low, high = first & (USED & _LOW_NIBBLES), first & (USED & _HIGH_NIBBLES)
    return low, high


@triton.jit
def load_scales(at: tl.tensor, mask: tl.tensor, SCALE_BITS: tl.constexpr) -> tl.tuple:
    """Loads the words with the scales of four low rows, and then of their high rows."""
    words: tl.tuple = ()
    for half in tl.static_range(2):
        for word in tl.static_range(SCALE_BITS // 8):
            words += (tl.load(at + (half * SCALE_BITS // 2 + word), mask, None if mask is None else 0),)
    return words


@triton.jit
def unpack_scales(words: tl.tuple) -> tl.tuple:
    scales: tl.tuple = ()
    for index in tl.static_range(len(words)):
        word = words[index]
        if len(words) == 2:
            even = ptx.unpack_halves(word << _SCALE_SHIFT & _SCALE_MASK)
            odd = ptx.unpack_halves(word >> 8 - _SCALE_SHIFT & _SCALE_MASK)
            scales += (even[0], odd[0], even[1], odd[1])
        else:
            scales += ptx.unpack_halves(word)
    return scales
