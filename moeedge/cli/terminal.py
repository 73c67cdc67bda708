"""Writing text that a model or a file supplied, so that it cannot control a terminal."""

from __future__ import annotations

import os
import re
import sys

import click

# The C0 and C1 control characters, except tab and newline.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters as JSON does, so JSON stays valid. Carriage returns are left out."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r", ""))


def is_terminal(*, err: bool = False) -> bool:
    stream = sys.stderr if err else sys.stdout
    return bool(stream) and stream.isatty()


def write(text: str, *, err: bool = False, dim: bool = False) -> None:
    """Redirected text is written exactly."""
    if is_terminal(err=err):
        text = printable(text)
        if dim and os.environ.get("TERM") != "dumb":
            text = click.style(text, dim=True)
    # Without `color`, click would remove escape codes from text that is redirected.
    click.echo(text, nl=False, err=err, color=True)


def notify(message: str) -> None:
    write(f"{message}\n", err=True)
