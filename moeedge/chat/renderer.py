"""Rendering any conversation through a model's chat template, with all of its text."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from moeedge.chat.fitting import fit_to_template
from moeedge.chat.formats import CALL_SYNTAXES, ChatFormat, recognise_format
from moeedge.chat.messages import Turn
from moeedge.chat.repairs import repaired_tools, repaired_turns
from moeedge.chat.tools import Tool
from moeedge.errors import MoeEdgeError
from moeedge.model.template import ChatTemplate, TemplateFailed

# A template's habits are learnt by rendering these.
_SAMPLE_LIMIT = 4096
_QUESTION = {"role": "user", "content": "Hello"}
_TEXT = "Sample words."
_FUNCTION = {"name": "sample_tool", "arguments": {"key": "value"}}
_CALL = {"id": "123456789", "type": "function", "function": _FUNCTION}


class ChatRenderer:
    def __init__(self, template: ChatTemplate, source: str) -> None:
        self._template = template
        self._source = source

    @cached_property
    def format(self) -> ChatFormat:
        """Other models use the same markers around other syntaxes, so the template's own call must parse."""
        found = recognise_format(self._source)
        if not found.calls or found.is_harmony or "sample_tool" not in self._sample_call:
            return found
        written = self._sample_call.rpartition(found.calls.start)[2]
        for syntax in CALL_SYNTAXES:
            with contextlib.suppress(ValueError):
                if syntax.parse(written, {})[0] == [(_FUNCTION["name"], _FUNCTION["arguments"])]:
                    return found
        return found._replace(calls=None)

    @cached_property
    def space_before_answer(self) -> str:
        """What the template writes before an answer's text, but leaves to the model in a prompt."""
        before, found, _ = self._sample({"role": "assistant", "content": _TEXT}).partition(_TEXT)
        space = before.removeprefix(self._sample())
        return space if found and space.isspace() else ""

    def render(self, turns: list[Turn], tools: list[Tool], variables: Mapping[str, Any], limit: int) -> str:
        """Returns text for the template's `tokenize`."""
        turns = fit_to_template(turns, self.format, self._source)
        definitions: Sequence[Any] = [tool.definition for tool in tools]

        def render(turns: list[Turn], definitions: Sequence[Any]) -> str:
            options = {**variables, "tools": definitions or None}
            if not self._misplaces_text_beside_calls:
                return self._template.render(turns, limit, options=options)
            bare = [turn | {"content": ""} if "tool_calls" in turn else turn for turn in turns]
            return self._with_text_beside_calls(
                self._template.render(bare, limit, options=options), turns, limit
            )

        try:
            return render(turns, definitions)
        except TemplateFailed:
            for candidate in chain([definitions], repaired_tools(tools)):
                with contextlib.suppress(TemplateFailed):
                    render([_QUESTION], candidate)
                    definitions = candidate
                    break
            for repaired in chain([turns], repaired_turns(turns)):
                with contextlib.suppress(TemplateFailed):
                    return render(repaired, definitions)
            raise

    @cached_property
    def _misplaces_text_beside_calls(self) -> bool:
        """Mistral's older templates drop it. Gemma 4's puts it after the results, and ends the turn."""
        syntax = self.format.calls
        if not syntax or self.format.is_harmony or not self._sample_call:
            return False
        return _TEXT not in self._sample_call.partition(syntax.start)[0]

    def _with_text_beside_calls(self, text: str, turns: list[Turn], limit: int) -> str:
        """Puts it back where the model wrote it."""
        syntax = self.format.calls
        assert syntax
        preambles = []  # One for each marker that starts a call.
        for turn in turns:
            if "tool_calls" in turn:
                markers = 1 if syntax.between is None else len(turn["tool_calls"])
                preambles += [turn["content"]] + [""] * (markers - 1)
        first, *calls = text.rsplit(syntax.start, len(preambles))
        if len(calls) != len(preambles):
            return text
        quoted = self._template.quoted(preambles, limit)
        return first + "".join(
            before + syntax.start + call for before, call in zip(quoted, calls, strict=True)
        )

    @cached_property
    def _sample_call(self) -> str:
        return self._sample({"role": "assistant", "content": _TEXT, "tool_calls": [_CALL]})

    def _sample(self, *answer: Turn) -> str:
        try:
            return self._template.render([_QUESTION, *answer], _SAMPLE_LIMIT, open_answer=not answer)
        except MoeEdgeError:
            return ""
