"""Splitting an answer into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut into pieces.
"""

from __future__ import annotations

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from moeedge.chat.calls import Call
from moeedge.chat.markers import MarkerSearch, MarkerTokens
from moeedge.chat.output import Delta, ParsedOutput
from moeedge.chat.tools import Tool, ToolCall

Section = Literal[
    "between",  # No marker or text has yet shown what comes next.
    "header",  # Of a message in Harmony.
    "reasoning",
    "draft",  # A call inside reasoning.
    "content",
    "response",  # Content inside tags.
    "opened",  # After the marker that starts a call, which the model may only be mentioning.
    "call",
]
Actions = dict[str, Callable[[str], None]]  # For each marker, what to do when it comes.


class NewCall(NamedTuple):
    tools: list[Tool]  # Those that it can be for.
    text: str  # What has been written of it, as its grammar would have it.


class AnswerParser(ABC):
    """Goes from section to section as markers come. A subclass says which markers do what."""

    def __init__(
        self,
        special_tokens: Mapping[int, str],
        tools: Sequence[Tool],
        section: Section,
        actions: Mapping[Section, Actions],
        inner_markers: Collection[str],
    ) -> None:
        """`inner_markers` end no section, but are needed to read a header or a call."""
        self.section = section
        self._tools = {tool.name: tool for tool in tools}
        self._output = ParsedOutput(inside_text=section == "content")
        self._pending = ""  # Text that could be the start of a marker.
        self._collected = ""  # The text of a header or a call, so far.
        self._call_is_new = False
        markers = [marker for own in actions.values() for marker in own]
        self.tokens = MarkerTokens(special_tokens, [*markers, *inner_markers])
        self._actions = {
            name: {self.tokens.with_stand_ins(marker): action for marker, action in own.items()}
            for name, own in actions.items()
        }
        self._searches = {name: MarkerSearch(own) for name, own in self._actions.items()}

    @property
    def holding(self) -> bool:
        return bool(self._pending or self._collected or self._output.space) or self.section == "call"

    @property
    def is_reasoning(self) -> bool:
        return self.section in ("reasoning", "draft")

    @property
    def ends_with_drafted_calls(self) -> bool:
        return False

    def add(self, text: str) -> None:
        """For a token in `tokens.stand_ins`, the text is its value there."""
        self._pending += text
        while self._pending and self._settle_section():
            before, marker, self._pending = self._searches[self.section].partition(self._pending)
            self._read(before)
            if not marker:
                break
            self._actions[self.section][marker](marker)

    def take(self) -> Delta:
        """Returns what has been found since the last time."""
        return self._output.take()

    def take_new_call(self) -> NewCall | None:
        """Returns the call that is being written, if it has started since the last time."""
        is_new = self._call_is_new and self.section in ("opened", "call", "draft")
        self._call_is_new = False
        return self._describe_call() if is_new else None

    @abstractmethod
    def finish(self, *, cut_short: bool) -> None:
        """Decides about all that was held back."""

    @abstractmethod
    def _settle_section(self) -> bool:
        """Changes section if the pending text shows that it should. Returns False if more text is needed."""

    @abstractmethod
    def _read(self, text: str) -> None:
        """Takes text that belongs to the present section."""

    @abstractmethod
    def _describe_call(self) -> NewCall: ...

    def _read_pending(self) -> None:
        self._read(self._pending)
        self._pending = ""

    def _enter(self, section: Section, marker: str = "") -> None:
        self.section = section
        self._collected = ""
        self._output.note_marker()

    def _checked(self, calls: Sequence[Call]) -> list[ToolCall]:
        """Raises ValueError unless the calls are for tools that were offered, and JSON can hold them."""
        checked = []
        for name, arguments in calls:
            if name not in self._tools or not isinstance(arguments, dict):
                raise ValueError("the call is for no tool")
            # Encoding replaces half of a surrogate pair, which no client could be sent.
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="replace")
            checked.append(ToolCall(f"call_{secrets.token_hex(12)}", name, json.loads(encoded)))
        return checked
