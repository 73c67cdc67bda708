"""Reading input that does not come from a terminal."""

from __future__ import annotations

import io
import sys
import threading

import click

from moeedge.errors import MoeEdgeError
from moeedge.model.files import read_stream

_NOTICE_SECONDS = 2


def read_piped_text() -> str:
    if not sys.stdin or not sys.stdin.readable() or sys.stdin.isatty():
        return ""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    message = "Waiting for piped text to end. If there is none, add < /dev/null."
    notice = threading.Timer(_NOTICE_SECONDS, lambda: click.echo(message, err=True))
    notice.start()
    try:
        return read_stream(sys.stdin, "The piped text").strip("\n")
    finally:
        notice.cancel()


def read_piped_line() -> str | None:
    """Returns None at the end of the input."""
    try:
        line = sys.stdin.readline() if sys.stdin else ""
    except UnicodeDecodeError:
        raise MoeEdgeError("The input is not UTF-8 text. Save it as UTF-8.") from None
    return line.removeprefix("\ufeff").strip() if line else None
