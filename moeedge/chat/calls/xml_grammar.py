"""The grammar of a call in Qwen's XML. A string has no quotes there, so a JSON grammar cannot hold it."""

from __future__ import annotations

import re
from typing import Any

from moeedge.chat.argument_grammar import ArgumentGrammar
from moeedge.chat.lark import Lark, quote
from moeedge.chat.schema import COMBINING_KEYWORDS, BadSchema, Schema, alternatives, constraints_of
from moeedge.chat.tools import Tool

KEY = r"[^>\n]+"
_NEWLINE = quote("\n")
_END_PARAMETER = quote("\n</parameter>\n")
_ANY_TEXT = "(?s:.*)"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAY})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[a-zA-Z0-9._~:/?#@!$&'()*+,;=%-]*",
}


def function_grammar(lark: Lark, tool: Tool) -> str:
    values = ArgumentGrammar(lark, tool, python=True)

    def value(schema: Schema) -> str:
        if "enum" in schema:
            [only] = schema["enum"]
            spellings = [only] if isinstance(only, str) else [quote(only), repr(only)]
            return lark.either(quote(f"{text}\n</parameter>\n") for text in spellings)
        if schema.get("type") in ("string", None):
            patterns = _text_patterns(schema) if tool.strict else [_ANY_TEXT]
            text = " & ".join(map(lark.regex, patterns))
            return lark.rule(f"({text}) {_END_PARAMETER}", "[lazy]")
        return f"{values.value(schema)} {_END_PARAMETER}"

    def parameter(key: str, schema: Any) -> str:
        choices = lark.either(map(value, alternatives(schema, tool.parameters, exact=tool.strict)))
        return f'"<parameter=" {key} ">" {_NEWLINE} {choices}'

    opening = quote(f"\n<function={tool.name}>\n")
    closing = quote("</function>\n")
    return f"{opening} {values.as_members(parameter, key_pattern=KEY, separator='')} {closing}"


def _text_patterns(schema: Schema) -> list[str]:
    """Returns regular expressions that a string must all match."""
    keywords = constraints_of(schema).keys()
    if unknown := keywords & COMBINING_KEYWORDS if "type" in schema else keywords:
        raise BadSchema(f"'{min(unknown)}' cannot be held on text in this model's calls")
    lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    if not re.fullmatch(r"\d+,\d*", lengths):
        raise BadSchema("a length is not a whole number")
    patterns = [f"(?s:.{{{lengths}}})"]
    if "pattern" in schema:
        patterns.append(_whole_match(str(schema["pattern"])))
    if "format" in schema:
        if str(schema["format"]) not in _FORMATS:
            raise BadSchema(f"the format '{schema['format']}' is not one of: {', '.join(_FORMATS)}")
        patterns.append(_FORMATS[schema["format"]])
    return patterns


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a grammar's must match all of it."""
    before = "" if pattern.startswith("^") else _ANY_TEXT
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    after = "" if is_anchored else _ANY_TEXT
    body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
    # In a schema these classes have only ASCII characters.
    ascii_classes = {r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]"}
    body = re.sub(r"\\.", lambda escape: ascii_classes.get(escape[0], escape[0]), body)
    return f"{before}(?:{body}){after}"
