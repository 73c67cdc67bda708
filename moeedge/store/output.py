"""Writing a folder so that it appears whole or not at all."""

from __future__ import annotations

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

from moeedge.errors import Interrupted, MoeEdgeError, say
from moeedge.model.files import LITTER
from moeedge.store.cache import read_cached, write_cached
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, FileEntry, Kind, Manifest, encode_manifest, read_manifest

_KEY, _WRITTEN = "key", "written"


class Output:
    def __init__(self, work: Path) -> None:
        self.notes = work / "notes"  # For what a later run needs in order to carry on.
        self._staging = work / "new"
        self._files: dict[str, FileEntry] = {}

    def write(self, name: str, data: bytes | memoryview) -> None:
        path = self._staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._files[name] = FileEntry(len(data), xxhash.xxh3_64_hexdigest(data))

    def keep(self) -> None:
        """Lets a later run with the same key take over the files written so far."""
        write_cached(self.notes / _WRITTEN, msgspec.json.encode(self._files))

    def require_room(self, size: int) -> None:
        """For this many bytes of files and notes in all."""
        work = self.notes.parent
        missing = size - sum(file.stat().st_size for file in work.rglob("*") if file.is_file())
        if missing > (free := shutil.disk_usage(work).free):
            raise Interrupted(
                f"This needs {missing / 1e6:,.0f} MB of disk in {work.parent}, which has "
                f"{free / 1e6:,.0f} MB free. Make room, or choose another -o."
            )

    def write_tensors(self, name: str, tensors: dict[str, NDArray[Any]]) -> None:
        self.write(name, safetensors.numpy.save(tensors))

    def so_far(self, manifest: Manifest) -> Folder:
        """For reading back what has been written."""
        return Folder(self._staging, msgspec.structs.replace(manifest, files=self._files))

    def finish(self, manifest: Manifest) -> None:
        self.write(MANIFEST, encode_manifest(self.so_far(manifest).manifest))

    def start(self, key: str | None) -> None:
        """Takes over from an earlier run with the same key, or else clears it away."""
        written = read_cached(self.notes / _WRITTEN)
        files = msgspec.json.decode(written, type=dict[str, FileEntry]) if written else {}
        earlier = read_cached(self.notes / _KEY)
        if key and earlier == key.encode() and written and all(map(self._is_whole, files.items())):
            self._files = files
            return
        if key and earlier:
            say("Starting afresh: an unfinished run here had other settings or input, or has been damaged.")
        for folder in (self.notes, self._staging):
            shutil.rmtree(folder, ignore_errors=True)
        if key:
            self.keep()
            write_cached(self.notes / _KEY, key.encode())

    def _is_whole(self, file: tuple[str, FileEntry]) -> bool:
        path = self._staging / file[0]
        return path.is_file() and xxhash.xxh3_64_hexdigest(path.read_bytes()) == file[1].xxh3


@contextmanager
def new_output(path: Path, kind: Kind, key: str | None = None) -> Iterator[Output]:
    """Stages the files beside `path`, and moves them there only if the block ends normally.

    With a `key` that stands for all that decides the result, an interrupted run's work is left for the next.
    """
    path = path.resolve()
    _refuse_to_lose(path, kind)
    work = path.with_name(f".{path.name}.partial")
    new, old = work / "new", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(timeout=0)
    except Timeout:
        raise MoeEdgeError(
            f"Another moeedge command is writing {path}. Wait, or choose another -o."
        ) from None

    def settle_old() -> None:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(old, ignore_errors=True)

    output, worth_keeping = Output(work), False
    try:
        with lock:
            try:
                settle_old()  # After a run that was killed.
                worth_keeping = key is not None
                output.start(key)
                try:
                    yield output
                except MoeEdgeError as error:
                    worth_keeping &= isinstance(error, Interrupted)
                    raise
                _refuse_to_lose(path, kind)
                if path.exists():
                    path.rename(old)
                new.rename(path)
                worth_keeping = False
            finally:
                settle_old()
    finally:
        if worth_keeping and {note.name for note in output.notes.glob("*")} - {_KEY, _WRITTEN}:
            say(f"\nThe same command will carry on from the work saved in {work}")
        elif not old.exists():
            shutil.rmtree(work, ignore_errors=True)


def _refuse_to_lose(path: Path, kind: Kind) -> None:
    """Only an empty folder, or an earlier output of the same kind, may be replaced."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path / MANIFEST).is_file():
        raise MoeEdgeError(f"{path} exists, and moeedge did not write it. Choose another -o.")
    manifest = read_manifest(path)
    if manifest.kind != kind:
        raise MoeEdgeError(f"{path} holds a {manifest.kind}, which this would replace. Choose another -o.")
    for file in path.rglob("*"):
        ours = file.relative_to(path).as_posix() in (MANIFEST, *manifest.files)
        if not (ours or file.is_dir() or file.name in LITTER):
            raise MoeEdgeError(f"Replacing {path} would delete {file}. Move that, or choose another -o.")
