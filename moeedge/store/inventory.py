"""What the cache holds, with the quantised models and bundles that were downloaded."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct

from moeedge.errors import MoeEdgeError
from moeedge.store.cache import cache_folder, digest
from moeedge.store.manifest import MANIFEST, read_manifest
from moeedge.store.models import models_folder

_UNFINISHED = "unfinished work"
_SMALL_THINGS = {"kernels": "CPU kernels", "passes": "self-check results", "facts": "checksums"}


class CacheEntry(Struct):
    id: str
    name: str
    kind: str
    bytes: int  # A file that several entries share counts in each.
    path: str

    def remove(self) -> None:
        path = Path(self.path)
        if self.kind == _UNFINISHED:
            try:
                FileLock(path / "lock").acquire(timeout=0).lock.release()
            except Timeout:
                raise MoeEdgeError(f"Another moeedge command is working in {path}. Stop it first.") from None
        shutil.rmtree(path)


def list_entries() -> list[CacheEntry]:
    """Returns them with the largest first."""
    found = [*_made_here(), *_downloads()]
    found += [(cache_folder() / name, name, kind) for name, kind in _SMALL_THINGS.items()]
    entries = [
        CacheEntry(digest(str(path))[:8], name, kind, _size(path), str(path))
        for path, name, kind in found
        if path.is_dir()
    ]
    return sorted(entries, key=lambda entry: -entry.bytes)


def _made_here() -> Iterator[tuple[Path, str, str]]:
    for path in models_folder().glob("*/*"):
        if path.name.startswith("."):
            yield path, "unknown", _UNFINISHED
            continue
        try:
            manifest = read_manifest(path)
        except MoeEdgeError:
            yield path, "unknown", "unreadable"
        else:
            built = f" for {', '.join(manifest.backends)}" if manifest.backends else ""
            yield path, manifest.origin.model, manifest.kind + built


def _downloads() -> Iterator[tuple[Path, str, str]]:
    """Checkpoints are left out, because other programs use them too."""
    from huggingface_hub import constants

    for path in Path(constants.HF_HUB_CACHE).glob("models--*"):
        if any(path.glob(f"snapshots/*/{MANIFEST}")):
            yield path, path.name.removeprefix("models--").replace("--", "/"), "download"


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
