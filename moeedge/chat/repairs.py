"""Changing a conversation that a chat template refuses into one that it takes, without losing any text.

A client sends its whole history and its tools with every request. One refusal would otherwise end the
conversation for good. Nothing is changed while the template takes the messages as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from moeedge.chat.formats import ChatFormat
from moeedge.chat.messages import Turn, calls_as_text, merge_instructions
from moeedge.chat.tools import Tool


def repaired_turns(turns: list[Turn], chat_format: ChatFormat) -> Iterator[list[Turn]]:
    """Yields versions of the turns, each further from the original than the one before."""
    yield (turns := merge_instructions(turns))
    yield _alternating(_orphans_as_user(turns))
    yield _alternating(_as_user(_orphans_as_user(turns), {"system"}))
    # The special tokens go too, as they would be text once turns are joined.
    plain = calls_as_text(turns, chat_format._replace(calls=None))
    yield _alternating(_as_user(plain, {"tool", "function"}))
    yield _alternating(_as_user(plain, {"tool", "function", "system"}))


def repaired_tools(tools: Sequence[Tool]) -> Iterator[list[Mapping[str, Any]]]:
    """Yields the definitions with every field that a template may expect, and then with simpler schemas."""

    def define(tool: Tool, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
        description = str(tool.definition["function"].get("description") or "")
        return {
            "type": "function",
            "function": {"name": tool.name, "description": description, "parameters": parameters},
        }

    yield [define(tool, tool.parameters) for tool in tools]
    yield [define(tool, _simplified(tool.parameters, depth=8)) for tool in tools]


def _simplified(schema: Any, depth: int) -> dict[str, Any]:
    """Keeps only the keywords that every template knows, and only where their values have the usual type."""
    if not isinstance(schema, Mapping) or not depth:
        return {}
    kinds = {"type": str, "description": str, "enum": list, "required": list}
    simple = {key: schema[key] for key, kind in kinds.items() if isinstance(schema.get(key), kind)}
    if "items" in schema:
        simple["items"] = _simplified(schema["items"], depth - 1)
    if isinstance(properties := schema.get("properties"), Mapping):
        simple["properties"] = {name: _simplified(each, depth - 1) for name, each in properties.items()}
    return simple


def _as_user(turns: list[Turn], roles: set[str]) -> list[Turn]:
    return [{"role": "user", "content": x["content"]} if x["role"] in roles else x for x in turns]


def _orphans_as_user(turns: list[Turn]) -> list[Turn]:
    """A client that trims its history may keep a tool's result and drop the call."""
    result: list[Turn] = []
    for turn in turns:
        follows_call = result and ("tool_calls" in result[-1] or result[-1]["role"] == "tool")
        result += [turn] if follows_call else _as_user([turn], {"tool", "function"})
    return result


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Joins neighbours of the same role, and makes the user speak first."""
    result: list[Turn] = []
    for (role, is_plain), group in groupby(turns, lambda turn: (turn["role"], "tool_calls" not in turn)):
        run = list(group)
        if len(run) > 1 and is_plain and role != "tool":
            run = [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)}]
        result += run
    first = int(result[0]["role"] == "system")
    if first == len(result) or result[first]["role"] != "user":
        result.insert(first, {"role": "user", "content": ""})
    return result
