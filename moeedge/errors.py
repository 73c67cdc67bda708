"""Errors that the user can fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class MoeEdgeError(Exception):
    """Something the user can fix. The message names the cause and the remedy."""


class Interrupted(MoeEdgeError):
    """Nothing is wrong with the input, so the work done so far is worth keeping."""


class NotFinite(MoeEdgeError):
    """One text made a value overflow. The model can still answer others."""


class TooLong(MoeEdgeError):
    """A prompt does not fit in the context."""


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # Whatever was reading the messages has gone, which is no fault to explain.
        raise
    except OSError as error:
        raise MoeEdgeError(f"{error}. Check the path, its permissions and the free space.") from error


def install_line(extra: str) -> str:
    return f"In the moeedge checkout, run: pip install '.[{extra}]'"


def import_extra(module: str, extra: str, task: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # A library that it links to may be what is missing.
        raise MoeEdgeError(f"{task} needs the '{extra}' extra ({error}). {install_line(extra)}") from None


def require_torch(task: str) -> None:
    import_extra("torch", "convert", task)
