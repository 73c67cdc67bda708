"""Reading text and JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import TextIO, TypeVar

import msgspec

from moeedge.errors import MoeEdgeError

T = TypeVar("T")

MAX_TEXT_BYTES = 64 << 20

# File managers leave these in any folder that they show.
FILE_MANAGER_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a BOM, and with any line ending."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise MoeEdgeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_stream(file: TextIO, name: str) -> str:
    try:
        text = file.read(MAX_TEXT_BYTES + 1)
    except UnicodeDecodeError:
        raise MoeEdgeError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_TEXT_BYTES:
        raise MoeEdgeError(f"{name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a shorter file.")
    return text


def parse_json(text: str, kind: type[T], where: str, remedy: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MoeEdgeError(f"{where} is not valid: {error}. {remedy}") from None


def read_json(path: Path, kind: type[T]) -> T:
    """It takes Python's JSON, as transformers writes `Infinity` in some configs."""
    try:
        return msgspec.convert(json.loads(read_text(path)), kind)
    except (ValueError, RecursionError) as error:
        raise MoeEdgeError(
            f"{path} is not valid: {error}. Restore the file, or download the model again."
        ) from None
