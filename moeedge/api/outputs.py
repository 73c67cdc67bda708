"""Where a step writes its output, and what it returns about that output."""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct

from moeedge.arguments import AnyPath, as_path, short_name


class Written(Struct):
    """A folder that was written. It works as a path, so the result of one step can be the input of the next.

    Attributes:
        output: The folder's path.
        bytes: The total size of its files.
    """

    output: str
    bytes: int

    def __fspath__(self) -> str:
        return self.output


def output_path(out: AnyPath | None, model: str, suffix: str) -> Path:
    """Returns `out`, or by default NAME-SUFFIX in the current folder."""
    return Path(f"{short_name(model)}-{suffix}" if out is None else as_path("out", out))
