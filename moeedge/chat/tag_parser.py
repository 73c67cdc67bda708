"""Reading answers that have their reasoning and their calls between tags, as all but gpt-oss's do."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial

from moeedge.chat.calls import CallSyntax
from moeedge.chat.formats import ChatFormat, Reasoning
from moeedge.chat.markers import without_stand_ins
from moeedge.chat.parser import Actions, AnswerParser, NewCall, Section
from moeedge.chat.tools import Tool, ToolCall


class TagParser(AnswerParser):
    def __init__(
        self,
        chat_format: ChatFormat,
        special_tokens: Mapping[int, str],
        tools: Sequence[Tool],
        section: Section,
        *,
        content_is_json: bool = False,
    ) -> None:
        self._syntax = chat_format.calls if tools else None
        self._content_is_json = content_is_json
        self._opener = ""  # The marker that started the present call.
        self._drafts: list[str] = []  # They are calls if nothing follows them, and otherwise reasoning.
        actions: dict[Section, Actions] = {"between": {}, "reasoning": {}, "content": {}, "response": {}}
        if chat_format.reasoning:
            self._add_reasoning_actions(actions, chat_format.reasoning)
        if self._syntax:
            self._add_call_actions(actions, self._syntax, tools)
        if self._syntax and chat_format.reasoning:
            self._add_draft_actions(actions, self._syntax, chat_format.reasoning)
        inner_markers = self._syntax.inner_markers if self._syntax else ()
        super().__init__(special_tokens, tools, section, actions, inner_markers)

    def _add_reasoning_actions(self, actions: dict[Section, Actions], reasoning: Reasoning) -> None:
        actions["between"][reasoning.start] = partial(self._enter, "reasoning")
        actions["between"][reasoning.end] = partial(self._enter, "between")
        actions["reasoning"][reasoning.end] = partial(self._enter, "between")
        if reasoning.content_tags:
            start, end = reasoning.content_tags
            actions["between"][start] = partial(self._enter, "response")
            actions["response"][end] = self._close_response

    def _add_call_actions(
        self, actions: dict[Section, Actions], syntax: CallSyntax, tools: Sequence[Tool]
    ) -> None:
        starts: Actions = dict.fromkeys([*syntax.openers, *syntax.loose_starts(tools)], self._open_call)
        actions["between"] |= starts
        if not self._content_is_json:
            actions["content"] |= starts
            actions["response"] |= starts
        actions["call"] = {syntax.start: self._open_next_call}
        if syntax.end:
            actions["call"][syntax.end] = self._close_call

    def _add_draft_actions(
        self, actions: dict[Section, Actions], syntax: CallSyntax, reasoning: Reasoning
    ) -> None:
        if start := syntax.start_in_reasoning():
            actions["reasoning"][start] = self._open_draft
            actions["draft"] = {syntax.end: self._close_draft, reasoning.end: self._abandon_draft}

    @property
    def holding(self) -> bool:
        return super().holding or bool(self._drafts) or self.section == "opened"

    @property
    def ends_with_drafted_calls(self) -> bool:
        return self.section != "draft" and bool(self._drafted_calls())

    def finish(self, *, cut_short: bool) -> None:
        while self.section == "call":
            self._finish_call(cut_short=cut_short)
        if self.section == "opened" and cut_short:
            self._enter("between")
        elif self.section == "opened":
            self._open_as_text()
        elif cut_short and self._pending != without_stand_ins(self._pending):
            self._pending = ""  # It has a special token, so it can only be the start of a marker.
        elif self.section == "between" and self._pending.strip():
            self.section = "content"
        self._read_pending()
        if self.section == "draft":
            self._drafts.append(self._collected)
        if self.section in ("content", "response"):
            self._output.keep_space()
        if not cut_short and (calls := self._drafted_calls()):
            self._output.delta.tool_calls += calls
            self._drafts = []
        self._release_drafts()

    def _settle_section(self) -> bool:
        if self.section == "opened":
            assert self._syntax
            first = self._pending.lstrip()[:1]
            if not first:
                return False
            if self._syntax.may_begin_with(first):
                self._begin_call()
            else:
                self._open_as_text()
        elif self.section == "between" and self._searches["between"].partition(self._pending)[0].strip():
            self.section = "content"
        return True

    def _read(self, text: str) -> None:
        if self.section in ("call", "draft"):
            self._collected += text
            return
        if text.strip():
            self._release_drafts()
        if self.section == "response" and self._content_is_json:
            self._collected += text
        self._output.write("reasoning" if self.section == "reasoning" else "content", text)
        if not self._actions[self.section]:
            self._output.keep_space()

    def _close_response(self, marker: str) -> None:
        if self._content_is_json and not _is_json(self._collected):
            self._read(marker)  # It is inside a string.
        else:
            self._enter("between")

    def _describe_call(self) -> NewCall:
        assert self._syntax
        text = self._body(self._collected + self._pending).lstrip()
        return NewCall(list(self._tools.values()), text and self._syntax.padding + text)

    def _open_call(self, marker: str) -> None:
        assert self._syntax
        self._opener = marker
        if self.tokens.spelled_out(marker) not in self._syntax.openers:
            self._begin_call()  # The marker is itself a part of the call.
            return
        # Text in the middle of a line may be only a mention, so no grammar may hold it to a call yet.
        is_token = marker != without_stand_ins(marker)
        self._call_is_new = is_token or not self._output.has_text or "\n" in self._output.space
        self._collected = ""
        self.section = "opened"

    def _open_as_text(self) -> None:
        self.section = "content"
        self._read(self._opener)

    def _begin_call(self) -> None:
        self._release_drafts()
        self.section = "call"
        self._collected = self._opener
        self._call_is_new = True

    def _open_next_call(self, marker: str) -> None:
        if self._end_call():
            self._open_call(marker)
        else:
            self._collected += marker  # It may be inside a string.

    def _close_call(self, marker: str) -> None:
        self._collected += marker
        self._end_call()

    def _end_call(self) -> bool:
        """Returns whether the text so far is a whole call."""
        calls, rest = self._parse(self._collected)
        if calls:
            self._output.delta.tool_calls += calls
            self._output.note_marker()
            self._output.write("content", rest)
            self._enter("between")
        return bool(calls)

    def _finish_call(self, *, cut_short: bool) -> None:
        self._read_pending()
        if self._end_call():
            return
        text = self._collected
        calls, rest = self._parse(text, unclosed=True)
        self._output.delta.tool_calls += calls
        body = text.removeprefix(self._opener).lstrip()
        if calls or cut_short:  # An unfinished call is content, less its markers.
            self._enter("content")
            unfinished = rest if calls else body
            for marker in self._syntax.inner_markers if self._syntax else ():
                unfinished = unfinished.replace(marker, "")
            self._read(unfinished)
            return
        # It is no call, so all of it is content. A good call may still come after it.
        self.section = "content"
        self._collected = ""
        self._read(text.removesuffix(body) + body[:1])
        self.add(body[1:])

    def _open_draft(self, marker: str) -> None:
        self.section = "draft"
        self._collected = self._output.space + marker if self._output.has_text else marker
        self._output.space = ""
        self._output.has_text = True
        self._call_is_new = True

    def _close_draft(self, marker: str) -> None:
        self._drafts.append(self._collected + marker)
        self._collected = ""
        self.section = "reasoning"

    def _abandon_draft(self, marker: str) -> None:
        self._drafts.append(self._collected)
        self._enter("between")

    def _release_drafts(self) -> None:
        self._output.delta.reasoning += without_stand_ins("".join(self._drafts)).rstrip()
        self._drafts = []

    def _drafted_calls(self) -> list[ToolCall]:
        parsed = [self._parse(draft) for draft in self._drafts]
        if not all(calls and not rest.strip() for calls, rest in parsed):
            return []
        return [call for calls, _ in parsed for call in calls]

    def _body(self, call: str) -> str:
        assert self._syntax
        text = self.tokens.spelled_out(call).lstrip()
        for opener in self._syntax.openers:
            text = text.removeprefix(opener)
        return text

    def _parse(self, text: str, *, unclosed: bool = False) -> tuple[list[ToolCall], str]:
        """Returns the calls and the text after them, or nothing unless all are well formed."""
        assert self._syntax
        body = self._body(text)
        try:
            calls, rest = (
                self._syntax.parse_unclosed(body) if unclosed else self._syntax.parse(body, self._tools)
            )
            return self._checked(calls), rest.strip().removeprefix(self._syntax.closer)
        except (ValueError, TypeError, RecursionError):
            return [], ""


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
