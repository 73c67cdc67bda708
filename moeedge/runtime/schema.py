"""The limits on JSON schemas. llguidance has none on its stack or memory, and a crash ends the process."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from moeedge.errors import MoeEdgeError

MAX_VALUES, MAX_PROPERTIES = 20_000, 256
MAX_DEPTH, MAX_REFERENCE_LEVELS = 64, 1000
MAX_STRING, MAX_CHARACTERS = 2048, 1 << 18
MAX_MULTIPLE = 3600
_ANNOTATIONS = {"description", "title", "$comment"}


class BadSchema(MoeEdgeError):
    """The fault lies in what was asked for, and not in the model."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This JSON schema cannot be enforced: {reason:.300}. Simplify it.")


def check_schemas(schemas: Iterable[Mapping[str, Any]]) -> None:
    """The limits are for all of a request's schemas together."""
    values = characters = 0
    for schema in schemas:
        waiting: list[tuple[object, Any, int]] = [(None, schema, 0)]
        references: dict[str, int] = {}
        while waiting:
            key, value, depth = waiting.pop()
            if isinstance(value, Mapping | list | tuple):
                values += len(value)
                _limit(values, MAX_VALUES, "values")
                _limit(depth + 1, MAX_DEPTH, "levels of nesting")
                _limit(len(value) * (key == "properties"), MAX_PROPERTIES, "properties in one object")
                children = value.items() if isinstance(value, Mapping) else ((None, each) for each in value)
                waiting += [(name, child, depth + 1) for name, child in children]
            elif not isinstance(value, str | int | float | None):
                raise BadSchema(f"it holds a {type(value).__name__}, which is not JSON")
            for text in (key, None if key in _ANNOTATIONS else value):
                if isinstance(text, str):
                    characters += len(text)
                    _limit(len(text), MAX_STRING, "characters in one string")
                    _limit(characters, MAX_CHARACTERS, "characters outside its descriptions")
            if key == "$ref" and isinstance(value, str):
                references[value] = max(depth, references.get(value, 0))
            if key == "multipleOf" and isinstance(value, int | float) and math.isfinite(min(value, 1e300)):
                # Its grammar has a state for each remainder.
                digits = "".join(map(str, Decimal(str(value)).as_tuple().digits))
                _limit(max(value, int(digits.rstrip("0") or 0)), MAX_MULTIPLE, "as a multipleOf")
        # A chain follows each reference at most once, so this bounds how deep the compiler goes.
        _limit(sum(references.values()), MAX_REFERENCE_LEVELS, "levels in the chain of all its $refs")


def _limit(count: float, most: int, what: str) -> None:
    if count > most:
        raise BadSchema(f"it has over {most:,} {what}")
