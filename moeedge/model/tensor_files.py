"""Finding tensors in safetensors files.

The format's own library reads only local files, and parses the whole header each time that it opens one.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from moeedge.errors import MoeEdgeError

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I64": 8, "I32": 4, "U8": 1}
_LARGEST_HEADER = 100_000_000  # This is the format's own limit.
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Location(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class ByteSource(Protocol):
    def size(self, path: Path) -> int: ...

    def read(self, path: Path, start: int, stop: int) -> NDArray[np.uint8]: ...


class LocalFiles:
    def size(self, path: Path) -> int:
        if not path.is_file():
            raise MoeEdgeError(f"The shard {path} is missing. Download the model again.")
        return path.stat().st_size

    def read(self, path: Path, start: int, stop: int) -> NDArray[np.uint8]:
        return np.fromfile(path, np.uint8, stop - start, offset=start)


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def read_header(source: ByteSource, path: Path) -> dict[str, Location]:
    size = source.size(path)
    start = 8 + int.from_bytes(source.read(path, 0, min(8, size)).tobytes(), "little")
    if start > min(size, _LARGEST_HEADER):
        raise _damaged(path, "its header is too long")
    try:
        header = msgspec.json.decode(source.read(path, 8, start).tobytes(), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise _damaged(path, str(error)) from None
    found = {
        name: Location(
            path, each.dtype, each.shape, start + each.data_offsets[0], start + each.data_offsets[1]
        )
        for name, each in entries.items()
    }
    if max((each.stop for each in found.values()), default=start) != size:
        raise _damaged(path, "its length does not fit its header")
    for name, each in found.items():
        if each.dtype in ITEM_BYTES and each.stop - each.start != ITEM_BYTES[each.dtype] * math.prod(
            each.shape
        ):
            raise _damaged(path, f"the size of {name} does not fit its shape")
    return found


def _damaged(path: Path, reason: str) -> MoeEdgeError:
    return MoeEdgeError(f"The shard {path} is truncated or damaged ({reason}). Download the model again.")
