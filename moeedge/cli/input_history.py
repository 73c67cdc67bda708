"""What the user typed in earlier chats, in a file that only they can read."""

from __future__ import annotations

import json
import logging
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from moeedge.store.cache import write_atomically

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20
_MAX_ENTRY_BYTES = 64 << 10


def history_path() -> Path:
    return platformdirs.user_state_path("moeedge") / "history.jsonl"


class InputHistory:
    """Each entry is one line of JSON, and is appended, so several chats can share the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self) -> list[str]:
        """Returns the entries, oldest first. A damaged one is skipped."""
        entries = []
        with suppress(OSError):
            for line in _last_lines(self._path, MAX_FILE_BYTES) if self._path else ():
                with suppress(ValueError, RecursionError):
                    entries.append(json.loads(line))
        return [entry for entry in entries if isinstance(entry, str)]

    def add(self, text: str) -> None:
        line = f"{json.dumps(text)}\n".encode()
        if not self._path or len(line) > _MAX_ENTRY_BYTES:
            return
        try:
            _append(self._path, line)
        except OSError as error:
            logger.warning(
                f"Cannot write {self._path}: {error.strerror}. What you type is not kept for later chats."
            )
            self._path = None


def _append(path: Path, line: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if path.is_file():  # It may be a link to /dev/null.
            path.chmod(0o600)  # A file that was copied here may have had another mode.
        file.write(line)
    if path.stat().st_size > MAX_FILE_BYTES:
        write_atomically(path, *_last_lines(path, MAX_FILE_BYTES // 2))


def _last_lines(path: Path, size: int) -> list[bytes]:
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - size))
        lines = file.read(size).splitlines(keepends=True)
    return lines[1:] if start else lines
