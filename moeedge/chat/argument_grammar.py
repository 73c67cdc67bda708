"""Grammars for a tool's arguments.

llguidance's own JSON grammar takes properties only in the schema's order, and models do not keep to that.
So objects, and all that can hold one, are written here. The other values are left to llguidance.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from moeedge.chat.lark import MAX_MEMBERS, Lark, quote
from moeedge.chat.schema import (
    COMBINING_KEYWORDS,
    BadSchema,
    Schema,
    alternatives,
    constraints_of,
    properties_of,
    required_of,
    resolve,
)
from moeedge.chat.text_patterns import text_patterns
from moeedge.chat.tools import Tool
from moeedge.errors import import_extra

Member = Callable[[str, Any], str]  # Gives one member's grammar, from its key's grammar and its schema.

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_ANY_VALUE = {"type": ["object", "array", "string", "number", "boolean", "null"]}
_MAX_DEPTH = 32  # Deeper values are left to llguidance whole.
_SHORT_SCHEMA = 512
_QUOTED_KEY = r"""([^"'\\\x00-\x1f]|\\["\\bfnrt])*"""
_UNESCAPED = r"[^'\\\x00]*"
_PYTHON_STRING = r"""/'([^'\\\x00]|\\[\\'"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-c][0-9a-f]{3})*'/"""
_PYTHON_LITERALS = {"boolean": '"True" | "False"', "null": '"None"', "string": _PYTHON_STRING}


class ArgumentGrammar:
    """What cannot be enforced is an error for a strict tool. For any other, it is left free."""

    def __init__(self, lark: Lark, tool: Tool, *, python: bool = False, bare_key: str = "") -> None:
        """With `python`, values may be Python's literals too. `bare_key` matches keys with no quotes."""
        self._bare_key = bare_key
        self._lark = lark
        self._root = tool.parameters
        self._strict = tool.strict
        self._python = python
        self._references: dict[str, str] = {}

    def as_object(self) -> str:
        return self.value(self._root)

    def as_members(self, member: Member, key_pattern: str, separator: str) -> str:
        """Returns a rule for the arguments, in a syntax whose keys have no quotes."""
        choices = []
        for schema in alternatives(self._root, self._root, exact=self._strict):
            if self._strict and (unknown := constraints_of(schema).keys() - _OBJECT_KEYWORDS):
                raise BadSchema(f"'{min(unknown)}' cannot be held on the arguments of this model's calls")
            choices.append(self._members(schema, member, key_pattern, separator))
        return self._lark.either(choices)

    def value(self, schema: Any, depth: int = 0) -> str:
        schema = constraints_of(schema)
        if depth > _MAX_DEPTH:
            return self._leaf(schema)
        if not schema and (self._python or self._bare_key):
            return self._shared("any", _ANY_VALUE, 0)
        if isinstance(schema.get("$ref"), str) and schema.keys() <= {"$ref", "type"}:
            return self._shared(schema["$ref"], resolve(schema, self._root, exact=self._strict), depth)
        if branches := self._branches(schema):
            return self._lark.either(self.value(each, depth + 1) for each in branches)
        if self._is_plain_array(schema):
            return self._array(schema, depth)
        if self._is_plain_object(schema):
            return self._object(schema, depth)
        return self._leaf(schema)

    def _shared(self, reference: str, schema: Schema, depth: int) -> str:
        """The rule is named before it is written, as it may refer to itself."""
        if reference not in self._references:
            if alternatives(schema, self._root) == [{}]:  # It may be only a loop of references.
                schema = {}
            self._references[reference] = self._lark.new_name()
            self._lark.define(self._references[reference], self.value(schema, depth + 1))
        return self._references[reference]

    def _branches(self, schema: Schema) -> list[Schema]:
        """Returns the schemas that this one is a choice between, if it is."""
        if isinstance(schema.get("type"), list):
            return [{**schema, "type": kind} for kind in schema["type"]]
        for keyword in ("anyOf", "oneOf", "allOf"):
            branches = schema.get(keyword)
            if not isinstance(branches, list) or not schema.keys() <= {keyword, "type"}:
                continue
            if keyword == "allOf" and len(branches) > 1:
                return []
            if keyword == "oneOf" and self._strict:
                self._leaf_schema(schema)  # It raises unless the branches exclude each other.
            kind = {"type": schema["type"]} if "type" in schema else {}
            return [kind | constraints_of(each) for each in branches if each is not False]
        return []

    def _is_plain_array(self, schema: Schema) -> bool:
        if schema.get("type") != "array" or not isinstance(schema.get("items", {}), Mapping):
            return False
        least = schema.get("minItems", 0)
        most = schema.get("maxItems", 1 << 30)
        if not (type(least) is type(most) is int and 0 <= least <= most and most > 0):
            return False
        return schema.keys() <= _ARRAY_KEYWORDS or not (self._strict or "prefixItems" in schema)

    def _array(self, schema: Schema, depth: int) -> str:
        item = self.value(schema.get("items"), depth + 1)
        least = schema.get("minItems", 0)
        most = schema["maxItems"] - 1 if "maxItems" in schema else ""
        more = "" if most == 0 else f'("," SPACE? {item}){{{max(least - 1, 0)},{most}}}'
        optional = "" if least else "?"
        return self._lark.rule(f'"[" (SPACE? {item} {more} SPACE?){optional} "]"')

    def _is_plain_object(self, schema: Schema) -> bool:
        if schema.get("type", "object" if "properties" in schema else None) != "object":
            return False
        if self._strict:
            return schema.keys() <= _OBJECT_KEYWORDS and len(required_of(schema)) <= MAX_MEMBERS
        return True

    def _object(self, schema: Schema, depth: int) -> str:
        def member(key: str, own: Any) -> str:
            return f'{key} ":" SPACE? {self.value(own, depth + 1)}'

        pattern = f'"{_QUOTED_KEY}"' + (f"|'{_QUOTED_KEY}'" if self._python else "")
        members = self._members(
            schema, member, self._bare_key or pattern, '"," SPACE?', quoted=not self._bare_key
        )
        return self._lark.rule(f'"{{" SPACE? {members} SPACE? "}}"')

    def _members(
        self, schema: Schema, member: Member, key_pattern: str, separator: str, *, quoted: bool = False
    ) -> str:
        required = required_of(schema)
        if len(required) > MAX_MEMBERS and not self._strict:
            required = []
        unlisted = dict.fromkeys(required, schema.get("additionalProperties"))
        properties = unlisted | dict(properties_of(schema))
        keys = {name: self._key(name, quoted) for name in properties}
        bodies = {
            name: member(f"({keys[name]})", own) for name, own in properties.items() if own is not False
        }
        other = None
        if self._takes_other_keys(schema):
            listed = f" & ~({' | '.join(keys.values())})" if keys else ""
            other_key = self._lark.terminal(self._lark.regex(key_pattern) + listed)
            other = member(other_key, schema.get("additionalProperties"))
        return self._lark.in_any_order(
            [body for name, body in bodies.items() if name in required],
            [body for name, body in bodies.items() if name not in required],
            separator,
            other,
        )

    def _key(self, name: str, quoted: bool) -> str:
        if not quoted:
            return quote(name)
        spellings = [quote(name), repr(name)] if self._python else [quote(name)]
        return " | ".join(map(quote, spellings))

    @staticmethod
    def _takes_other_keys(schema: Schema) -> bool:
        """A schema that lists properties and says nothing of others is taken to mean only those."""
        if schema.keys() & {"patternProperties", *COMBINING_KEYWORDS}:
            return True
        return schema.get("additionalProperties", not properties_of(schema)) is not False

    def _leaf(self, schema: Schema) -> str:
        usable = self._leaf_schema(schema)
        if schema and not usable:
            return self.value({})
        rule = self._lark.json(usable, lenient=not self._strict)
        return self._lark.either([rule, *self._python_literals(schema)]) if self._python else rule

    def _leaf_schema(self, schema: Schema) -> Any:
        """Returns the schema in a form that llguidance can compile on its own."""
        text = json.dumps(schema)
        if '"$ref": "#' in text:  # Its references are relative to the whole schema, which must come along.
            root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
            whole = json.dumps({**schema, "$defs": {"root": root}})
            text = whole.replace('"$ref": "#', '"$ref": "#/$defs/root')
        if not (error := _compile_error(text, lenient=not self._strict)):
            return json.loads(text)
        if self._strict:
            raise BadSchema(error)
        only_type = {"type": schema.get("type")}
        return {} if _compile_error(json.dumps(only_type), lenient=True) else only_type

    def _python_literals(self, schema: Schema) -> list[str]:
        literals = []
        for each in alternatives(schema, self._root):
            is_free = len(constraints_of(each)) == 1 or not self._strict
            if "enum" in each:
                literals.append(quote(repr(each["enum"][0])))
            elif is_free and each.get("type") in _PYTHON_LITERALS:
                literals.append(_PYTHON_LITERALS[each["type"]])
            elif each.get("type") == "string":
                with contextlib.suppress(BadSchema):  # It can still be written as JSON.
                    patterns = " & ".join(map(self._lark.regex, [_UNESCAPED, *text_patterns(each)]))
                    literals.append(self._lark.terminal(f""" "'" ({patterns}) "'" """))
        return literals


def _compile_error(schema: str, lenient: bool) -> str:
    """A client sends the same tools every time. Long schemas are not remembered, to bound the memory."""
    check = _remembered_check if len(schema) <= _SHORT_SCHEMA else _check
    return check(schema, lenient)


def _check(schema: str, lenient: bool) -> str:
    lark = Lark()
    grammar = lark.grammar(lark.json(json.loads(schema), lenient=lenient))
    llguidance = import_extra("llguidance", "serve", "Holding a tool to its schema")
    error = llguidance.LLMatcher.validate_grammar(grammar)
    reason = error.partition("\n   1 |")[0].rpartition("JSON schema: ")[2]
    return " ".join(reason.split())


_remembered_check = lru_cache(maxsize=2048)(_check)
