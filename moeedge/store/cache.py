"""The cache folder, which holds only what moeedge can compute again."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
import platformdirs
import xxhash

_DIGEST_BYTES, _BLOCK_BYTES = 16, 1 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("MOEEDGE_CACHE") or platformdirs.user_cache_dir("moeedge"))


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value))[:24]


def stamp(path: Path) -> tuple[int, ...]:
    """Returns metadata that changes when the file's contents do, but not when a parent folder is renamed."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_checksum(path: Path) -> str:
    checksum = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()


def remembered(key: object, compute: Callable[[], bytes]) -> bytes:
    """Returns the result of `compute`, which is cached on disk under `key`."""
    path = cache_folder() / "facts" / digest(key)
    if (value := read_cached(path)) is None:
        value = compute()
        with contextlib.suppress(OSError):  # With a read-only cache, the value is computed every time.
            write_cached(path, value)
    return value


def read_cached(path: Path) -> bytes | None:
    """Returns the data that `write_cached` wrote, or None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            stored, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return data if xxhash.xxh3_128_digest(data) == stored else None


def write_cached(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, xxhash.xxh3_128_digest(data), data)


def write_atomically(path: Path, *parts: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (Path(folder) / path.name).open("wb") as file:
            file.writelines(parts)
        if path.exists():
            shutil.copymode(path, file.name)
        Path(file.name).replace(path)
