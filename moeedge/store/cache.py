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


def stamps(checkpoint: Path) -> list[tuple[str, int, int]]:
    """What changes if the checkpoint does."""
    files = (file for suffix in ("json", "jinja", "safetensors") for file in checkpoint.glob(f"*.{suffix}"))
    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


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
    write_whole(path, xxhash.xxh3_128_digest(data), data)


def write_whole(path: Path, *parts: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (Path(folder) / path.name).open("wb") as file:
            file.writelines(parts)
        Path(file.name).replace(path)
