"""Reading gpt-oss's answers. Each is a series of messages, whose headers say what kind they are."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from moeedge.chat.formats import CALL, CHANNEL, CONSTRAIN, END, HARMONY_CALL, MESSAGE, RETURN, START
from moeedge.chat.parser import Actions, AnswerParser, NewCall, Section
from moeedge.chat.tools import TOOL_NAME, Tool

_RECIPIENT = re.compile(rf"to=(?:functions\.)?({TOOL_NAME})")
_HEADER_STARTS = START, CHANNEL, CONSTRAIN, MESSAGE, "to="
_CHANNEL_AND_TEXT = re.compile(rf"{re.escape(CHANNEL)}final\s+(?!<\||json$)(\S.*)", re.S)


class HarmonyParser(AnswerParser):
    def __init__(self, special_tokens: Mapping[int, str], tools: Sequence[Tool], section: Section) -> None:
        ends: Actions = dict.fromkeys((END, START, CHANNEL, CALL, RETURN), self._end_message)
        actions: dict[Section, Actions] = dict.fromkeys(("reasoning", "content", "call"), ends)
        actions["header"] = {MESSAGE: self._end_header}
        super().__init__(special_tokens, tools, section, actions, [CONSTRAIN])
        self._recipient = ""

    def finish(self, *, cut_short: bool) -> None:
        self._read_pending()
        if self.section == "call":
            self._end_call(cut_short=cut_short)
        elif self.section == "content":
            self._output.keep_space()
        elif found := _CHANNEL_AND_TEXT.search(self.tokens.spelled_out(self._collected)):
            self._output.write("content", found[1])  # The model left out the marker that ends a header.

    def _settle_section(self) -> bool:
        if self.section != "header" or self._collected:
            return True
        text = self.tokens.spelled_out(self._pending).lstrip()
        if text.startswith(_HEADER_STARTS):
            return True
        if any(start.startswith(text) for start in _HEADER_STARTS):
            return False
        self.section = "content"  # The model has left out the header.
        return True

    def _read(self, text: str) -> None:
        if self.section == "reasoning" or self.section == "content":
            self._output.write(self.section, text)
        else:
            self._collected += text

    def _describe_call(self) -> NewCall:
        return NewCall([self._tools[self._recipient]], self._collected + self._pending)

    def _end_header(self, marker: str) -> None:
        header = self.tokens.spelled_out(self._collected)
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] in self._tools:
            self._enter("call")
            self._recipient = recipient[1]
            self._call_is_new = True
        elif recipient or f"{CHANNEL}analysis" in header:
            self._enter("reasoning")  # A message to a tool that nobody offered is not for the user either.
        else:
            self._enter("content")

    def _end_message(self, marker: str) -> None:
        if self.section == "call":
            self._end_call(cut_short=False)
        self._enter("header")
        if self.tokens.spelled_out(marker) in _HEADER_STARTS:
            self._collected = marker

    def _end_call(self, *, cut_short: bool) -> None:
        text = self.tokens.spelled_out(self._collected).strip()
        recipient = {self._recipient: self._tools[self._recipient]}
        try:
            calls, _ = HARMONY_CALL.parse(text if text or cut_short else "{}", recipient)
            self._output.delta.tool_calls += self._checked(calls)
        except (ValueError, RecursionError):
            self._output.write("content", text)
