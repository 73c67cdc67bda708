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
from collections.abc import Callable, Sequence
from itertools import pairwise

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from moeedge.device.disk import ReadQueue
from moeedge.errors import MoeEdgeError
from moeedge.store.cache import cache_folder, digest, read_cached, write_cached
from moeedge.store.folder import Folder

_SCAN_BYTES = 2 << 20


def page_aligned(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)  # Not shared after a fork.


class Pieces:
    """Reads pass by the system's cache, which would hold a second copy. So cuts and buffers lie on pages.

    A manifest has checksums only of whole files. Those of the pieces take one pass, and are then cached.
    The file stays open, so a bundle may be built again or moved while it is in use.
    """

    def __init__(self, folder: Folder, name: str, cuts: Sequence[int]) -> None:
        self._folder, self._name, self._cuts = folder, name, cuts
        entry = folder.entry(name, cuts[-1])
        self._file, self._seeking = self._open(), threading.Lock()
        cached = cache_folder() / "checksums" / digest([entry, cuts])
        if known := read_cached(cached):
            self._checksums = msgspec.json.decode(known, type=list[int])
            return
        self._checksums, whole, buffer = [], xxhash.xxh3_64(), page_aligned(_SCAN_BYTES)
        for start, stop in pairwise(cuts):
            own = xxhash.xxh3_64()
            for offset in range(start, stop, _SCAN_BYTES):
                self._read(offset, part := buffer[: stop - offset].data)
                own.update(part)
                whole.update(part)
            self._checksums.append(own.intdigest())
        if whole.hexdigest() != entry.xxh3:
            raise folder.damaged(name, "does not match its checksum")
        with contextlib.suppress(OSError):  # Then every start takes the pass.
            write_cached(cached, msgspec.json.encode(self._checksums))

    def read(self, piece: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Into the start of the buffer. Returns that part."""
        start, stop = self._cuts[piece : piece + 2]
        self._read(start, buffer[: stop - start].data)
        return self._checked(piece, buffer[: stop - start])

    def start(self, piece: int, buffer: NDArray[np.uint8], queue: ReadQueue) -> Callable[[], object]:
        """The same, in the background. Gives a function that waits for it."""
        start, stop = self._cuts[piece : piece + 2]
        try:
            wait = queue.start(self._file.fileno(), start, part := buffer[: stop - start])
        except OSError as error:
            raise self._unreadable(error) from None

        def finish() -> object:
            try:
                whole = wait() == len(part)
            except OSError as error:
                raise self._unreadable(error) from None
            return self._checked(piece, part) if whole else self.read(piece, part)

        return finish

    def _checked(self, piece: int, part: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if xxhash.xxh3_64_intdigest(part.data) != self._checksums[piece]:
            raise self._damaged("does not match its checksum")
        return part

    def _read(self, offset: int, rest: memoryview) -> None:
        try:
            while rest and (count := self._read_some(offset, rest)):
                offset, rest = offset + count, rest[count:]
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
        """The next read tries whatever has the file's name by then, which may be a good copy."""
        with contextlib.suppress(OSError):
            self._file = self._open()
        return self._folder.damaged(self._name, fault)

    def _open(self) -> io.FileIO:
        path, flags = self._folder.location / self._name, os.O_RDONLY | getattr(os, "O_BINARY", 0)
        try:
            handle = os.open(path, flags | getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno != errno.EINVAL:  # Which says that this file system has no direct reads.
                raise
            handle = os.open(path, flags)
        file = io.FileIO(handle, closefd=False)
        weakref.finalize(file, os.close, handle)
        return file
