"""Tidies the messages and tools that OpenAI's clients resend at every turn.

A refusal would end the conversation for good, so there is none here. The chat layer judges the result.
"""

from __future__ import annotations

from typing import Any

from moeedge.serve.reply import Json
from moeedge.serve.requests import replace_lone_surrogates

_TOOL_FIELDS = "name", "description", "parameters", "strict"


def plain_message(given: Json) -> Json:
    message: Json = {"content": None} | _without_nulls(given)
    if isinstance(message["content"], list):
        message["content"] = [_without_nulls(part) for part in message["content"]]
    # `function_call` and the role `function` are the form that tool calls had at first.
    if (function := message.pop("function_call", None)) and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": function}]
    if message.get("role") == "function":
        message["role"] = "tool"
    if isinstance(audio := message.pop("audio", None), dict):
        message["content"] = message["content"] or audio.get("transcript") or [{"type": "audio"}]
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_plain_call(call) for call in message["tool_calls"]]
    return message


def plain_tool(given: Json) -> Json:
    """Templates print a tool's every field, so one like `cache_control` would end up in the prompt."""
    function = given.get("function") or given
    if not isinstance(function, dict):
        return given
    kept = {name: value for name, value in _without_nulls(function).items() if name in _TOOL_FIELDS}
    return {"type": "function", "function": kept}


def _plain_call(call: Any) -> Any:
    """Arguments are JSON text inside JSON, so the body's own repair has not reached their escapes."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            repaired = replace_lone_surrogates(arguments.encode()).decode()
            return call | {"function": function | {"arguments": repaired}}
    return call


def _without_nulls(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
