"""A schema's limits on a string, as regular expressions, for strings that are not written as JSON."""

from __future__ import annotations

import re

from moeedge.chat.schema import COMBINING_KEYWORDS, BadSchema, Schema, constraints_of

ANY_TEXT = "(?s:.*)"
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


def text_patterns(schema: Schema) -> list[str]:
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
    before = "" if pattern.startswith("^") else ANY_TEXT
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    after = "" if is_anchored else ANY_TEXT
    body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
    # In a schema these classes have only ASCII characters.
    ascii_classes = {r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]"}
    body = re.sub(r"\\.", lambda escape: ascii_classes.get(escape[0], escape[0]), body)
    return f"{before}(?:{body}){after}"
