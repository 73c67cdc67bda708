"""Writing a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import xxhash
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from moeedge.errors import Interrupted, MoeEdgeError
from moeedge.store.cache import file_checksum, read_cached, write_cached
from moeedge.store.destination import Destination
from moeedge.store.folder import Folder
from moeedge.store.layout import WeightEntry, weights_file, weights_in
from moeedge.store.manifest import MANIFEST, FileEntry, Kind, Manifest, encode_manifest
from moeedge.store.packing import Bytes, ReadStored, pack_weight
from moeedge.store.weights import pad_to

logger = logging.getLogger(__name__)

_WRITTEN = "written"
_Written = tuple[dict[str, FileEntry], dict[str, WeightEntry]]


class Output:
    """The staged files of an output folder, with their checksums."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self.staging = work / "new"
        self.notes = work / "notes"  # This folder holds what a later run needs in order to resume.
        self._files: dict[str, FileEntry] = {}
        self._weights: dict[str, WeightEntry] = {}  # Those that have been written, with their checksums.

    def write(self, name: str, data: bytes | memoryview) -> None:
        path = self.staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._files[name] = FileEntry(len(data), xxhash.xxh3_64_hexdigest(data))

    def link(self, source: Folder, name: str) -> None:
        """Takes a file from another folder. It is copied only if the file system cannot link it."""
        source.verify(name)
        path = self.staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.hardlink_to((source.location / name).resolve())
        except OSError:
            self.require_disk_space(self._size() + source.entry(name).size)
            self.write(name, source.read(name))
        self._files[name] = source.entry(name)

    def write_weights(self, manifest: Manifest, layer: int | None, packed: Mapping[str, Bytes]) -> None:
        """Writes one file of weights, from the bytes of each."""
        entries = {name: manifest.weights[name] for name in weights_in(manifest.spec, layer)}
        data = np.concatenate([pad_to(packed[name], entry.size) for name, entry in entries.items()])
        self._weights |= with_checksums(entries, data)
        self.write(weights_file(layer), data.data)

    def pack_weights(self, manifest: Manifest, layer: int | None, read: ReadStored) -> None:
        regions = manifest.regions(layer).items()
        packed = {name: pack_weight(manifest.spec, name, region, read) for name, region in regions}
        self.write_weights(manifest, layer, packed)

    def keep(self) -> None:
        """Lets a later run with the same key take over the files written so far."""
        write_cached(self.notes / _WRITTEN, msgspec.json.encode((self._files, self._weights)))

    def require_disk_space(self, size: int) -> None:
        """Raises unless the disk can hold `size` bytes of files and notes, counting those already written."""
        missing = size - self._size()
        if missing > (free := shutil.disk_usage(self.work.parent).free):
            raise Interrupted(
                f"This needs {missing / 1e6:,.0f} MB of disk in {self.work.parent.parent}, which has "
                f"{free / 1e6:,.0f} MB free. Make room, or choose another -o."
            )

    def write_tensors(self, name: str, tensors: dict[str, NDArray[Any]]) -> None:
        self.write(name, safetensors.numpy.save(tensors))

    def so_far(self, manifest: Manifest) -> Folder:
        """Returns the files written so far as a `Folder`, so that they can be read back."""
        weights = manifest.weights | self._weights
        return Folder(self.staging, msgspec.structs.replace(manifest, files=self._files, weights=weights))

    def finish(self, manifest: Manifest) -> None:
        self.write(MANIFEST, encode_manifest(self.so_far(manifest).manifest))

    def resume(self) -> None:
        """Takes over the files of an earlier run with the same key. If they are damaged, it starts afresh."""
        written = read_cached(self.notes / _WRITTEN)
        files, weights = msgspec.json.decode(written, type=_Written) if written else ({}, {})
        if written and all(self._is_intact(name, entry) for name, entry in files.items()):
            self._files, self._weights = files, weights
            return
        if self.has_progress:
            logger.warning("Starting afresh: the work that an earlier run saved has been damaged.")
        shutil.rmtree(self.work, ignore_errors=True)
        self.keep()

    @property
    def has_progress(self) -> bool:
        return any(note.name != _WRITTEN for note in self.notes.glob("*"))

    def _size(self) -> int:
        return sum(file.stat().st_size for file in self.work.rglob("*") if file.is_file())

    def _is_intact(self, name: str, entry: FileEntry) -> bool:
        path = self.staging / name
        return path.is_file() and file_checksum(path) == entry.xxh3


def with_checksums(entries: dict[str, WeightEntry], file: Bytes) -> dict[str, WeightEntry]:
    return {
        name: msgspec.structs.replace(
            each, xxh3=xxhash.xxh3_64_hexdigest(file[each.offset :][: each.size].data)
        )
        for name, each in entries.items()
    }


def check_output(path: Path, kind: Kind) -> None:
    """Refuses now what `new_output` would refuse, for a command that has other work to do first."""
    with _claim(path, kind):
        pass


@contextmanager
def new_output(path: Path, kind: Kind, key: str | None = None) -> Iterator[Output]:
    """Stages the files, and moves them to `path` only if the block ends normally.

    `key` is a digest of everything that decides the result. If it is given, an interrupted run leaves its
    work for the next run with that key. Each key has its own folder, so no other command touches that work.
    """
    with _claim(path, kind) as destination:
        output = Output(destination.work / f"run-{key or 'unsaved'}")
        worth_keeping = key is not None
        for other in set(destination.work.glob("run-*")) - {output.work} if key else ():
            logger.warning(
                f"{other} has unfinished work for other settings or input. Delete it if it is not wanted."
            )
        try:
            if key:
                output.resume()
            else:
                shutil.rmtree(output.work, ignore_errors=True)
            try:
                yield output
            except MoeEdgeError as error:
                worth_keeping &= isinstance(error, Interrupted)
                raise
            destination.replace_with(output.staging)
            worth_keeping = False
        finally:
            if worth_keeping and output.has_progress:
                logger.warning(f"\nThe same command will carry on from the work saved in {destination.work}")
            else:
                shutil.rmtree(output.work, ignore_errors=True)


@contextmanager
def _claim(path: Path, kind: Kind) -> Iterator[Destination]:
    destination = Destination(path, kind)
    lock = destination.work / "lock"
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise MoeEdgeError(
            f"Another moeedge command is writing {path}. Wait, or choose another -o."
        ) from None
    try:
        with held:
            destination.finish_or_roll_back()  # An earlier run may have been killed while it moved files.
            destination.check_replaceable()
            yield destination
    finally:
        with contextlib.suppress(OSError):  # The work folder stays if it holds saved work.
            if set(destination.work.iterdir()) <= {lock}:
                lock.unlink(missing_ok=True)
                destination.work.rmdir()
