"""Reading messages as clients send them.

A client resends its whole history, so a fault in an old message is mended: a refusal would end the chat.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.tools import ToolCall
from moeedge.errors import MoeEdgeError
from moeedge.model.template import MAX_DEPTH, Message

Turn = dict[str, Any]

_SHAPE = 'Messages must be a list like [{"role": "user", "content": "Hello"}].'
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_CALL_FIELDS = "tool_calls", "function_call"
_RESULT_ROLES = "tool", "function"
_SURROGATES = re.compile("[\ud800-\udfff]")


class NotText(MoeEdgeError):
    """The newest message has a part, such as an image, that the model cannot read."""


def read_messages(messages: Sequence[Message]) -> list[Turn]:
    """Returns turns whose content is text, and whose calls have their arguments as a dict."""
    if not isinstance(messages, Sequence) or not messages:
        raise MoeEdgeError(_SHAPE)
    return [_read_message(each, index, index == len(messages) - 1) for index, each in enumerate(messages)]


def _read_message(message: Message, index: int, is_last: bool) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise MoeEdgeError(_SHAPE)
    role = message["role"].lower()
    if "content" not in message and role not in ("assistant", *_RESULT_ROLES):
        raise MoeEdgeError(_SHAPE)
    read_below = _REASONING_FIELDS + _CALL_FIELDS
    turn = {key: value for key, value in message.items() if value is not None and key not in read_below}
    turn["role"] = "tool" if role in _RESULT_ROLES else role
    turn["content"] = _read_content(message, turn["role"], is_new=is_last and role == "user")
    if reasoning := _read_reasoning(message):
        turn |= {"reasoning_content": reasoning, "thinking": reasoning}  # Templates differ in the name.
    if calls := _read_calls(message, index):
        turn["tool_calls"] = calls
    return turn


def _read_content(message: Message, role: str, *, is_new: bool) -> str:
    content = message.get("content")
    if content is None:
        content = message.get("refusal") or ""
    if isinstance(content, str):
        text = content
    elif isinstance(content, list) and all(map(_is_part, content)):
        text = "\n".join(_read_part(part, is_new) for part in content)
    elif role == "tool":
        text = _as_json(content)
    else:
        raise MoeEdgeError(_SHAPE)
    return text if is_new else _mended(text)


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str)


def _read_part(part: Mapping[str, Any], is_new: bool) -> str:
    kind = part["type"][:100]
    if kind not in _TEXT_PARTS:
        if is_new:
            raise NotText(f"This model reads only text, and the last message has a part of type '{kind}'.")
        return f"[{kind} left out: it is not text]"
    text = part.get(_TEXT_PARTS[kind]) or ""
    if not isinstance(text, str):
        raise MoeEdgeError(_SHAPE)
    return text


def _read_reasoning(message: Message) -> str:
    given = (message.get(name) for name in _REASONING_FIELDS)
    return next((_mended(text) for text in given if text and isinstance(text, str)), "")


def _read_calls(message: Message, index: int) -> list[dict[str, Any]]:
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise MoeEdgeError(f"The tool_calls of message {index + 1} must be a list.")
    if not calls and message.get("function_call"):  # OpenAI's older form.
        calls = [message["function_call"]]
    return [_read_call(call, f"call_{index}_{number}") for number, call in enumerate(calls)]


def _read_call(call: Any, default_id: str) -> dict[str, Any]:
    call = call.as_dict() if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise MoeEdgeError('A tool call must be like {"function": {"name": "f", "arguments": {"x": 1}}}.')
    function = {"name": _mended(function["name"]), "arguments": _read_arguments(function.get("arguments"))}
    return {"id": str(call.get("id") or default_id), "type": "function", "function": function}


def _read_arguments(given: Any) -> dict[str, Any]:
    """What is not a JSON object is kept as text, under one name."""
    text = given if isinstance(given, str) else _as_json(given or {})
    try:
        arguments = json.loads(_mended(_as_json(json.loads(text.strip() or "{}", strict=False))))
        if isinstance(arguments, dict) and _depth(arguments) < MAX_DEPTH // 2:
            return arguments
    except (ValueError, RecursionError, MoeEdgeError):
        pass
    return {"arguments": _mended(text)}


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise MoeEdgeError(f"A tool's arguments or result cannot be written as JSON: {error}.") from None


def _mended(text: str) -> str:
    """A JavaScript client that shortens a text may cut an emoji in half."""
    return _SURROGATES.sub("\ufffd", text)
