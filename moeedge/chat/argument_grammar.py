"""Grammars for a tool's arguments.

llguidance's own JSON grammar takes properties only in the schema's order, and models do not keep to that.
So objects are written here, and only the values inside them are left to llguidance.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from moeedge.chat.lark import MAX_MEMBERS, Lark, quote
from moeedge.chat.schema import BadSchema, Schema, alternatives, resolve
from moeedge.chat.tools import Tool
from moeedge.errors import import_extra

_ANNOTATIONS = {"description", "title", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = {"$defs", "definitions"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MAX_DEPTH = 16  # Deeper values are left to llguidance whole.
_PYTHON_LITERALS = {"boolean": '"True" | "False"', "null": '"None"', "string": r"/'([^'\\]|\\.)*'/"}


class ArgumentGrammar:
    def __init__(self, lark: Lark, tool: Tool, *, python: bool = False) -> None:
        """With `python`, values may be written as Python's literals too."""
        self._lark = lark
        self._tool = tool
        self._python = python
        self._references: dict[str, str] = {}

    def as_object(self) -> str:
        return self.value(self._tool.parameters)

    def as_members(self, member: Callable[[str, Any], str], separator: str) -> str:
        """`member` gives the grammar of one argument, from its name and its schema."""
        return self._members(resolve(self._tool.parameters, self._tool.parameters), member, separator)

    def value(self, schema: Any, depth: int = 0) -> str:
        schema = _constraints(schema)
        keywords = schema.keys()
        if depth > _MAX_DEPTH:
            return self._leaf(schema)
        if isinstance(reference := schema.get("$ref"), str) and keywords <= {"$ref", "type"}:
            if reference not in self._references:
                name = self._references[reference] = self._lark.new_name()
                self._lark.define(name, self.value(resolve(schema, self._tool.parameters), depth + 1))
            return self._references[reference]
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            return self._lark.either(self.value(each, depth + 1) for each in schema["anyOf"])
        if (
            keywords == {"type", "items"}
            and schema["type"] == "array"
            and isinstance(schema["items"], Mapping)
        ):
            item = self.value(schema["items"], depth + 1)
            return self._lark.rule(f'"[" (SPACE? {item} ("," SPACE? {item})* SPACE?)? "]"')
        if _is_plain_object(schema):
            return self._object(schema, depth)
        return self._leaf(schema)

    def _object(self, schema: Schema, depth: int) -> str:
        def member(name: str, own: Any) -> str:
            keys = [quote(name), repr(name)] if self._python else [quote(name)]
            return f'({" | ".join(map(quote, keys))}) ":" SPACE? {self.value(own, depth + 1)}'

        members = self._members(schema, member, '"," SPACE?')
        return self._lark.rule(f'"{{" SPACE? {members} SPACE? "}}"')

    def _members(self, schema: Schema, member: Callable[[str, Any], str], separator: str) -> str:
        properties, required = _properties(schema)
        bodies = {name: member(name, own) for name, own in properties.items() if own is not False}
        optional = [body for name, body in bodies.items() if name not in required]
        return self._lark.in_any_order(
            [bodies[name] for name in bodies if name in required], optional, separator
        )

    def _leaf(self, schema: Schema) -> str:
        """What cannot be enforced is an error for a strict tool. For any other, only its type is held."""
        root = self._tool.parameters
        text = json.dumps(schema)
        if '"$ref": "#' in text:  # Its references are relative to the whole schema, which must come along.
            whole = json.dumps({**schema, "$defs": {"root": root}})
            text = whole.replace('"$ref": "#', '"$ref": "#/$defs/root')
        lenient = not self._tool.strict
        if error := _compile_error(text, lenient):
            if not lenient:
                raise BadSchema(error, self._tool.name)
            text = json.dumps({"type": schema.get("type")})
            text = "{}" if _compile_error(text, lenient) else text
        rule = self._lark.json(json.loads(text), lenient=lenient)
        return self._lark.either([rule, *self._python_literals(schema)]) if self._python else rule

    def _python_literals(self, schema: Schema) -> list[str]:
        literals = []
        for each in alternatives(schema, self._tool.parameters):
            if "enum" in each:
                literals += [quote(repr(value)) for value in each["enum"]]
            elif each.get("type") in _PYTHON_LITERALS and (
                len(_constraints(each)) == 1 or not self._tool.strict
            ):
                literals.append(_PYTHON_LITERALS[each["type"]])
        return literals


def _constraints(schema: Any) -> Schema:
    keywords = schema.items() if isinstance(schema, Mapping) else ()
    return {key: value for key, value in keywords if key not in _ANNOTATIONS | _DEFINITIONS}


def _properties(schema: Schema) -> tuple[Mapping[str, Any], list[Any]]:
    properties, required = schema.get("properties"), schema.get("required")
    return properties if isinstance(properties, Mapping) else {}, required if isinstance(
        required, list
    ) else []


def _is_plain_object(schema: Schema) -> bool:
    properties, required = _properties(schema)
    listed = 0 < len(properties) <= MAX_MEMBERS and all(
        isinstance(x, str) and x in properties for x in required
    )
    closed = schema.get("additionalProperties", False) is False
    return schema.get("type") == "object" and schema.keys() <= _OBJECT_KEYWORDS and listed and closed


@lru_cache(maxsize=256)
def _compile_error(schema: str, lenient: bool) -> str:
    lark = Lark()
    grammar = lark.grammar(lark.json(json.loads(schema), lenient=lenient))
    error = import_extra("llguidance", "serve", "Holding a tool to its schema").LLMatcher.validate_grammar(
        grammar
    )
    return " ".join(error.partition("\n   1 |")[0].rpartition("JSON schema: ")[2].split())
