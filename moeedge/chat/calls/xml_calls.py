"""Calls in Qwen's XML, where a value has no quotes and only its schema says whether it is a string."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import Call, CallSyntax
from moeedge.chat.calls.python_calls import read_literal
from moeedge.chat.lark import Lark, quote
from moeedge.chat.schema import JSON_TYPES, Schema, alternatives, resolve
from moeedge.chat.tools import TOOL_NAME, Tool

_FUNCTION = re.compile(rf"\s*<function=({TOOL_NAME})>")
# A value may hold the closing tag itself, so that counts only where the next tag follows it.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(<parameter=|</function>))", re.S
)
_END_FUNCTION = re.compile(r"\s*</function>")
_END_PARAMETER = quote("\n</parameter>\n")


class Xml(CallSyntax):
    """<tool_call>\\n<function=f>\\n<parameter=x>\\n1\\n</parameter>\\n</function>\\n</tool_call>"""

    is_json = False
    between = "\n"

    def loose_starts(self, tools: Sequence[Tool]) -> list[str]:
        return [f"<function={tool.name}>" for tool in tools]

    def start_in_reasoning(self) -> str | None:
        return f"{self.start}\n<function="

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        calls, at = [], 0
        while function := _FUNCTION.match(text, at):
            root = tools[function[1]].parameters if function[1] in tools else {}
            properties = resolve(root, root).get("properties")
            arguments, at = {}, function.end()
            while parameter := _PARAMETER.match(text, at):
                schema = properties.get(parameter[1]) if isinstance(properties, Mapping) else None
                arguments[parameter[1]] = _read_value(parameter[2], alternatives(schema, root))
                at = parameter.end()
            if not (end := _END_FUNCTION.match(text, at)):
                raise ValueError("a call is not closed")
            calls.append((function[1], arguments))
            at = end.end()
        return calls, text[at:]

    def render(self, calls: Sequence[Call]) -> str:
        lines = []
        for name, arguments in calls:
            lines.append(f"<function={name}>")
            for key, value in arguments.items():
                lines += [
                    f"<parameter={key}>",
                    value if isinstance(value, str) else quote(value),
                    "</parameter>",
                ]
            lines.append("</function>")
        return "\n".join(["", *lines, ""])

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        functions = []
        for tool in tools:
            values = ArgumentGrammar(lark, tool, python=True)
            parameters = values.as_members(partial(_parameter_grammar, lark, tool, values), separator="")
            opening = quote(f"\n<function={tool.name}>\n")
            functions.append(f"{opening} {parameters}")
        closing = lark.literal(f"</function>\n{self.end}")
        return f"{lark.either(functions)} {closing}"


def _read_value(text: str, schemas: list[Schema]) -> Any:
    if any(text in schema.get("enum", ()) for schema in schemas):
        return text
    try:
        value = read_literal(text)
    except ValueError:
        return text
    types = {schema.get("type") for schema in schemas}
    if not types & {"string", None}:
        return value
    # It may be a string. So another type must be allowed and lose nothing, as the number 3.1 would of "3.10".
    kind = JSON_TYPES.get(type(value))
    allowed = None in types or kind in types or (kind == "integer" and "number" in types)
    exact = kind in ("array", "object") or text in (quote(value), repr(value))
    return value if kind and allowed and exact else text


def _parameter_grammar(lark: Lark, tool: Tool, values: ArgumentGrammar, name: str, schema: Any) -> str:
    choices = []
    for each in alternatives(schema, tool.parameters):
        if "enum" in each:
            spellings = [[x] if isinstance(x, str) else [quote(x), repr(x)] for x in each["enum"]]
            choices += [f"{quote(text)} {_END_PARAMETER}" for texts in spellings for text in texts]
        elif each.get("type") in ("string", None):
            choices.append(lark.rule(f"{_text_pattern(each, tool.strict)} {_END_PARAMETER}", "[lazy]"))
        else:
            choices.append(f"{values.value(each)} {_END_PARAMETER}")
    opening = quote(f"<parameter={name}>\n")
    return f"{opening} {lark.either(choices)}"


def _text_pattern(schema: Schema, strict: bool) -> str:
    """A string has no quotes here, so llguidance's JSON grammar cannot hold it."""
    if not strict:
        return "/(?s:.*)/"
    patterns = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        escaped = re.sub(r"\\.|[/\n]", lambda x: {"/": r"\/", "\n": r"\n"}.get(x[0], x[0]), pattern)
        patterns.append(f"/{before}(?:{escaped.removeprefix('^').removesuffix('$')}){after}/")
    return f"({' & '.join(patterns)})"
