"""Reading JSON schemas, and their limits. llguidance has none of its own, and its crash ends the process."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from moeedge.errors import MoeEdgeError

Schema = Mapping[str, Any]

MAX_VALUES, MAX_PROPERTIES = 20_000, 256
MAX_DEPTH, MAX_REFERENCE_LEVELS = 64, 1000
MAX_STRING, MAX_CHARACTERS = 2048, 1 << 18
MAX_MULTIPLE = 3600
JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANNOTATIONS = {"description", "title", "$comment"}


class BadSchema(MoeEdgeError):
    """The fault lies in what was asked for, and not in the model."""

    def __init__(self, reason: str, tool: str | None = None) -> None:
        subject = "This JSON schema" if tool is None else f"The schema of the tool '{tool}'"
        super().__init__(f"{subject} cannot be enforced: {reason:.300}. Simplify it.")


def as_schema(given: Any) -> Schema:
    """Takes a JSON schema or a Pydantic class."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, Mapping):
        raise BadSchema("it is not a JSON object or a Pydantic class")
    return schema


def resolve(schema: Schema, root: Schema) -> Schema:
    """Follows one `$ref` within the root. What cannot be found allows anything."""
    if not isinstance(reference := schema.get("$ref"), str):
        return schema
    target: Any = root if reference.startswith("#") else None
    for key in unquote(reference).split("/")[1:]:
        target = (
            target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        )
    return target if isinstance(target, Mapping) else {}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Returns schemas that together allow what this one does. Each has at most one type, and no `const`."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(MAX_PROPERTIES):  # References may form a loop.
        if not waiting:
            break
        each = waiting.pop()
        each = each if isinstance(each, Mapping) else {}
        union = next((x for key in ("anyOf", "oneOf", "allOf") if isinstance(x := each.get(key), list)), None)
        values = [each["const"]] if "const" in each else each.get("enum")
        if isinstance(each.get("$ref"), str):
            waiting.append(resolve(each, root))
        elif isinstance(values, list):
            found += [{"type": JSON_TYPES.get(type(value), "string"), "enum": [value]} for value in values]
        elif isinstance(each.get("type"), list):
            waiting += [{**each, "type": kind} for kind in each["type"]]
        elif union and "type" not in each:
            waiting += union
        else:
            usable = isinstance(each.get("type", ""), str)
            found.append({key: value for key, value in each.items() if key != "enum"} if usable else {})
    return found or [{}]


def check_schemas(schemas: Iterable[Schema]) -> None:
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
