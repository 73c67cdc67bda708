"""Where moeedge keeps what it can make again."""

import os
import tempfile
from pathlib import Path

import msgspec
import platformdirs
import xxhash

_DIGEST_BYTES = 16


def cache_folder() -> Path:
    return Path(os.environ.get("MOEEDGE_CACHE") or platformdirs.user_cache_dir("moeedge"))


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value))[:24]


def read_cached(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        with path.open("rb") as file:
            stored, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return data if xxhash.xxh3_128_digest(data) == stored else None


def write_cached(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (Path(folder) / path.name).open("wb") as file:
            file.writelines([xxhash.xxh3_128_digest(data), data])
        Path(file.name).replace(path)
