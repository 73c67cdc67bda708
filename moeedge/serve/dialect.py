"""How a model's template marks reasoning and tool calls, judged from the template itself."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from moeedge.runtime.grammar import json_rule
from moeedge.serve.requests import Call, Function

# "opening" lasts until the answer has said something.
State = Literal["opening", "reasoning", "content", "tool"]
Markers = dict[State, dict[str, State]]

THINK, END_THINK = "<think>", "</think>"
GRANITE_CALL, CALL, END_CALL = "<|tool_call|>", "<tool_call>", "</tool_call>"

# By a phrase in the template: the markers that end each state.
_REASONING: dict[str, Markers] = {
    END_THINK: {"opening": {THINK: "reasoning"}, "reasoning": {END_THINK: "opening"}},
    "</response>": {"opening": {"<response>": "content"}, "content": {"</response>": "content"}},
    "Here is my response:": {
        "opening": {"Here is my thought process:": "reasoning"},
        "reasoning": {"Here is my response:": "opening"},
    },
    "<|channel|>": {
        "opening": {
            "<|channel|>analysis<|message|>": "reasoning",
            "<|start|>assistant": "opening",
            "<|channel|>final<|message|>": "content",
        },
        "reasoning": {"<|end|>": "opening"},
    },
}


class Dialect:
    def __init__(self, template: str) -> None:
        self._reasoning = [markers for phrase, markers in _REASONING.items() if phrase in template]
        self.reasons, self.shows_calls = bool(self._reasoning), "tool_calls" in template
        self.opener = next((marker for marker in (GRANITE_CALL, CALL) if marker in template), None)
        self.calls_in_xml = "<function=" in template

    def markers(self, *, tools: bool) -> Markers:
        tables = list(self._reasoning)
        if tools and self.opener:
            # In case a Granite model spells out the other opener.
            opens: dict[str, State] = {self.opener: "tool", CALL: "tool"}
            tables.append({"opening": opens, "content": opens, "tool": {END_CALL: "opening"}})
        merged: Markers = {"opening": {}, "reasoning": {}, "content": {}, "tool": {}}
        for table in tables:
            for state, ends in table.items():
                merged[state] |= ends
        return merged

    def call_rules(self, functions: Sequence[Function], *, several: bool) -> str:
        """What may follow the opener. Each schema is a rule of its own, so that its references hold."""
        calls = " | ".join(
            f"{_quoted(_call_start(each.name))} arguments_{at}" for at, each in enumerate(functions)
        )
        listed = '"[" call (", " call)* "]"' if several else '"[" call "]"'
        rules = f'body: {listed if self.opener == GRANITE_CALL else "call"}\ncall: ({calls}) "}}"\n'
        for at, each in enumerate(functions):
            schema = {"type": "object"} | (each.parameters or {"additionalProperties": False})
            rules += json_rule(f"arguments_{at}", schema, lenient=not each.strict)
        return rules

    def spell(self, calls: Sequence[dict[str, Any]]) -> str:
        """For a template that leaves calls out. No control token can survive the escaping."""
        return f"{self.opener}{json.dumps(calls, ensure_ascii=False).replace('<', _LESS_THAN)}"


_LESS_THAN = r"\u003c"


def parse_calls(text: str, functions: Sequence[Function]) -> list[Call]:
    """None at all, unless the whole text is well-formed calls of these functions."""
    known = {each.name: (each.parameters or {}).get("properties", {}) for each in functions}
    calls: list[dict[str, Any]]
    try:
        if xml := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL):
            found = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", xml[2], re.DOTALL)
            calls = [
                {"name": xml[1], "arguments": {k: _typed(v, known[xml[1]].get(k, {})) for k, v in found}}
            ]
        else:
            calls = parsed if isinstance(parsed := json.loads(text), list) else [parsed]
        if all(call["name"] in known for call in calls):
            return [Call(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return []


def _typed(value: str, schema: dict[str, Any]) -> Any:
    """XML does not quote its strings, and templates write truth values as Python does."""
    if any("string" in each.get("type", "") for each in [schema, *schema.get("anyOf", [])]):
        return value
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value


def _call_start(name: str) -> str:
    return f'{{"name": {_quoted(name)}, "arguments": '


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
