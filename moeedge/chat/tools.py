"""The tools that a model is offered, and the calls that it makes."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_type_hints

import msgspec

from moeedge.chat.schema import COMBINING_KEYWORDS, Schema, as_schema
from moeedge.errors import MoeEdgeError

MAX_TOOLS = 512
TOOL_NAME = r"[\w.:/-]{1,128}"


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool
    definition: Mapping[str, Any]  # In OpenAI's form, which chat templates expect.

    def without_schema(self) -> Tool:
        return self._replace(parameters={"type": "object"})


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """Returns the call in OpenAI's form, where the arguments are JSON text."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


def read_tools(given: Sequence[Any]) -> list[Tool]:
    """Each is a dict in OpenAI's form, a Pydantic class, or a function with type hints."""
    if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
        raise MoeEdgeError(f"tools must be a list of at most {MAX_TOOLS} tools.")
    return [_read_tool(each) for each in given]


def _read_tool(given: Any) -> Tool:
    definition = _describe(given) if callable(given) else given
    if isinstance(definition, Mapping) and "function" not in definition:
        definition = {"type": "function", "function": definition}
    function = definition["function"] if isinstance(definition, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise MoeEdgeError('A tool must be a function, a Pydantic class, or a dict with a "name".')
    name = function["name"]
    if not re.fullmatch(TOOL_NAME, name):
        raise MoeEdgeError(
            f"{name!r:.140} cannot name a tool. Use up to 128 letters, digits and any of _.:/-"
        )
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, Mapping):
        raise MoeEdgeError(f"The parameters of the tool '{name}' must be a JSON schema.")
    if parameters.get("properties") == {} and not parameters.keys() & COMBINING_KEYWORDS:
        parameters = {"additionalProperties": False, **parameters}  # It takes no arguments.
    return Tool(name, {**parameters, "type": "object"}, bool(function.get("strict")), definition)


def _describe(tool: Callable[..., Any]) -> dict[str, Any]:
    name = getattr(tool, "__name__", "")
    parameters = as_schema(tool) if hasattr(tool, "model_json_schema") else _signature_schema(name, tool)
    return {"name": name, "description": inspect.cleandoc(tool.__doc__ or ""), "parameters": parameters}


def _signature_schema(name: str, function: Callable[..., Any]) -> Schema:
    definitions: dict[str, Any] = {}

    def describe_class(kind: type) -> dict[str, Any]:
        """msgspec asks about the classes that it does not know, such as Pydantic's."""
        if not hasattr(kind, "model_json_schema"):
            raise NotImplementedError
        schema = dict(as_schema(kind))
        definitions.update(schema.pop("$defs", {}))
        return schema

    try:
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        types = [hints.get(each.name, Any) for each in named]
        schemas, components = msgspec.json.schema_components(types, schema_hook=describe_class)
    except (TypeError, ValueError, NameError) as error:
        raise MoeEdgeError(f"The tool '{name}' cannot be described: {error}. Give it as a dict.") from None
    definitions |= components
    return {
        "type": "object",
        "properties": {each.name: schema for each, schema in zip(named, schemas, strict=True)},
        "required": [each.name for each in named if each.default is each.empty],
    } | ({"$defs": definitions} if definitions else {})
