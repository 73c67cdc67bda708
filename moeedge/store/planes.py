"""A matrix's codes as bit planes, in the order that the kernels read them. docs/formats.md has a picture.

A 32-bit word holds four neighbouring inputs of two rows: row r in its low nibbles, and row r + 16 in its high
ones. A line is the 16 words for 32 rows. A 4-bit plane fills a line with each step of four inputs. In a
narrower plane, two or four steps share the nibbles of one line.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.store.weights import GROUP, code_range

PANEL = 32  # This many rows of a matrix are stored together. A block is one group of a panel's columns.
STEPS = GROUP // 4  # A block has this many steps. Each holds four columns of every row.
# A block's steps are spread over this many distant places, because a core gets more memory bandwidth when
# it reads several streams at once.
STREAMS = 4
LINE_WORDS, LINE_BYTES = 16, 64  # In each stream, a block has one line for each bit of its width.
EACH_BYTE = 0x01010101


class Plane(NamedTuple):
    """Some of the bits of `code - lowest code`."""

    width: int
    place: int  # The position of its lowest bit in that number.
    first_line: int

    def locate(self, step: int) -> tuple[int, int]:
        """Returns the line, and the position in each nibble, of one of a stream's four steps."""
        line, shift = divmod(step * self.width, 4)
        return self.first_line + line, shift


PLANES = {
    2: (Plane(2, 1, 0),),
    3: (Plane(2, 1, 0), Plane(1, 3, 2)),
    4: (Plane(4, 0, 0),),
    5: (Plane(4, 0, 0), Plane(1, 4, 4)),
    6: (Plane(4, 0, 0), Plane(2, 4, 4)),
    8: (Plane(4, 0, 0), Plane(4, 4, 4)),
}


def to_planes(codes: NDArray[np.int8], bits: int) -> NDArray[np.uint32]:
    """Turns [rows, columns] into words, as [stream, panel, group, line, row]."""
    rows, columns = codes.shape
    unsigned = np.ascontiguousarray(codes).view(np.uint8) + np.uint8(-code_range(bits).start)
    quads = unsigned.view(np.uint32).reshape(-1, 2, LINE_WORDS, columns // GROUP, STEPS // STREAMS, STREAMS)
    steps = np.ascontiguousarray(quads.transpose(4, 1, 5, 0, 3, 2))
    lines = np.zeros((bits, STREAMS, rows // PANEL, columns // GROUP, LINE_WORDS), np.uint32)
    for plane in PLANES[bits]:
        for step, fields in enumerate(steps >> plane.place & (2**plane.width - 1) * EACH_BYTE):
            line, shift = plane.locate(step)
            lines[line] |= (fields[0] | fields[1] << 4) << shift
    return np.ascontiguousarray(lines.transpose(1, 2, 3, 0, 4))


def from_planes(words: NDArray[np.uint32], bits: int, columns: int) -> NDArray[np.int8]:
    lines = words.reshape(STREAMS, -1, columns // GROUP, bits, LINE_WORDS).transpose(3, 0, 1, 2, 4)
    steps = np.zeros((STEPS // STREAMS, 2, *lines.shape[1:]), np.uint32)
    for plane in PLANES[bits]:
        for step, half in np.ndindex(steps.shape[:2]):
            line, shift = plane.locate(step)
            fields = lines[line] >> shift + 4 * half & (2**plane.width - 1) * EACH_BYTE
            steps[step, half] |= fields << plane.place
    unsigned = np.ascontiguousarray(steps.transpose(3, 1, 5, 4, 0, 2)).view(np.uint8).reshape(-1, columns)
    return (unsigned - np.uint8(-code_range(bits).start)).view(np.int8)
