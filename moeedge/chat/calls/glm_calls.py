"""Calls as GLM writes them: a name, and then each key and value between tags."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import Call, CallSyntax
from moeedge.chat.calls.plain_values import parameter_schemas, plain_grammar, read_plain, write_plain
from moeedge.chat.lark import Lark, quote
from moeedge.chat.tools import TOOL_NAME, Tool

_KEY = r"[^<\n]+"
_NAME = re.compile(rf"\s*({TOOL_NAME})")
# A value may hold the closing tag itself, so that counts only where the call goes on or ends.
_ARGUMENT = re.compile(
    rf"\s*<arg_key>({_KEY})</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|$))", re.S
)


class KeysAndValues(CallSyntax):
    """<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"""

    is_json = False
    between = ""
    inner_markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        if not (name := _NAME.match(text)):
            raise ValueError("the call has no name")
        tool = tools.get(name[1]) or Tool(name[1], {}, strict=False, definition={})
        schemas, arguments, at = parameter_schemas(tool), {}, name.end()
        while argument := _ARGUMENT.match(text, at):
            arguments[argument[1]] = read_plain(argument[2], schemas.get(argument[1]), tool)
            at = argument.end()
        # The name alone would be a whole call, so only the closing tag shows that nothing is missing.
        if not text[at:].lstrip().startswith(self.end):
            raise ValueError("a call is not closed")
        return [(tool.name, arguments)], text[at:]

    def render(self, calls: Sequence[Call]) -> str:
        text = ""
        for name, arguments in calls:
            text += name
            for key, value in arguments.items():
                text += f"<arg_key>{key}</arg_key><arg_value>{write_plain(value)}</arg_value>"
        return text

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{lark.either(_call_grammar(lark, tool) for tool in tools)} {lark.literal(self.end)}"


def _call_grammar(lark: Lark, tool: Tool) -> str:
    values = ArgumentGrammar(lark, tool, python=True)

    def argument(key: str, schema: Any) -> str:
        value = plain_grammar(lark, values, tool, schema, "</arg_value>")
        return f"{lark.literal('<arg_key>')} {key} {lark.literal('</arg_key><arg_value>')} {value}"

    return f"{quote(tool.name)} {values.as_members(argument, key_pattern=_KEY, separator='')}"
