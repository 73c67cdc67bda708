"""Reading values that are written as JSON, as Python's literals, or as a mixture. No code is run."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from typing import Any

from moeedge.chat.calls import JSON

_PIECE = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\w+|.""", re.S)
_ESCAPE = re.compile(r"""\\(?:[\\'"nrtbf]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})""")
_PYTHON_NAMES = {"true": "True", "false": "False", "null": "None"}


def read_literal(text: str) -> Any:
    """Raises ValueError if the text is not one value."""
    with contextlib.suppress(ValueError, RecursionError):
        return JSON.decode(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's parser warns of text such as "1in".
            return ast.literal_eval(_PIECE.sub(_as_python, text.strip()))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("it is not a literal") from error


def end_of_literal(text: str, start: int) -> int:
    """Returns where the comma or the bracket is that follows the value at `start`."""
    depth = 0
    for piece in _PIECE.finditer(text, start):
        if not depth and piece[0] in ",)]}":
            return piece.start()
        if piece[0] in "([{":
            depth += 1
        elif piece[0] in ")]}":
            depth -= 1
    raise ValueError("a value does not end")


def unescaped(text: str) -> str:
    """Reads the inside of a Python string. An unknown escape, such as \\d, stays as it is."""
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text)


def _as_python(found: re.Match[str]) -> str:
    piece = found[0]
    if len(piece) == 1 or piece[0] not in "'\"":
        return _PYTHON_NAMES.get(piece, piece)
    with contextlib.suppress(ValueError):
        return repr(JSON.decode(piece))
    return repr(unescaped(piece[1:-1]))
