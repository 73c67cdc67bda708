"""The syntaxes in which models write tool calls. Each can be parsed, written, and enforced by a grammar."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from moeedge.chat.lark import Lark
from moeedge.chat.tools import Tool

Call = tuple[str, Any]  # A tool's name and its arguments.

# Models sometimes put a raw newline inside a string.
JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class CallSyntax(ABC):
    start: str
    end: str = ""  # Without one, a call ends where the next starts, or with the answer.

    is_json: ClassVar[bool] = (
        True  # Otherwise values have many spellings, and only strict tools get a grammar.
    )
    between: ClassVar[str | None] = None  # What separates two calls, if each has its own `start`.
    inner_markers: ClassVar[tuple[str, ...]] = ()  # Other special tokens that `parse` must see.

    def loose_starts(self, tools: Sequence[Tool]) -> list[str]:
        """Returns other text that starts a call, for models that do not always write `start`."""
        return []

    def start_in_reasoning(self) -> str | None:
        """Returns the text that shows a call inside reasoning to be more than a mention of `start`."""
        return None

    @abstractmethod
    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        """Returns the calls that follow `start`, and the text after them. Raises ValueError on a fault."""

    @abstractmethod
    def render(self, calls: Sequence[Call]) -> str:
        """Returns what goes between `start` and `end`, for a chat template that cannot write calls."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns a rule for all that follows one `start`, up to and with its `end`."""

    def whole_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns a rule for an answer that consists of calls."""
        call = lark.rule(f"{lark.literal(self.start)} {self.grammar(lark, tools, parallel)}")
        return (
            f"{call} ({lark.literal(self.between)} {call})*"
            if parallel and self.between is not None
            else call
        )


def as_list(item: str, parallel: bool) -> str:
    more = f'("," SPACE? {item})*' if parallel else ""
    return f'"[" SPACE? {item} {more} SPACE? "]"'
