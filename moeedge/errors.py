"""Errors that the user can fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class MoeEdgeError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class Interrupted(MoeEdgeError):
    """The work stopped although the input is valid, so its saved progress is kept."""


class NotFinite(MoeEdgeError):
    """A value overflowed on one input. The model can still run on other inputs."""


class BadArgument(MoeEdgeError):
    """One argument is at fault. The server passes its name on."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class TooLong(MoeEdgeError):
    """A prompt does not fit in the context."""


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turns an `OSError` into a `MoeEdgeError` that suggests a remedy."""
    try:
        yield
    except BrokenPipeError:  # The reader has closed the pipe, so there is nothing for the user to fix.
        raise
    except OSError as error:
        raise MoeEdgeError(f"{error}. Check the path, its permissions and the free space.") from error


def install_line(extra: str) -> str:
    return f"In the moeedge checkout, run: pip install '.[{extra}]'"


def import_extra(module: str, extra: str, task: str) -> Any:
    """Imports an optional dependency, or explains that `task` needs the extra that installs it."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # An OSError means that a shared library is missing.
        raise MoeEdgeError(f"{task} needs the '{extra}' extra ({error}). {install_line(extra)}") from None


def require_torch(task: str) -> None:
    import_extra("torch", "convert", task)
