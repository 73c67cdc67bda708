"""Splitting an answer into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut into pieces.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from moeedge.chat.formats import CHANNEL, CONSTRAIN, END, MESSAGE, START, ChatFormat
from moeedge.chat.tools import TOOL_NAME, Tool, ToolCall

# "between" lasts until a marker or some text shows what comes next. A "draft" is a call inside reasoning.
Section = Literal["between", "header", "reasoning", "content", "call", "draft"]
Actions = dict[str, Callable[[str], None]]  # For each marker, what to do when it comes.

# A special token is a marker only as a token, and not when the model spells it out. So in the text it stands
# as a lone surrogate, which no tokenizer can decode to.
_FIRST_SURROGATE = 0xD800
_SURROGATES = re.compile("[\ud800-\udfff]")


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _Markers:
    """The markers that end one section, each with what to do then."""

    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self.pattern = re.compile("|".join(map(re.escape, actions)) or "(?!)")
        self._prefixes = {marker[:length] for marker in actions for length in range(1, len(marker))}
        self._longest = max(map(len, actions), default=0)

    def safe_length(self, text: str) -> int:
        """Returns the length of the text, without any ending that could grow into a marker."""
        starts = range(max(0, len(text) - self._longest), len(text))
        return next((at for at in starts if text[at:] in self._prefixes), len(text))


class AnswerParser:
    def __init__(
        self,
        chat_format: ChatFormat,
        special_tokens: Mapping[int, str],
        tools: Sequence[Tool],
        section: Section,
        *,
        content_is_json: bool = False,
    ) -> None:
        self.section = section
        self._format = chat_format
        self._tools = {tool.name: tool for tool in tools}
        self._syntax = chat_format.calls if tools else None
        self._delta = Delta()
        self._pending = ""  # Text that could be the start of a marker.
        self._collected = ""  # The text of a header or a call, so far.
        self._space = ""  # White space that is dropped if the section ends after it.
        self._fresh = section != "content"  # The section has had only white space.
        self._written: set[str] = set()
        self._drafts: list[str] = []  # They are calls if nothing follows them, and otherwise reasoning.
        self._new_call: str | None = None

        actions = self._actions(content_is_json)
        inner = (
            (CHANNEL, CONSTRAIN)
            if chat_format.is_harmony
            else self._syntax.inner_markers
            if self._syntax
            else ()
        )
        spelled = "\0".join([*inner, *(marker for each in actions.values() for marker in each)])
        used = {token: text for token, text in special_tokens.items() if text in spelled}
        self.marker_tokens = {token: chr(_FIRST_SURROGATE + n) for n, token in enumerate(used)}
        self._spellings = {ord(self.marker_tokens[token]): text for token, text in used.items()}
        self._markers = {
            name: _Markers({self._with_tokens(marker): action for marker, action in each.items()})
            for name, each in actions.items()
        }

    @property
    def holding(self) -> bool:
        return bool(self._pending or self._collected or self._space or self._drafts)

    def add(self, text: str) -> Delta:
        """For a token in `marker_tokens`, the text is its value there."""
        self._pending += text
        self._new_call = None
        while self._pending:
            markers = self._markers[self.section]
            found = markers.pattern.search(self._pending)
            stop = found.start() if found else markers.safe_length(self._pending)
            before, self._pending = self._pending[:stop], self._pending[stop:]
            if self.section == "between" and before.strip():
                self.section = "content"
                self._pending = before + self._pending
                continue
            self._take(before)
            if not found:
                break
            self._pending = self._pending[len(found[0]) :]
            markers.actions[found[0]](found[0])
        return self._take_delta()

    def finish(self, *, cut_short: bool) -> Delta:
        if self.section == "between" and self._pending:
            self.section = "content"
        self._take(self._pending)
        self._pending = ""
        if self.section == "header" and not _SURROGATES.search(self._collected):
            self._write("content", "" if cut_short and "to=" in self._collected else self._collected)
        elif self.section == "call" and not self._end_call():
            self._write(
                "content", self._collected.partition(" ")[2] if self._format.is_harmony else self._collected
            )
        elif self.section == "draft":
            self._drafts.append(self._collected)
        elif self.section == "content" and not self._fresh:
            self._delta.content += self._space
        parsed = [self._parse(draft) for draft in self._drafts]
        if not cut_short and all(calls and not rest.strip() for calls, rest in parsed):
            self._delta.tool_calls += [call for calls, _ in parsed for call in calls]
        else:
            self._release_drafts()
        self._collected, self._space, self._drafts = "", "", []
        return self._take_delta()

    def new_call(self) -> tuple[list[Tool], str] | None:
        """If the last text started a call, returns the tools that it can be for, and its text so far."""
        if self._new_call is None or self.section != "call":
            return None
        if self._format.is_harmony:
            name, _, text = self._collected.partition(" ")
            return ([self._tools[name]], text) if name in self._tools else None
        return list(self._tools.values()), self._collected[len(self._new_call) :] + self._pending

    def _actions(self, content_is_json: bool) -> dict[Section, Actions]:
        def enter(section: Section) -> Callable[[str], None]:
            return partial(self._enter, section)

        reasoning, syntax = self._format.reasoning, self._syntax
        if self._format.is_harmony:
            ends = dict.fromkeys((END, START), enter("header"))
            calls: Actions = dict.fromkeys(ends, self._end_harmony_call)
            return {"header": {MESSAGE: self._end_header}, "reasoning": ends, "content": ends, "call": calls}
        actions: dict[Section, Actions] = {
            "between": {},
            "reasoning": {},
            "content": {},
        }
        if reasoning:
            actions["between"] |= {reasoning.start: enter("reasoning"), reasoning.end: enter("between")}
            actions["reasoning"][reasoning.end] = enter("between")
            if tags := reasoning.content_tags:
                actions["between"][tags[0]] = enter("content")
                actions["content"][tags[1]] = enter("between")
        if syntax:
            starts = dict.fromkeys(
                [syntax.start, *syntax.loose_starts(list(self._tools.values()))], self._start_call
            )
            actions["between"] |= starts
            actions["content"] |= {} if content_is_json else starts
            actions["call"] = {syntax.start: self._start_call} | (
                {syntax.end: self._close_call} if syntax.end else {}
            )
            if reasoning and (draft := syntax.start_in_reasoning()):
                actions["reasoning"][draft] = self._start_draft
                actions["draft"] = {syntax.end: self._close_draft, reasoning.end: self._close_draft}
        return actions

    def _enter(self, section: Section, marker: str = "") -> None:
        self.section = section
        self._collected = self._space = ""
        self._fresh = True

    def _take(self, text: str) -> None:
        if self.section in ("header", "call", "draft"):
            self._collected += text
        else:
            self._write("reasoning" if self.section == "reasoning" else "content", text)

    def _write(self, kind: str, text: str) -> None:
        text = self._space + _SURROGATES.sub("", text)
        body = text.rstrip() if self._markers[self.section].actions else text
        self._space = text[len(body) :]
        if not body:
            return
        self._release_drafts()
        if self._fresh:
            # Blank lines and a lone space belong to the marker before them, and indentation to the text.
            indent = body[: len(body) - len(body.lstrip())].rpartition("\n")[2]
            body = "\n\n" * (kind in self._written) + indent * (indent != " ") + body.lstrip()
            self._fresh = False
        self._written.add(kind)
        setattr(self._delta, kind, getattr(self._delta, kind) + body)

    def _end_header(self, marker: str) -> None:
        header = self._collected.translate(self._spellings)
        recipient = re.search(rf"to=(?:functions\.)?({TOOL_NAME})", header)
        if recipient and recipient[1] in self._tools:
            self._enter("call")
            self._collected = f"{recipient[1]} "
            self._new_call = marker
        else:  # A message to a tool that nobody offered is not for the user.
            self._enter("reasoning" if recipient or f"{CHANNEL}analysis" in header else "content")

    def _end_harmony_call(self, marker: str) -> None:
        if not self._end_call():
            self._write("content", self._collected.partition(" ")[2])
        self._enter("header")

    def _start_call(self, marker: str) -> None:
        if self.section == "call" and not self._end_call():
            self._collected += marker  # It may be inside a string.
            return
        self._release_drafts()
        self._enter("call")
        self._collected = marker
        self._new_call = marker if self._syntax and marker == self._with_tokens(self._syntax.start) else None

    def _close_call(self, marker: str) -> None:
        self._collected += marker
        if self._end_call():
            self._enter("between")

    def _end_call(self) -> bool:
        calls, rest = self._parse(self._collected)
        self._delta.tool_calls += calls
        if calls:
            self._write("content", rest)
        return bool(calls)

    def _start_draft(self, marker: str) -> None:
        self.section = "draft"
        self._collected = self._space + marker
        self._space = ""

    def _close_draft(self, marker: str) -> None:
        assert self._format.reasoning
        ends_reasoning = marker == self._with_tokens(self._format.reasoning.end)
        self._drafts.append(self._collected + ("" if ends_reasoning else marker))
        self._collected = ""
        self.section = "reasoning"
        if ends_reasoning:
            self._enter("between")

    def _release_drafts(self) -> None:
        self._delta.reasoning += _SURROGATES.sub("", "".join(self._drafts)).rstrip()
        self._drafts = []

    def _parse(self, text: str) -> tuple[list[ToolCall], str]:
        """Returns no calls unless all are well formed, and for tools that were offered."""
        assert self._syntax
        text = text.translate(self._spellings).lstrip()
        text = text.removeprefix(self._syntax.start).removeprefix("<tool_call>")
        try:
            calls, rest = self._syntax.parse(text, self._tools)
            # This refuses what JSON cannot hold, and replaces half of a surrogate pair.
            calls = json.loads(
                json.dumps(calls, ensure_ascii=False, allow_nan=False).encode(errors="replace")
            )
        except (ValueError, TypeError, RecursionError):
            return [], ""
        if not all(name in self._tools and isinstance(arguments, dict) for name, arguments in calls):
            return [], ""
        rest = rest.strip().removeprefix(self._syntax.end or "</tool_call>")
        return [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in calls], rest

    def _with_tokens(self, marker: str) -> str:
        for code, text in self._spellings.items():
            marker = marker.replace(text, chr(code))
        return marker

    def _take_delta(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta
