"""Calls in Qwen's XML, where a value has no quotes and only its schema says whether it is a string."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import Call, CallSyntax
from moeedge.chat.calls.plain_values import parameter_schemas, plain_grammar, read_plain, write_plain
from moeedge.chat.lark import Lark, quote
from moeedge.chat.tools import TOOL_NAME, Tool

_KEY = r"[^>\n]+"
_FUNCTION = re.compile(rf"\s*<function=({TOOL_NAME})>")
_PARAMETER = re.compile(rf"\s*<parameter=({_KEY})>")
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
                text += f"<parameter={key}>\n{write_plain(value)}\n</parameter>\n"
            text += "</function>\n"
        return text

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        function = lark.either(_function_grammar(lark, tool) for tool in tools)
        return f"{function} {lark.literal(self.end)}"


def _read_arguments(text: str, at: int, tool: Tool) -> tuple[dict[str, Any], int]:
    schemas = parameter_schemas(tool)
    arguments: dict[str, Any] = {}
    while parameter := _PARAMETER.match(text, at):
        name = parameter[1]
        to_come = [other for other in schemas if other != name and other not in arguments]
        if not (end := _end_of_value(tool, to_come).search(text, parameter.end())):
            raise ValueError("a parameter is not closed")
        value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        arguments[name] = read_plain(value, schemas.get(name), tool)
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


def _function_grammar(lark: Lark, tool: Tool) -> str:
    values, newline = ArgumentGrammar(lark, tool, python=True), quote("\n")

    def parameter(key: str, schema: Any) -> str:
        value = plain_grammar(lark, values, tool, schema, "\n</parameter>\n")
        return f'"<parameter=" {key} ">" {newline} {value}'

    opening, closing = quote(f"\n<function={tool.name}>\n"), quote("</function>\n")
    return f"{opening} {values.as_members(parameter, key_pattern=_KEY, separator='')} {closing}"
