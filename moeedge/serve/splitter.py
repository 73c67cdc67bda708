"""Sorting an answer's text, as it comes, into reasoning, content and tool calls."""

from __future__ import annotations

from collections.abc import Iterator

from moeedge.runtime.streaming import safe_length
from moeedge.serve.dialect import Markers, State


class Splitter:
    """It yields a tool call's text only once that is whole."""

    def __init__(self, markers: Markers, state: State) -> None:
        self._markers, self._state, self._text = markers, state, ""
        self._call, self._fresh = "", state != "content"

    def add(self, text: str) -> Iterator[tuple[State, str]]:
        self._text += text
        while self._text:
            if self._fresh:
                self._text = self._text.lstrip()
            markers = self._markers[self._state]
            at, marker = min(((self._text.find(m), m) for m in markers if m in self._text), default=(0, ""))
            stop = at if marker else safe_length(self._text, markers)
            if self._state == "opening" and stop:
                self._state = "content"
                continue
            yield from self._emit(self._text[:stop])
            self._text = self._text[stop + len(marker) :]
            if not marker:
                return
            yield from self._end_call()
            self._state, self._fresh = markers[marker], True

    def finish(self) -> Iterator[tuple[State, str]]:
        yield from self._emit(self._text)
        yield from self._end_call()

    def _emit(self, text: str) -> Iterator[tuple[State, str]]:
        self._fresh &= not text
        if self._state == "tool":
            self._call += text
        elif text:
            yield "reasoning" if self._state == "reasoning" else "content", text

    def _end_call(self) -> Iterator[tuple[State, str]]:
        if self._call:
            yield "tool", self._call
        self._call = ""
