"""Reading messages as clients send them, and putting them in the form that a chat template expects."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moeedge.chat.calls.json_calls import JsonList
from moeedge.chat.formats import CHANNEL, END, MESSAGE, NEXT_MESSAGE, ChatFormat
from moeedge.chat.tools import ToolCall
from moeedge.errors import MoeEdgeError
from moeedge.model.template import Markup, Message

Turn = dict[str, Any]

_SHAPE = 'Messages must be a list like [{"role": "user", "content": "Hello"}].'
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


class NotText(MoeEdgeError):
    """The newest message has a part, such as an image, that the model cannot read."""


def read_messages(messages: Sequence[Message]) -> list[Turn]:
    """Returns turns whose content is text, and whose calls have their arguments as a dict."""
    if not (
        isinstance(messages, Sequence) and messages and all(isinstance(each, Mapping) for each in messages)
    ):
        raise MoeEdgeError(_SHAPE)
    return [_read_message(each, index, index == len(messages) - 1) for index, each in enumerate(messages)]


def fit_to_template(turns: list[Turn], chat_format: ChatFormat, template: str) -> list[Turn]:
    if "developer" not in template:
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    if chat_format.is_harmony:
        return _one_call_at_a_time(merge_instructions(turns))
    if "tool_calls" not in template:
        return calls_as_text(turns, chat_format)
    return [_with_mistral_ids(turn) for turn in turns] if "[TOOL_CALLS]" in template else turns


def merge_instructions(turns: list[Turn]) -> list[Turn]:
    """Leaves one system message, at the start. Later ones keep their place, as the user's."""
    first = next(
        (n for n, turn in enumerate(turns) if turn["role"] not in ("system", "developer")), len(turns)
    )
    merged = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in turns[:first])}]
    later = [x | {"role": "user"} if x["role"] in ("system", "developer") else x for x in turns[first:]]
    return merged * bool(first) + later


def calls_as_text(turns: list[Turn], chat_format: ChatFormat) -> list[Turn]:
    syntax = chat_format.calls or JsonList("")
    result = []
    for turn in turns:
        calls = [
            (each["function"]["name"], each["function"]["arguments"]) for each in turn.get("tool_calls", ())
        ]
        text = {key: value for key, value in turn.items() if key != "tool_calls"}
        if not calls or turn["content"].strip():  # A call starts a turn, so any text gets one before it.
            result.append(text)
        if calls:
            groups = [calls] if syntax.between is None else [[call] for call in calls]
            parts = [syntax.start]
            for group in groups:
                parts += [syntax.render(group), f"{syntax.end}{syntax.between}{syntax.start}"]
            result.append(text | {"content": Markup(*parts[:-1], syntax.end)})
    return result


def _read_message(message: Message, index: int, newest: bool) -> Turn:
    if not isinstance(message.get("role"), str):
        raise MoeEdgeError(_SHAPE)
    turn = {
        key: value for key, value in message.items() if value is not None and key not in _REASONING_FIELDS
    }
    turn["role"] = role = message["role"].lower()
    if "content" not in message and role != "assistant":
        raise MoeEdgeError(_SHAPE)
    turn["content"] = _read_content(
        message.get("content") or message.get("refusal") or "", newest and role == "user"
    )
    reasoning = (message.get(name) for name in _REASONING_FIELDS)
    if text := next((each for each in reasoning if each and isinstance(each, str)), None):
        turn |= {"reasoning_content": text, "thinking": text}  # Templates differ in the name.
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise MoeEdgeError(f"The tool_calls of message {index + 1} must be a list.")
        turn["tool_calls"] = [_read_call(call, f"call_{index}_{number}") for number, call in enumerate(calls)]
    return turn


def _read_content(content: Any, must_be_text: bool) -> str:
    """An old image becomes a note. Clients resend it every time, so a refusal would end the chat."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise MoeEdgeError(_SHAPE)
    texts = []
    for part in content:
        kind = f"{part.get('type')!s:.100}"
        if kind not in _TEXT_PARTS and must_be_text:
            raise NotText(f"This model reads only text, and the last message has a part of type '{kind}'.")
        text = (
            part.get(_TEXT_PARTS[kind], "") if kind in _TEXT_PARTS else f"[{kind} left out: it is not text]"
        )
        if not isinstance(text, str):
            raise MoeEdgeError(_SHAPE)
        texts.append(text)
    return "\n".join(texts)


def _read_call(call: Any, default_id: str) -> dict[str, Any]:
    call = call.as_dict() if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise MoeEdgeError('A tool call must be like {"function": {"name": "f", "arguments": {"x": 1}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(
        arguments, Mapping
    ):  # A model made this mistake once, and the client will always resend it.
        arguments = {"arguments": arguments}
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or default_id), "type": "function", "function": function}


def _with_mistral_ids(turn: Turn) -> Turn:
    """Mistral's templates refuse any id that is not nine letters and digits."""

    def short(given: Any) -> str:
        text = str(given)
        return (
            text
            if re.fullmatch(r"[a-zA-Z0-9]{9}", text)
            else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
        )

    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn | {"tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn


def _one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """gpt-oss's template writes only a turn's first call, and matches a result to the call before it."""
    answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant" and "tool_calls" not in turn]
    result: list[Turn] = []
    index = 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        if "tool_calls" not in turn:
            result.append(turn)
            continue
        first_result = index
        while index < len(turns) and turns[index]["role"] == "tool":
            index += 1
        results = turns[first_result:index]
        by_id = {str(each.get("tool_call_id")): each for each in results}
        if by_id.keys() == {call["id"] for call in turn["tool_calls"]} and len(by_id) == len(results):
            results = [by_id[call["id"]] for call in turn["tool_calls"]]
        *before, opening = _harmony_preamble(turn, answered=bool(answers) and answers[-1] >= index)
        result += before
        for number, call in enumerate(turn["tool_calls"]):
            own = {"role": "assistant", "content": ""} if number else opening
            result += [own | {"tool_calls": [call]}, *results[number : number + 1]]
        result += results[len(turn["tool_calls"]) :]
    return result


def _harmony_preamble(turn: Turn, answered: bool) -> list[Turn]:
    """The template takes text beside a call as reasoning, so it drops old text, and refuses both at once."""
    if not turn["content"] or not (answered or "thinking" in turn):
        return [turn]
    without_text = turn | {"content": ""}
    if answered:
        return [{"role": "assistant", "content": turn["content"]}, without_text]
    commentary = f"{END}{NEXT_MESSAGE}{CHANNEL}commentary{MESSAGE}"
    return [without_text | {"thinking": Markup("", turn["thinking"], commentary, turn["content"])}]
