"""Changing a conversation that a chat template refuses into one that it takes, without losing any text.

A client sends its whole history and its tools with every request. One refusal would otherwise end the
conversation for good. Nothing is changed while the template takes the messages as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from moeedge.chat.fitting import calls_as_text, merge_instructions
from moeedge.chat.messages import Turn
from moeedge.chat.tools import Tool


def repaired_turns(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Yields versions of the turns, each further from the original than the one before."""
    turns = merge_instructions(turns)
    yield turns
    turns = _orphans_as_user([turn for turn in turns if not _is_empty_answer(turn)])
    yield _alternating(_as_user(turns, unless=("system", "assistant", "tool")))
    yield _alternating(_as_user(turns, unless=("assistant", "tool")))
    # The calls get no special tokens, as those would be text once turns are joined.
    turns = calls_as_text(turns, syntax=None)
    yield _alternating(_as_user(turns, unless=("system", "assistant")))
    yield _alternating(_as_user(turns, unless=("assistant",)))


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


def _is_empty_answer(turn: Turn) -> bool:
    """That is what is left of an answer that was cut short while it reasoned."""
    return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn


def _as_user(turns: list[Turn], unless: Sequence[str]) -> list[Turn]:
    return [turn if turn["role"] in unless else turn | {"role": "user"} for turn in turns]


def _orphans_as_user(turns: list[Turn]) -> list[Turn]:
    """A client that trims its history may keep a tool's result and drop the call."""
    result: list[Turn] = []
    for turn in turns:
        follows_call = result and ("tool_calls" in result[-1] or result[-1]["role"] == "tool")
        is_orphan = turn["role"] == "tool" and not follows_call
        result.append(turn | {"role": "user"} if is_orphan else turn)
    return result


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Joins neighbours of the same role, and makes the user speak first."""
    result: list[Turn] = []
    for (role, has_calls), group in groupby(turns, lambda turn: (turn["role"], "tool_calls" in turn)):
        run = list(group)
        if len(run) > 1 and not has_calls and role != "tool":
            run = [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)}]
        result += run
    first = 1 if result and result[0]["role"] == "system" else 0
    if first == len(result) or result[first]["role"] != "user":
        result.insert(first, {"role": "user", "content": ""})
    return result
