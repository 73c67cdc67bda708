"""Splits the streamed text of an answer into reasoning, content and tool calls."""

from __future__ import annotations

from collections.abc import Iterator

from moeedge.runtime.streaming import safe_length
from moeedge.serve.dialect import Markers, State


class Splitter:
    """Yields reasoning and content as they arrive, and each tool call only when it is complete."""

    def __init__(self, markers: Markers, state: State) -> None:
        self._markers = markers
        self._state = state
        self._text = ""  # Text is held back here while it could be the start of a marker.
        self._call = ""
        self._skip_whitespace = state != "content"

    def add(self, text: str) -> Iterator[tuple[State, str]]:
        self._text += text
        while self._text:
            if self._skip_whitespace:
                self._text = self._text.lstrip()
            markers = self._markers[self._state]
            at, marker = min(((self._text.find(m), m) for m in markers if m in self._text), default=(0, ""))
            stop = at if marker else safe_length(self._text, markers)
            if self._state == "undecided" and stop:
                self._state = "content"
                continue
            yield from self._emit(self._text[:stop])
            self._text = self._text[stop + len(marker) :]
            if not marker:
                return
            yield from self._end_call()
            self._state = markers[marker]
            self._skip_whitespace = True

    def finish(self) -> Iterator[tuple[State, str]]:
        yield from self._emit(self._text)
        yield from self._end_call()

    def _emit(self, text: str) -> Iterator[tuple[State, str]]:
        self._skip_whitespace &= not text
        if self._state == "tool":
            self._call += text
        elif text:
            yield "reasoning" if self._state == "reasoning" else "content", text

    def _end_call(self) -> Iterator[tuple[State, str]]:
        if self._call:
            yield "tool", self._call
        self._call = ""
