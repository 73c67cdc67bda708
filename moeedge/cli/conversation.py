"""A chat's messages, and which of them the model still sees."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import dropwhile, takewhile
from typing import Any

ChatMessage = dict[str, Any]


class Conversation:
    """A turn is a user's message and all that follows, so a tool call is never parted from its result."""

    def __init__(self, messages: Iterable[ChatMessage] = ()) -> None:
        self.messages = list(messages)
        self.dropped = 0  # The oldest turns, which are left out of the prompt but can still be saved.

    @property
    def system(self) -> str:
        return "\n\n".join(message["content"] for message in takewhile(_is_instruction, self.messages))

    @system.setter
    def system(self, text: str) -> None:
        opening = [{"role": "system", "content": text}] if text else []
        self.messages = [*opening, *dropwhile(_is_instruction, self.messages)]

    @property
    def turns(self) -> int:
        return sum(message["role"] == "user" for message in self.messages)

    @property
    def open_call(self) -> dict[str, Any] | None:
        """The first tool call of the last answer that has no result yet."""
        results = list(takewhile(lambda message: message["role"] == "tool", reversed(self.messages)))
        before = self.messages[: len(self.messages) - len(results)]
        calls = before[-1].get("tool_calls", []) if before else []
        if len(results) >= len(calls):
            return None
        answered = [result.get("tool_call_id") for result in results]
        unanswered = [call for call in calls if call["id"] not in answered]
        # Results without ids answer the calls in order.
        return dict((unanswered or calls)[len(results) - len(calls)])

    def add_input(self, text: str) -> None:
        """Adds the result of the open call if there is one, and else a question."""
        if call := self.open_call:
            name = call["function"]["name"]
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": text})
        else:
            self.messages.append({"role": "user", "content": text})

    def clear(self) -> None:
        self.messages = list(takewhile(_is_instruction, self.messages))
        self.dropped = 0

    def without_turns(self, count: int) -> list[ChatMessage]:
        """Returns the messages, less the oldest `count` turns. System messages always stay."""
        starts = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        start = starts[count] if count else 0
        return [*filter(_is_instruction, self.messages[:start]), *self.messages[start:]]


def _is_instruction(message: ChatMessage) -> bool:
    return message["role"] in ("system", "developer")
