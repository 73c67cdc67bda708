"""What the functions that write a folder have in common."""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct

from moeedge.arguments import AnyPath, as_path, short_name


class Written(Struct):
    """It can be given wherever a path can, so one step's result is the next one's input."""

    output: str
    bytes: int

    def __fspath__(self) -> str:
        return self.output


def output_path(out: AnyPath | None, model: str, suffix: str) -> Path:
    return Path(f"{short_name(model)}-{suffix}" if out is None else as_path("out", out))
