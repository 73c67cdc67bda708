"""How a model marks reasoning and tool calls. This is detected from its chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from moeedge.runtime.grammar import json_rule
from moeedge.serve.requests import Call, Function

# The state is "undecided" until a marker or some text shows which part of the answer comes next.
State = Literal["undecided", "reasoning", "content", "tool"]
# For each state: the markers that end it, and the state that each marker leads to.
Markers = dict[State, dict[str, State]]

THINK, END_THINK = "<think>", "</think>"
GRANITE_CALL, CALL, END_CALL = "<|tool_call|>", "<tool_call>", "</tool_call>"

# Each key is a phrase that identifies a chat template with these markers.
_REASONING: dict[str, Markers] = {
    END_THINK: {"undecided": {THINK: "reasoning"}, "reasoning": {END_THINK: "undecided"}},
    "</response>": {"undecided": {"<response>": "content"}, "content": {"</response>": "content"}},
    "Here is my response:": {
        "undecided": {"Here is my thought process:": "reasoning"},
        "reasoning": {"Here is my response:": "undecided"},
    },
    "<|channel|>": {
        "undecided": {
            "<|channel|>analysis<|message|>": "reasoning",
            "<|start|>assistant": "undecided",
            "<|channel|>final<|message|>": "content",
        },
        "reasoning": {"<|end|>": "undecided"},
    },
}


class Dialect:
    def __init__(self, template: str) -> None:
        self._reasoning = [markers for phrase, markers in _REASONING.items() if phrase in template]
        self.has_reasoning = bool(self._reasoning)
        self.renders_calls = "tool_calls" in template
        self.call_start = next((marker for marker in (GRANITE_CALL, CALL) if marker in template), None)
        self.calls_in_xml = "<function=" in template

    def markers(self, *, tools: bool) -> Markers:
        tables = list(self._reasoning)
        if tools and self.call_start:
            # CALL is always accepted, because a Granite model may write it as text.
            starts: dict[str, State] = {self.call_start: "tool", CALL: "tool"}
            tables.append({"undecided": starts, "content": starts, "tool": {END_CALL: "undecided"}})
        merged: Markers = {"undecided": {}, "reasoning": {}, "content": {}, "tool": {}}
        for table in tables:
            for state, transitions in table.items():
                merged[state] |= transitions
        return merged

    def call_grammar(self, functions: Sequence[Function], *, parallel: bool) -> str:
        """The grammar after `call_start`. Each schema is a separate rule, so that its `$ref`s resolve."""
        calls = " | ".join(
            f"{_quoted(_json_before_arguments(each.name))} arguments_{index}"
            for index, each in enumerate(functions)
        )
        listed = '"[" call (", " call)* "]"' if parallel else '"[" call "]"'
        rules = f'body: {listed if self.call_start == GRANITE_CALL else "call"}\ncall: ({calls}) "}}"\n'
        for index, each in enumerate(functions):
            schema = {"type": "object"} | (each.parameters or {"additionalProperties": False})
            rules += json_rule(f"arguments_{index}", schema, lenient=not each.strict)
        return rules

    def render_calls(self, calls: Sequence[dict[str, Any]]) -> str:
        """For a template that does not render calls. Every '<' is escaped, so no special token gets in."""
        return f"{self.call_start}{json.dumps(calls, ensure_ascii=False).replace('<', _LESS_THAN)}"


_LESS_THAN = r"\u003c"


def parse_calls(text: str, functions: Sequence[Function]) -> list[Call]:
    """Returns an empty list unless the whole text is well-formed calls of these functions."""
    properties = {each.name: (each.parameters or {}).get("properties", {}) for each in functions}
    calls: list[dict[str, Any]]
    try:
        if xml := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL):
            found = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", xml[2], re.DOTALL)
            calls = [
                {
                    "name": xml[1],
                    "arguments": {k: _parse_parameter(v, properties[xml[1]].get(k, {})) for k, v in found},
                }
            ]
        else:
            calls = parsed if isinstance(parsed := json.loads(text), list) else [parsed]
        if all(call["name"] in properties for call in calls):
            return [Call(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return []


def _parse_parameter(value: str, schema: dict[str, Any]) -> Any:
    """Parses an XML parameter. Its strings have no quotes, and its booleans may be spelled as in Python."""
    if any("string" in each.get("type", "") for each in [schema, *schema.get("anyOf", [])]):
        return value
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value


def _json_before_arguments(name: str) -> str:
    return f'{{"name": {_quoted(name)}, "arguments": '


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
