"""Calls in Python's syntax, as LFM2 writes them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import Call, CallSyntax, as_list
from moeedge.chat.calls.literals import end_of_literal, read_literal, unescaped
from moeedge.chat.lark import Lark, quote
from moeedge.chat.tools import TOOL_NAME, Tool

# Names such as `from` and `max-results` are not valid in Python, so only the values go through its parser.
_KEY = r"""[^\s=,()'"]+"""
_CALL = re.compile(rf"\s*({TOOL_NAME})\(")
_ARGUMENT = re.compile(rf"\s*,?\s*({_KEY})\s*=\s*")
_END_OF_CALL = re.compile(r"\s*,?\s*\)\s*,?\s*")
# LFM2.5's template does not escape a quote inside a string. So a quote ends one only where the call goes on.
_AFTER_STRING = rf"\s*,\s*{_KEY}\s*=|\s*,?\s*\)\s*,?\s*(?:{TOOL_NAME}\(|\]|[\w.:/-]*$)"
_SINGLE_QUOTED = re.compile(rf"'(?!'')((?:[^\\]|\\.)*?)'(?={_AFTER_STRING})", re.S)


class PythonList(CallSyntax):
    """<|tool_call_start|>[f(x=1), g(y='a')]<|tool_call_end|>"""

    is_json = False

    def may_begin_with(self, character: str) -> bool:
        return character == "["

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        calls, rest = self.parse_unclosed(text)
        if not rest.startswith("]"):
            raise ValueError("the list of calls is not closed")
        return calls, rest[1:]

    def parse_unclosed(self, text: str) -> tuple[list[Call], str]:
        text = text.lstrip().removeprefix("[")
        calls = []
        at = 0
        with contextlib.suppress(ValueError):
            while call := _CALL.match(text, at):
                arguments, stop = _read_arguments(text, call.end())
                if not (end := _END_OF_CALL.match(text, stop)):
                    break
                calls.append((call[1], arguments))
                at = end.end()
        return calls, text[at:]

    def render(self, calls: Sequence[Call]) -> str:
        written = []
        for name, arguments in calls:
            pairs = [f"{key}={quote(x) if isinstance(x, str) else repr(x)}" for key, x in arguments.items()]
            written.append(f"{name}({', '.join(pairs)})")
        return f"[{', '.join(written)}]"

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.either(_call_grammar(lark, tool) for tool in tools)
        return as_list(call, parallel, lark.literal(self.end))


def _read_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    arguments = {}
    while argument := _ARGUMENT.match(text, at):
        start = argument.end()
        if string := _SINGLE_QUOTED.match(text, start):
            at = string.end()
            arguments[argument[1]] = unescaped(string[1])
        else:
            at = end_of_literal(text, start)
            arguments[argument[1]] = read_literal(text[start:at])
    return arguments, at


def _call_grammar(lark: Lark, tool: Tool) -> str:
    values = ArgumentGrammar(lark, tool, python=True)

    def argument(key: str, schema: Any) -> str:
        return f'{key} "=" {values.value(schema)}'

    arguments = values.as_members(argument, key_pattern=_KEY, separator='"," SPACE?')
    return f'{quote(tool.name + "(")} {arguments} ")"'
