"""Calls whose arguments are JSON."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import JSON, Call, CallSyntax, as_list
from moeedge.chat.lark import Lark, quote
from moeedge.chat.tools import TOOL_NAME, Tool


class JsonObject(CallSyntax):
    """<tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>"""

    between: ClassVar[str | None] = "\n"

    def start_in_reasoning(self) -> str | None:
        return f'{self.start}\n{{"name"'

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        value, stop = JSON.raw_decode(text := text.lstrip())
        return list(map(_read_call, value if isinstance(value, list) else [value])), text[stop:]

    def render(self, calls: Sequence[Call]) -> str:
        return "".join(f"\n{quote({'name': name, 'arguments': arguments})}\n" for name, arguments in calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"SPACE? {_call_object(lark, tools)} SPACE? {lark.literal(self.end)}"


class JsonList(JsonObject):
    """<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]"""

    between = None

    def loose_starts(self, tools: Sequence[Tool]) -> list[str]:
        return ["<tool_call>"]  # Granite 3 sometimes writes this, as text.

    def start_in_reasoning(self) -> str | None:
        return None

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

    The parser reads the header, so `parse` gets the name as the text before the first space.
    """

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        name, _, body = text.partition(" ")
        arguments, stop = JSON.raw_decode(body := body.strip())
        return [(name, arguments)], body[stop:]

    def render(self, calls: Sequence[Call]) -> str:
        return JsonList("").render(calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return lark.either(ArgumentGrammar(lark, tool).as_object() for tool in tools)

    def whole_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """The recipient may come before the channel or after it. A call ends the model's turn."""
        channel = f'{lark.literal("<|channel|>")} ("commentary" | "analysis")'
        ending = f'(" "? {lark.literal("<|constrain|>json")} | " json")? {lark.literal("<|message|>")}'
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

    between = f'"," SPACE? {key("arguments")}'
    calls = lark.either(
        f"{quote(quote(x.name))} {between} {ArgumentGrammar(lark, x).as_object()}" for x in tools
    )
    call_id = rf'"," SPACE? {key("id")} /"[a-zA-Z0-9]{{9}}"/'  # Mistral's models add one.
    return lark.rule(f'"{{" SPACE? {key("name")} {calls} ({call_id})? SPACE? "}}"')
