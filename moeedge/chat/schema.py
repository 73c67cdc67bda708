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
COMBINING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_CONSTRAINTS = {
    *COMBINING_KEYWORDS,
    *["type", "enum", "const", "format", "pattern", "minLength", "maxLength"],
    *["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    *["items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"],
    *[
        "contains",
        "minContains",
        "maxContains",
        "properties",
        "required",
        "additionalProperties",
        "patternProperties",
    ],
    *["unevaluatedProperties", "propertyNames", "minProperties", "maxProperties"],
    *["dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"],
}
_MAX_ALTERNATIVES = 1024  # References may form a loop.
_ANNOTATIONS = {"description", "title", "$comment"}


class BadSchema(MoeEdgeError):
    """The fault lies in what was asked for, and not in the model."""

    def __init__(self, reason: str, tool: str | None = None) -> None:
        self.reason = reason
        subject = "This JSON schema" if tool is None else f"The schema of the tool '{tool}'"
        super().__init__(f"{subject} cannot be enforced: {reason:.300}. Simplify it.")


def as_schema(given: Any) -> Schema:
    """Takes a JSON schema or a Pydantic class."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, Mapping):
        raise BadSchema("it is not a JSON object or a Pydantic class")
    return schema


def constraints_of(schema: Any) -> dict[str, Any]:
    """Leaves out descriptions, definitions and unknown keywords, which say nothing of what is valid."""
    if not isinstance(schema, Mapping):
        return {}
    return {key: value for key, value in schema.items() if key in _CONSTRAINTS}


def properties_of(schema: Schema) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def required_of(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []


def resolve(schema: Schema, root: Schema, *, exact: bool = False) -> Schema:
    """Follows the schema's `$ref` within the root. What cannot be found allows anything, unless `exact`."""
    reference = schema["$ref"]
    start, *keys = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        name = key.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, Mapping) else None
    if exact and not isinstance(target, Mapping):
        raise BadSchema(f"the reference '{reference}' leads to no schema in it")
    return target if isinstance(target, Mapping) else {}


def alternatives(schema: Any, root: Schema, *, exact: bool = False) -> list[Schema]:
    """Returns schemas that together allow what this one does. Each has at most one type and one `enum` value.

    They may allow more than it does. With `exact`, that is an error.
    """
    found: list[Schema] = []
    waiting = [constraints_of(schema)]
    for _ in range(_MAX_ALTERNATIVES):
        if not waiting:
            break
        each = waiting.pop()
        values = [each["const"]] if "const" in each else each.get("enum")
        if isinstance(values, list):
            found += [{"type": JSON_TYPES.get(type(value), "string"), "enum": [value]} for value in values]
        elif branches := _split(each, root, exact):
            waiting += branches
        else:
            each.pop("enum", None)
            is_known = each.get("type") in (None, "string", *JSON_TYPES.values())
            if exact and not is_known:
                raise BadSchema(f"'{each['type']}' is not a type")
            found.append(each if is_known else {})
    if exact and (waiting or not found):
        raise BadSchema("its alternatives are too many, or none")
    return found or [{}]


def _split(schema: Schema, root: Schema, exact: bool) -> list[dict[str, Any]]:
    """Takes apart one reference, list of types or combination, if the schema has any."""

    def replacing(keyword: str, *parts: Any) -> dict[str, Any]:
        merged = {key: value for key, value in schema.items() if key != keyword}
        for part in map(constraints_of, parts):
            if exact and any(merged.get(key, value) != value for key, value in part.items()):
                raise BadSchema(f"its '{keyword}' combines different values of one keyword")
            properties = {**properties_of(merged), **properties_of(part)}
            merged |= part | ({"properties": properties} if properties else {})
        return merged

    if isinstance(schema.get("$ref"), str):
        return [replacing("$ref", resolve(schema, root, exact=exact))]
    if isinstance(schema.get("allOf"), list):
        return [replacing("allOf", *schema["allOf"])]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return [replacing(keyword, each) for each in schema[keyword] if each is not False]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": kind} for kind in schema["type"]]
    return []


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
                if key == "properties":
                    _limit(len(value), MAX_PROPERTIES, "properties in one object")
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
            if key == "multipleOf" and isinstance(value, int | float):
                _check_multiple(value)
        # A chain follows each reference at most once, so this bounds how deep the compiler goes.
        _limit(sum(references.values()), MAX_REFERENCE_LEVELS, "levels in the chain of all its $refs")


def _check_multiple(value: float) -> None:
    """Its grammar has a state for each remainder."""
    if math.isfinite(min(value, 1e300)):
        digits = "".join(map(str, Decimal(str(value)).as_tuple().digits))
        _limit(max(value, int(digits.rstrip("0") or 0)), MAX_MULTIPLE, "as a multipleOf")


def _limit(count: float, most: int, what: str) -> None:
    if count > most:
        raise BadSchema(f"it has over {most:,} {what}")
