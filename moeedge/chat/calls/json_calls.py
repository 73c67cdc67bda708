"""Calls whose arguments are JSON."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import JSON, Call, CallSyntax, as_list
from moeedge.chat.lark import Lark, quote
from moeedge.chat.tools import TOOL_NAME, Tool

# Until the name comes, the grammar must follow every tool's arguments at once.
_MOST_TOOLS_NAMED_LAST = 8
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")


class JsonObject(CallSyntax):
    """<tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>"""

    between: ClassVar[str | None] = "\n"

    def start_in_reasoning(self) -> str | None:
        return f'{self.start}\n{{"name"'

    def may_begin_with(self, character: str) -> bool:
        return character in "{["

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        text = text.lstrip()
        value, stop = JSON.raw_decode(text)
        return list(map(_read_call, value if isinstance(value, list) else [value])), text[stop:]

    def render(self, calls: Sequence[Call]) -> str:
        return "".join(f"\n{quote({'name': name, 'arguments': arguments})}\n" for name, arguments in calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"SPACE? {_call_object(lark, tools)} SPACE? {lark.literal(self.end)}"


class JsonList(JsonObject):
    """<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]"""

    between = None

    @property
    def openers(self) -> list[str]:
        return [self.start, "<tool_call>"]  # Granite 3 sometimes writes the second, as text.

    @property
    def closer(self) -> str:
        return "</tool_call>"

    def start_in_reasoning(self) -> str | None:
        return None

    def parse_unclosed(self, text: str) -> tuple[list[Call], str]:
        calls = []
        at = 0
        with contextlib.suppress(ValueError):
            while separator := _BEFORE_ITEM.match(text, at):
                at = separator.end()
                call, stop = JSON.raw_decode(text, at)
                calls.append(_read_call(call))
                at = stop
        return calls, text[at:]

    def render(self, calls: Sequence[Call]) -> str:
        return quote([{"name": name, "arguments": arguments} for name, arguments in calls])

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"SPACE? {as_list(_call_object(lark, tools), parallel)}"


class NameThenJson(CallSyntax):
    """[TOOL_CALLS]f[ARGS]{"x": 1}"""

    between = ""
    inner_markers = "[CALL_ID]", "[ARGS]"

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        if not (header := re.match(rf"\s*({TOOL_NAME})(\[CALL_ID\]\w*)?\[ARGS\]\s*", text)):
            raise ValueError("a call has no name")
        arguments, stop = JSON.raw_decode(text, header.end())
        return [(header[1], arguments)], text[stop:]

    def render(self, calls: Sequence[Call]) -> str:
        return "".join(f"{name}[ARGS]{quote(arguments)}" for name, arguments in calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        middle = f"({lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {lark.literal('[ARGS]')}"
        return lark.either(f"{quote(x.name)} {middle} {ArgumentGrammar(lark, x).as_object()}" for x in tools)


class HarmonyCall(CallSyntax):
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}

    The header, with the tool's name, is `HarmonyParser`'s to read.
    """

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        """`tools` has only the one that the header names."""
        [name] = tools
        return [(name, JSON.decode(text))], ""

    def render(self, calls: Sequence[Call]) -> str:
        return JsonList("").render(calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return lark.either(ArgumentGrammar(lark, tool).as_object() for tool in tools)

    def whole_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """The recipient may come before the channel or after it. A call ends the model's turn."""
        channel = f'{lark.literal("<|channel|>")} ("commentary" | "analysis")'
        ending = (
            f'(" "? {lark.literal("<|constrain|>json")} | " json" | " code")? {lark.literal("<|message|>")}'
        )
        calls = []
        for tool in tools:
            recipient = quote(f" to=functions.{tool.name}")
            header = f"({channel} {recipient} | {recipient} {channel}) {ending}"
            calls.append(f"{header} {self.grammar(lark, [tool], parallel)}")
        return lark.either(calls)


def _read_call(call: Any) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a call has no name")
    arguments = call.get("arguments", call.get("parameters", {}))
    return call["name"], JSON.decode(arguments) if isinstance(arguments, str) else arguments


def _call_object(lark: Lark, tools: Sequence[Tool]) -> str:
    def key(name: str) -> str:
        return f'{quote(quote(name))} ":" SPACE?'

    choices = []
    for tool in tools:
        name = f"{key('name')} {quote(quote(tool.name))}"
        arguments = f"{key('arguments')} {ArgumentGrammar(lark, tool).as_object()}"
        choices.append(f'{name} "," SPACE? {arguments}')
        if len(tools) <= _MOST_TOOLS_NAMED_LAST:
            choices.append(f'{arguments} "," SPACE? {name}')
    call_id = rf'"," SPACE? {key("id")} /"[a-zA-Z0-9]{{9}}"/'  # Mistral's models add one.
    return lark.rule(f'"{{" SPACE? {lark.either(choices)} ({call_id})? SPACE? "}}"')
