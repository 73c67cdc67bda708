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

    # Otherwise values have many spellings, so a call is held to a grammar only if that was asked for.
    is_json: ClassVar[bool] = True
    between: ClassVar[str | None] = None  # What separates two calls, if each has its own `start`.
    padding: ClassVar[str] = ""  # The white space that the grammar needs after `start`.
    inner_markers: ClassVar[tuple[str, ...]] = ()  # Other special tokens that `parse` must see.

    @property
    def openers(self) -> list[str]:
        """The markers that may come before the text that `parse` reads."""
        return [self.start]

    @property
    def closer(self) -> str:
        """The marker that may come after it."""
        return self.end

    def may_begin_with(self, character: str) -> bool:
        """Tells a call from a mention of `start`, by the next character that is not white space."""
        return True

    def loose_starts(self, tools: Sequence[Tool]) -> list[str]:
        """Returns the ways in which a call's own text begins, for models that may leave out `start`."""
        return []

    def start_in_reasoning(self) -> str | None:
        """Returns the text that shows a call inside reasoning to be more than a mention of `start`."""
        return None

    @abstractmethod
    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        """Returns the calls that follow `start`, and the text after them. Raises ValueError on a fault."""

    def parse_unclosed(self, text: str) -> tuple[list[Call], str]:
        """Returns the whole calls at the start of a list that does not end, and the text after them."""
        return [], text

    @abstractmethod
    def render(self, calls: Sequence[Call]) -> str:
        """Returns what goes between `start` and `end`, for a chat template that cannot write calls."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns a rule for all that follows one `start`, up to and with its `end`."""

    def whole_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns a rule for an answer that consists of calls."""
        call = lark.rule(f"{lark.literal(self.start)} {self.grammar(lark, tools, parallel)}")
        if not parallel or self.between is None:
            return call
        between = lark.literal(self.between)
        # It may come after the last call too. Otherwise, writing it would force one more.
        return f"{call} ({between} {call})* {between}?" if self.between else f"{call}+"


def as_list(item: str, parallel: bool, end: str = "") -> str:
    """A lone call may end in a comma too, as one token often has both that and the end of a string."""
    if parallel:
        return f'"[" SPACE? {item} ("," SPACE? {item})* SPACE? "]" {end}'
    return f'"[" SPACE? {item} (SPACE? "]" {end} | "," SPACE?)'
