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

from moeedge.errors import MoeEdgeError
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, FileEntry, Kind, Manifest, read_manifest

# What file managers leave in any folder that they show.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class Output:
    def __init__(self, staging: Path) -> None:
        self._staging = staging
        self._files: dict[str, FileEntry] = {}

    def write(self, name: str, data: bytes | memoryview) -> None:
        path = self._staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._files[name] = FileEntry(len(data), xxhash.xxh3_64_hexdigest(data))

    def write_tensors(self, name: str, tensors: dict[str, NDArray[Any]]) -> None:
        self.write(name, safetensors.numpy.save(tensors))

    def so_far(self, manifest: Manifest) -> Folder:
        """For reading back what has been written."""
        return Folder(self._staging, msgspec.structs.replace(manifest, files=self._files))

    def finish(self, manifest: Manifest) -> None:
        listed = self.so_far(manifest).manifest
        self.write(MANIFEST, msgspec.json.format(msgspec.json.encode(listed, order="deterministic")))


@contextmanager
def new_output(path: Path, kind: Kind) -> Iterator[Output]:
    """Stages the files beside `path`, and moves them there only if the block ends normally."""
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

    def tidy() -> None:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)

    try:
        with lock:
            try:
                tidy()  # After a run that was killed.
                yield Output(new)
                _refuse_to_lose(path, kind)
                if path.exists():
                    path.rename(old)
                new.rename(path)
            finally:
                tidy()
    finally:
        if not old.exists():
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
        if not (ours or file.is_dir() or file.name in _LITTER):
            raise MoeEdgeError(f"Replacing {path} would delete {file}. Move that, or choose another -o.")
