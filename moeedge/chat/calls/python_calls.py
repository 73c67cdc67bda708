"""Calls in Python's syntax, as LFM2 writes them."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import JSON, Call, CallSyntax, as_list
from moeedge.chat.lark import Lark, quote
from moeedge.chat.tools import TOOL_NAME, Tool

# Names such as `from` and `max-results` are not valid in Python, so only the values go through its parser.
_KEY = r"([\w.$@-]+)\s*=\s*"
_CALL = re.compile(rf"\s*({TOOL_NAME})\(\s*")
_ARGUMENT = re.compile(_KEY)
_AFTER_CALL = re.compile(r"\)\s*(,|\])")
_AFTER_VALUE = re.compile(rf"\s*,\s*(?={_KEY})|\s*,?\s*(?=\)\s*(,\s*{TOOL_NAME}\(|\]))")
_JSON_NAMES = {"true": True, "false": False, "null": None}
_MAX_TRIES = 256  # For the end of one value. Each try parses the value again.


class PythonList(CallSyntax):
    """<|tool_call_start|>[f(x=1), g(y='a')]<|tool_call_end|>"""

    is_json = False

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        text = text.lstrip().removeprefix("[")
        calls, at = [], 0
        while call := _CALL.match(text, at):
            arguments, at = {}, call.end()
            while argument := _ARGUMENT.match(text, at):
                arguments[argument[1]], at = _read_value(text, argument.end())
            if not (after := _AFTER_CALL.match(text, at)):
                break
            calls.append((call[1], arguments))
            at = after.end()
            if after[1] == "]":
                return calls, text[at:]
        raise ValueError("the list of calls is not closed")

    def render(self, calls: Sequence[Call]) -> str:
        def argument(key: str, value: Any) -> str:
            return f"{key}={quote(value) if isinstance(value, str) else repr(value)}"

        written = (
            f"{name}({', '.join(argument(*x) for x in arguments.items())})" for name, arguments in calls
        )
        return f"[{', '.join(written)}]"

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            values = ArgumentGrammar(lark, tool, python=True)
            arguments = values.as_members(
                lambda key, x: f"{quote(f'{key}=')} {values.value(x)}", '"," SPACE?'
            )
            return f'{quote(f"{tool.name}(")} {arguments} ")"'

        return f"{as_list(lark.either(map(call, tools)), parallel)} {lark.literal(self.end)}"


def read_literal(text: str) -> Any:
    """Reads JSON, a Python literal or a mixture, without running any code. Raises ValueError otherwise."""
    with contextlib.suppress(ValueError, RecursionError):
        return JSON.decode(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of escapes such as \d, and keeps them.
            tree = ast.parse(
                text.strip().replace("\n", r"\n") if text[:1] == "'" else text.strip(), mode="eval"
            )
        return ast.literal_eval(_JsonNames().visit(tree))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("it is not a literal") from error


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _read_value(text: str, start: int) -> tuple[Any, int]:
    """Returns the value, and where the next part starts. It ends at the first place where it is a literal."""
    unescaped = []
    for _, end in zip(range(_MAX_TRIES), _AFTER_VALUE.finditer(text, start), strict=False):
        value = text[start : end.start()]
        with contextlib.suppress(ValueError):
            return read_literal(value), end.end()
        if len(value) > 1 and value[0] == value[-1] == "'":
            unescaped.append((value[1:-1], end.end()))
    if not unescaped:
        raise ValueError("an argument is not a literal")
    return unescaped[0]  # LFM2.5's template does not escape a quote inside a string.
