"""The tools of a request to /v1/responses. A chat template knows only a flat list of functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from moeedge.serve.reply import Json
from moeedge.serve.translation import function_tool, leave_out, no_such_tool, read_as

CUSTOM_INPUT = "input"  # A custom tool takes free text, so it is offered as a function of this one string.
CALLABLE_TYPES = "function", "custom", "namespace"

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: _Grammar | None = None
    tools: list[Json] = []


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = []


class OfferedTool(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool


def qualified_name(namespace: str | None, name: str) -> str:
    """A dot would not do, as some models write a call in Python's syntax."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.offered: dict[str, OfferedTool] = {}  # By the name that the model knows.
        self._definitions: dict[str, Json] = {}

    def add(self, tools: Sequence[Json], path: str, namespace: _Tool | None = None) -> None:
        for index, given in enumerate(tools):
            kind = given.get("type") or "function"
            if kind not in CALLABLE_TYPES:
                leave_out("the hosted tool", kind)
                continue
            tool = read_as(_Tool, given, f"{path}[{index}]")
            if kind == "namespace":
                self.add(tool.tools, f"{path}[{index}].tools", tool)
                continue
            if namespace and not index:  # It may be long, so it is said only once.
                tool.description = f"{namespace.description}\n\n{tool.description}".strip()
            self._offer(tool, namespace.name if namespace else None, is_custom=kind == "custom")

    def keywords(self, tool_choice: str | Json) -> Json:
        """Returns `tools` and `tool_choice` for `Model.chat`."""
        names = list(self._definitions)
        choice = tool_choice
        if isinstance(tool_choice, dict):
            given = read_as(_Choice, tool_choice, "tool_choice")
            if given.type == "allowed_tools":
                allowed = {_name_of(read_as(_Choice, each, "tool_choice.tools")) for each in given.tools}
                names = [x for x in names if allowed & {x, self.offered[x].namespace or x}]
                choice = given.mode
            elif _name_of(given) in names:
                choice = {"name": _name_of(given)}
            else:
                raise no_such_tool()
        if choice == "required" and not names:
            raise no_such_tool()
        return {"tools": [self._definitions[name] for name in names], "tool_choice": choice}

    def _offer(self, tool: _Tool, namespace: str | None, *, is_custom: bool) -> None:
        name, description = qualified_name(namespace, tool.name), tool.description
        if is_custom and tool.format and tool.format.definition:
            grammar = f"The input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
            description = f"{description}\n\n{grammar}".strip()
        parameters = _CUSTOM_PARAMETERS if is_custom else tool.parameters
        self.offered[name] = OfferedTool(tool.name, namespace, is_custom)
        self._definitions[name] = function_tool(name, description, parameters, tool.strict or is_custom)


def _name_of(choice: _Choice) -> str | None:
    return qualified_name(choice.namespace, choice.name) if choice.type in CALLABLE_TYPES else None
