"""The grammar of a call in Qwen's XML. A string has no quotes there, so a JSON grammar cannot hold it."""

from __future__ import annotations

from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.lark import Lark, quote
from moeedge.chat.schema import Schema, alternatives
from moeedge.chat.text_patterns import ANY_TEXT, text_patterns
from moeedge.chat.tools import Tool

KEY = r"[^>\n]+"
_NEWLINE = quote("\n")
_END_PARAMETER = quote("\n</parameter>\n")


def function_grammar(lark: Lark, tool: Tool) -> str:
    values = ArgumentGrammar(lark, tool, python=True)

    def value(schema: Schema) -> str:
        if "enum" in schema:
            [only] = schema["enum"]
            spellings = [only] if isinstance(only, str) else [quote(only), repr(only)]
            return lark.either(quote(f"{text}\n</parameter>\n") for text in spellings)
        if schema.get("type") in ("string", None):
            patterns = text_patterns(schema) if tool.strict else [ANY_TEXT]
            text = " & ".join(map(lark.regex, patterns))
            return lark.rule(f"({text}) {_END_PARAMETER}", "[lazy]")
        return f"{values.value(schema)} {_END_PARAMETER}"

    def parameter(key: str, schema: Any) -> str:
        choices = lark.either(map(value, alternatives(schema, tool.parameters, exact=tool.strict)))
        return f'"<parameter=" {key} ">" {_NEWLINE} {choices}'

    opening = quote(f"\n<function={tool.name}>\n")
    closing = quote("</function>\n")
    return f"{opening} {values.as_members(parameter, key_pattern=KEY, separator='')} {closing}"
