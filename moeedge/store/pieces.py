"""Reading parts of a stored file, again and again, with each read checked."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import xxhash
from numpy.typing import NDArray

from moeedge.errors import MoeEdgeError
from moeedge.store.folder import Folder
from moeedge.store.layout import WeightEntry


def page_aligned(size: int) -> NDArray[np.uint8]:
    # ACCESS_COPY keeps a forked process from sharing the buffer.
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


class Pieces:
    """A file of weights that is read in pieces. Each piece is a run of neighbouring weights.

    Reads bypass the page cache, which would hold a second copy. So pieces and buffers must be page-aligned.
    The file stays open, so a bundle may be built again or moved while it is in use.
    """

    def __init__(self, folder: Folder, name: str, pieces: Sequence[Sequence[WeightEntry]]) -> None:
        self._folder = folder
        self._name = name
        self._pieces = pieces
        self._cuts = list(accumulate((sum(each.size for each in piece) for piece in pieces), initial=0))
        folder.entry(name, self._cuts[-1])
        self._file = self._open()
        self._seeking = threading.Lock()

    def read(self, piece: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Reads a piece into the start of `buffer`, and returns that part of the buffer."""
        start, stop = self._cuts[piece : piece + 2]
        self._read(start, buffer[: stop - start].data)
        return self._checked(piece, buffer[: stop - start])

    def fileno(self) -> int:
        """A failed read opens the file again, so the number may then change."""
        return self._file.fileno()

    def _checked(self, piece: int, part: NDArray[np.uint8]) -> NDArray[np.uint8]:
        for weight in self._pieces[piece]:
            start = weight.offset - self._cuts[piece]
            if xxhash.xxh3_64_hexdigest(part.data[start : start + weight.size]) != weight.xxh3:
                raise self._damaged("does not match its checksum")
        return part

    def _read(self, offset: int, rest: memoryview) -> None:
        try:
            while rest and (count := self._read_some(offset, rest)):
                offset += count
                rest = rest[count:]
        except OSError as error:
            raise self._unreadable(error) from None
        if rest:
            raise self._damaged("has been cut short")

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        file = self._file
        if sys.platform != "win32":  # Threads and forked processes share the file's own position.
            return os.preadv(file.fileno(), [buffer], offset)
        with self._seeking:
            file.seek(offset)
            return file.readinto(buffer)

    def _unreadable(self, error: OSError) -> MoeEdgeError:
        return self._damaged(f"cannot be read ({error.strerror})")

    def _damaged(self, fault: str) -> MoeEdgeError:
        """Returns the error to raise. It also reopens the file, in case a good copy has replaced it."""
        with contextlib.suppress(OSError):
            self._file = self._open()
        return self._folder.damaged(self._name, fault)

    def _open(self) -> io.FileIO:
        path = self._folder.location / self._name
        flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
        try:
            handle = os.open(path, flags | getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means that this file system has no direct reads.
                raise
            handle = os.open(path, flags)
        file = io.FileIO(handle, closefd=False)
        weakref.finalize(file, os.close, handle)
        return file
