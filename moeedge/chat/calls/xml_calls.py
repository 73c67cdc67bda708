"""Calls in Qwen's XML, where a value has no quotes and only its schema says whether it is a string."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.calls import Call, CallSyntax
from moeedge.chat.calls.literals import read_literal
from moeedge.chat.calls.xml_grammar import KEY, function_grammar
from moeedge.chat.lark import Lark, quote
from moeedge.chat.schema import JSON_TYPES, Schema, alternatives, properties_of
from moeedge.chat.tools import TOOL_NAME, Tool

_FUNCTION = re.compile(rf"\s*<function=({TOOL_NAME})>")
_PARAMETER = re.compile(rf"\s*<parameter=({KEY})>")
# A value may hold the closing tag itself, so that counts only where the next tag follows it.
_END_PARAMETER = r"</parameter>(?=\s*(?:<parameter=|</function>))"
_END_FUNCTION = re.compile(r"\s*</function>")


class Xml(CallSyntax):
    """<tool_call>\\n<function=f>\\n<parameter=x>\\n1\\n</parameter>\\n</function>\\n</tool_call>"""

    is_json = False
    between = "\n"
    padding = "\n"

    def loose_starts(self, tools: Sequence[Tool]) -> list[str]:
        return [f"<function={tool.name}>" for tool in tools]

    def start_in_reasoning(self) -> str | None:
        return f"{self.start}\n<function="

    def may_begin_with(self, character: str) -> bool:
        return character == "<"

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        calls = []
        at = 0
        while function := _FUNCTION.match(text, at):
            tool = tools.get(function[1]) or Tool(function[1], {}, strict=False, definition={})
            arguments, at = _read_arguments(text, function.end(), tool)
            if not (end := _END_FUNCTION.match(text, at)):
                raise ValueError("a call is not closed")
            calls.append((function[1], arguments))
            at = end.end()
        return calls, text[at:]

    def render(self, calls: Sequence[Call]) -> str:
        text = "\n"
        for name, arguments in calls:
            text += f"<function={name}>\n"
            for key, value in arguments.items():
                text += (
                    f"<parameter={key}>\n{value if isinstance(value, str) else quote(value)}\n</parameter>\n"
                )
            text += "</function>\n"
        return text

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        function = lark.either(function_grammar(lark, tool) for tool in tools)
        return f"{function} {lark.literal(self.end)}"


def _read_arguments(text: str, at: int, tool: Tool) -> tuple[dict[str, Any], int]:
    root = tool.parameters
    schemas: dict[str, list[Any]] = {}
    for each in alternatives(root, root):
        for name, schema in properties_of(each).items():
            schemas.setdefault(name, []).append(schema)
    arguments: dict[str, Any] = {}
    while parameter := _PARAMETER.match(text, at):
        name = parameter[1]
        to_come = [other for other in schemas if other != name and other not in arguments]
        if not (end := _end_of_value(tool, to_come).search(text, parameter.end())):
            raise ValueError("a parameter is not closed")
        value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        schema = {"anyOf": schemas[name]} if name in schemas else root.get("additionalProperties")
        arguments[name] = _read_value(value, alternatives(schema, root))
        at = end.end()
    return arguments, at


def _end_of_value(tool: Tool, to_come: Sequence[str]) -> re.Pattern[str]:
    """Where no grammar holds it, a model sometimes goes on to the next tag without closing a parameter."""
    if tool.strict:
        return re.compile(_END_PARAMETER)
    next_tags = ["</function>\n</tool_call>"]
    for name in to_come:
        tag = re.escape(f"<parameter={name}>")
        # If the same tag comes again in this call, the first was only text.
        next_tags.append(rf"{tag}\n(?!(?:(?!</function>).)*{tag})")
    return re.compile(rf"{_END_PARAMETER}|(?<=\n)(?={'|'.join(next_tags)})", re.S)


def _read_value(text: str, schemas: list[Schema]) -> Any:
    if any(text in schema.get("enum", ()) for schema in schemas):
        return text
    types = {schema.get("type") for schema in schemas}
    if types == {"string"}:
        return text
    try:
        value = read_literal(text)
        json.dumps(value, allow_nan=False)  # Text such as "NaN" or "{1}" is a literal, but not JSON.
    except (ValueError, TypeError):
        return text
    kind = JSON_TYPES.get(type(value))
    may_be_text = any(x.get("type") in ("string", None) and "enum" not in x for x in schemas)
    if not may_be_text:
        return value
    # So another type must be allowed and lose nothing, as the number 3.1 would of "3.10".
    allowed = None in types or kind in types or (kind == "integer" and "number" in types)
    exact = kind in ("array", "object") or text in (quote(value), repr(value))
    return value if kind and allowed and exact else text
