"""Ctrl-C in a terminal chat, where it stops an answer and never the program."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class _Pressed(KeyboardInterrupt):
    """SIGTERM raises a plain `KeyboardInterrupt`, which must still end the program."""


class CtrlC:
    """While this is entered, Ctrl-C interrupts only the model, so the conversation is never half changed."""

    def __init__(self) -> None:
        self.pressed = False
        self._computing = False

    def __enter__(self) -> CtrlC:
        self._previous = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._previous)

    def until_pressed(self, tokens: Iterator[T]) -> Iterator[T]:
        with suppress(_Pressed):
            while not self.pressed and (token := self._next(tokens)) is not None:
                yield token

    def _next(self, tokens: Iterator[T]) -> T | None:
        self._computing = True
        try:
            return next(tokens, None)
        finally:
            self._computing = False

    def _handle(self, *_: object) -> None:
        self.pressed = True
        if self._computing:  # A long prompt would take too long to get to its first token.
            self._computing = False
            raise _Pressed
