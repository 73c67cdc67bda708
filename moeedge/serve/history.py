"""Tidies the messages and tools that OpenAI's clients resend at every turn.

A refusal would end the conversation for good, so there is none here. The chat layer does the rest.
"""

from __future__ import annotations

from moeedge.serve.reply import Json

_TOOL_FIELDS = "name", "description", "parameters", "strict"


def plain_message(given: Json) -> Json:
    message: Json = {"content": None} | _without_nulls(given)
    if isinstance(audio := message.pop("audio", None), dict):
        message["content"] = message["content"] or audio.get("transcript") or [{"type": "audio"}]
    return message


def plain_tool(given: Json) -> Json:
    """Templates print a tool's every field, so one like `cache_control` would end up in the prompt."""
    function = given.get("function") or given
    if not isinstance(function, dict):
        return given
    kept = {name: value for name, value in _without_nulls(function).items() if name in _TOOL_FIELDS}
    return {"type": "function", "function": kept}


def _without_nulls(value: Json) -> Json:
    return {k: v for k, v in value.items() if v is not None}
