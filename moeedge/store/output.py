"""Writing a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy
import xxhash
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from moeedge.errors import Interrupted, MoeEdgeError
from moeedge.store.cache import file_checksum, read_cached, write_cached
from moeedge.store.destination import Destination
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, FileEntry, Kind, Manifest, encode_manifest

logger = logging.getLogger(__name__)

_WRITTEN = "written"


class Output:
    def __init__(self, work: Path) -> None:
        self.work, self.staging = work, work / "new"
        self.notes = work / "notes"  # For what a later run needs in order to carry on.
        self._files: dict[str, FileEntry] = {}

    def write(self, name: str, data: bytes | memoryview) -> None:
        path = self.staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._files[name] = FileEntry(len(data), xxhash.xxh3_64_hexdigest(data))

    def keep(self) -> None:
        """Lets a later run with the same key take over the files written so far."""
        write_cached(self.notes / _WRITTEN, msgspec.json.encode(self._files))

    def require_disk_space(self, size: int) -> None:
        """For this many bytes of files and notes in all."""
        missing = size - sum(file.stat().st_size for file in self.work.rglob("*") if file.is_file())
        if missing > (free := shutil.disk_usage(self.work.parent).free):
            raise Interrupted(
                f"This needs {missing / 1e6:,.0f} MB of disk in {self.work.parent.parent}, which has "
                f"{free / 1e6:,.0f} MB free. Make room, or choose another -o."
            )

    def write_tensors(self, name: str, tensors: dict[str, NDArray[Any]]) -> None:
        self.write(name, safetensors.numpy.save(tensors))

    def so_far(self, manifest: Manifest) -> Folder:
        """For reading back what has been written."""
        return Folder(self.staging, msgspec.structs.replace(manifest, files=self._files))

    def finish(self, manifest: Manifest) -> None:
        self.write(MANIFEST, encode_manifest(self.so_far(manifest).manifest))

    def resume(self) -> None:
        """Takes over from an earlier run of the same work, unless what that left is damaged."""
        written = read_cached(self.notes / _WRITTEN)
        files = msgspec.json.decode(written, type=dict[str, FileEntry]) if written else {}
        if written and all(map(self._is_whole, files.items())):
            self._files = files
            return
        if self.has_progress:
            logger.warning("Starting afresh: the work that an earlier run saved has been damaged.")
        shutil.rmtree(self.work, ignore_errors=True)
        self.keep()

    @property
    def has_progress(self) -> bool:
        return any(note.name != _WRITTEN for note in self.notes.glob("*"))

    def _is_whole(self, file: tuple[str, FileEntry]) -> bool:
        path = self.staging / file[0]
        return path.is_file() and file_checksum(path) == file[1].xxh3


def check_output(path: Path, kind: Kind) -> None:
    """Refuses now what `new_output` would refuse, for a command that has other work to do first."""
    with _claim(path, kind):
        pass


@contextmanager
def new_output(path: Path, kind: Kind, key: str | None = None) -> Iterator[Output]:
    """Stages the files, and moves them to `path` only if the block ends normally.

    With a `key` that stands for all that decides the result, an interrupted run's work is left for the next.
    Each key has a folder of its own, so no other command touches that work.
    """
    with _claim(path, kind) as destination:
        output, worth_keeping = Output(destination.work / f"run-{key or 'unsaved'}"), key is not None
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
            destination.settle()  # After a run that was killed.
            destination.refuse_to_lose()
            yield destination
    finally:
        with contextlib.suppress(OSError):  # It stays if it holds saved work.
            if set(destination.work.iterdir()) <= {lock}:
                lock.unlink(missing_ok=True)
                destination.work.rmdir()
