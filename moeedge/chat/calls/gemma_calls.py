"""Calls as Gemma 4 writes them. They are like JSON, but keys are bare and a token quotes each string."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls import Call, CallSyntax
from moeedge.chat.calls.literals import end_of_literal, read_literal
from moeedge.chat.calls.plain_values import text_grammar
from moeedge.chat.lark import Lark, quote
from moeedge.chat.schema import BadSchema, Schema, alternatives
from moeedge.chat.tools import TOOL_NAME, Tool

_QUOTE = '<|"|>'
_KEY = r"[^\s:,{}\[\]][^\n:,{}\[\]]*"
_CALL = re.compile(rf"\s*call:({TOOL_NAME})(?={{)")
_STRING = re.compile(rf"\s*{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}(?=\s*[,\]}}])", re.S)
_OPENING = re.compile(r"\s*([{\[])")
_ANY_KEY = rf"{re.escape(_QUOTE)}.*?{re.escape(_QUOTE)}|{_KEY}"
_BEFORE_ITEM = {"{": re.compile(rf"\s*,?\s*({_ANY_KEY}):", re.S), "[": re.compile(r"\s*,?()")}
_CLOSING = {"{": re.compile(r"\s*,?\s*}"), "[": re.compile(r"\s*,?\s*]")}


class BareKeys(CallSyntax):
    """<|tool_call>call:f{x:1,y:<|"|>a<|"|>}<tool_call|>"""

    is_json = False
    between = ""
    inner_markers = (_QUOTE,)

    def may_begin_with(self, character: str) -> bool:
        return character == "c"

    def parse(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        if not (call := _CALL.match(text)):
            raise ValueError("it is not a call")
        arguments, at = _read(text, call.end())
        return [(call[1], arguments)], text[at:]

    def render(self, calls: Sequence[Call]) -> str:
        return "".join(f"call:{name}{_write(arguments)}" for name, arguments in calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        calls = (f"{quote(f'call:{tool.name}')} {_Arguments(lark, tool).as_object()}" for tool in tools)
        return f"{lark.either(calls)} {lark.literal(self.end)}"


def _read(text: str, at: int) -> tuple[Any, int]:
    """Returns a value and where it ends."""
    if string := _STRING.match(text, at):
        return string[1], string.end()
    if not (opening := _OPENING.match(text, at)):
        stop = end_of_literal(text, at)
        return read_literal(text[at:stop]), stop
    kind, at, items = opening[1], opening.end(), []
    while not (closing := _CLOSING[kind].match(text, at)):
        if not (before := _BEFORE_ITEM[kind].match(text, at)):
            raise ValueError("a value has no key")
        value, at = _read(text, before.end())
        items.append((before[1].removeprefix(_QUOTE).removesuffix(_QUOTE), value))
    return dict(items) if kind == "{" else [value for _, value in items], closing.end()


def _write(value: Any) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(_KEY, key) else _write(key) for key in value)
        return f"{{{','.join(map('{}:{}'.format, keys, map(_write, value.values())))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else quote(value)


class _Arguments(ArgumentGrammar):
    def __init__(self, lark: Lark, tool: Tool) -> None:
        super().__init__(lark, tool, bare_key=_KEY)
        self._tool = tool

    def _leaf(self, schema: Schema) -> str:
        return self._lark.either(map(self._single, alternatives(schema, self._root, exact=self._strict)))

    def _single(self, schema: Schema) -> str:
        if "enum" in schema:
            return self._lark.literal(_write(schema["enum"][0]))
        if schema.get("type") == "string":
            return f"{self._lark.literal(_QUOTE)} {text_grammar(self._lark, self._tool, schema, _QUOTE)}"
        if schema.get("type") in ("number", "integer", "boolean", "null"):
            return super()._leaf(schema)
        if self._strict and schema:
            raise BadSchema(f"these together cannot be held in this model's calls: {', '.join(schema)}")
        return self.value({})
