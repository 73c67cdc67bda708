"""Values with no quotes, where only the schema says whether one is a string."""

from __future__ import annotations

import json
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.calls.literals import read_literal
from moeedge.chat.lark import Lark, quote
from moeedge.chat.schema import JSON_TYPES, Schema, alternatives, properties_of
from moeedge.chat.text_patterns import ANY_TEXT, text_patterns
from moeedge.chat.tools import Tool


def write_plain(value: Any) -> str:
    return value if isinstance(value, str) else quote(value)


def parameter_schemas(tool: Tool) -> dict[str, list[Any]]:
    schemas: dict[str, list[Any]] = {}
    for each in alternatives(tool.parameters, tool.parameters):
        for name, schema in properties_of(each).items():
            schemas.setdefault(name, []).append(schema)
    return schemas


def read_plain(text: str, listed: list[Any] | None, tool: Tool) -> Any:
    """`listed` has the parameter's schemas, if the tool lists it."""
    root = tool.parameters
    schemas = alternatives({"anyOf": listed} if listed else root.get("additionalProperties"), root)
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


def text_grammar(lark: Lark, tool: Tool, schema: Schema, end: str) -> str:
    """Returns a rule for a string and the marker that ends it."""
    patterns = text_patterns(schema) if tool.strict else [ANY_TEXT]
    text = " & ".join(map(lark.regex, patterns))
    if lark.literal(end) == quote(end):
        return lark.rule(f"({text}) {quote(end)}", "[lazy]")
    return f"{lark.terminal(text)} {lark.literal(end)}"  # No text can take in a control token.


def plain_grammar(lark: Lark, values: ArgumentGrammar, tool: Tool, schema: Any, end: str) -> str:
    """Returns a rule for a value and the marker that ends it."""

    def value(schema: Schema) -> str:
        if "enum" in schema:
            [only] = schema["enum"]
            spellings = [only] if isinstance(only, str) else [quote(only), repr(only)]
            return lark.either(lark.literal(text + end) for text in spellings)
        if schema.get("type") in ("string", None):
            return text_grammar(lark, tool, schema, end)
        return f"{values.value(schema)} {lark.literal(end)}"

    return lark.either(map(value, alternatives(schema, tool.parameters, exact=tool.strict)))
