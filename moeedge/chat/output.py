"""What a parser has found in an answer, without the white space that only surrounds its markers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from moeedge.chat.markers import without_stand_ins
from moeedge.chat.tools import ToolCall

TextKind = Literal["content", "reasoning"]


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ParsedOutput:
    def __init__(self, *, inside_text: bool) -> None:
        self.delta = Delta()
        self.space = ""  # It is dropped if a marker follows it.
        self.has_text = inside_text  # Since the last marker.
        self._written: set[TextKind] = set()

    def write(self, kind: TextKind, text: str) -> None:
        text = self.space + without_stand_ins(text)
        body = text.rstrip()
        self.space = text[len(body) :]
        if not body:
            return
        if not self.has_text:
            separator = "\n\n" if kind in self._written else ""
            body = separator + _without_padding(body)
        self.has_text = True
        self._written.add(kind)
        if kind == "content":
            self.delta.content += body
        else:
            self.delta.reasoning += body

    def keep_space(self) -> None:
        """Adds the white space after the content, once it is known that no marker follows."""
        if self.has_text:
            self.delta.content += self.space
            self.space = ""

    def note_marker(self) -> None:
        self.space = ""
        self.has_text = False

    def take(self) -> Delta:
        delta = self.delta
        self.delta = Delta()
        return delta


def _without_padding(text: str) -> str:
    """Blank lines and a lone space belong to the marker before them. Indentation belongs to the text."""
    body = text.lstrip()
    indent = text.removesuffix(body).rpartition("\n")[2]
    return body if indent == " " else indent + body
