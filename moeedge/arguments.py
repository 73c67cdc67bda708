"""Checks of a caller's arguments. A wrong one raises a `MoeEdgeError` that names it, not a `TypeError`."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from moeedge.errors import MoeEdgeError

T = TypeVar("T")
AnyPath = str | os.PathLike[str]


def as_path(name: str, value: object) -> str:
    """Checks a path or a name. The result is a string, because a Hugging Face name is not a path."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise MoeEdgeError(f"{name} must be a path or a name, not {value!r:.80}.")
    return text


def as_list(value: Any) -> list[Any]:
    """Accepts one value or a collection of them. A string counts as one value."""
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def one_of(name: str, value: object, choices: Sequence[T]) -> T:
    """Returns the choice that `value` names, in any letter case."""
    for choice in choices:
        if type(value) is type(choice) and str(value).lower() == str(choice):
            return choice
    raise MoeEdgeError(f"There is no {name} {value!r:.80}. Choose from: {', '.join(map(str, choices))}.")


def short_name(model: str) -> str:
    """Returns the last part of a model's path or Hugging Face name."""
    return Path(os.path.realpath(model)).name
