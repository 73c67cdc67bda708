"""Putting turns in the form that a model's chat template expects."""

from __future__ import annotations

import hashlib
import re
from itertools import takewhile
from typing import Any

from moeedge.chat.calls import CallSyntax
from moeedge.chat.calls.json_calls import JsonList
from moeedge.chat.formats import CHANNEL, END, MESSAGE, NEXT_MESSAGE, ChatFormat, Reasoning
from moeedge.chat.messages import Turn
from moeedge.model.template import Markup

_INSTRUCTION_ROLES = "system", "developer"


def fit_to_template(turns: list[Turn], chat_format: ChatFormat, template: str) -> list[Turn]:
    if "developer" not in template:
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    if chat_format.is_harmony:
        return _one_call_at_a_time(merge_instructions(turns))
    if chat_format.reasoning:
        turns = [_with_mention_kept(turn, chat_format.reasoning) for turn in turns]
    if "tool_calls" not in template:
        return calls_as_text(turns, chat_format.calls)
    if "[TOOL_CALLS]" in template:
        turns = [_with_mistral_ids(turn) for turn in turns]
        return turns if "[SYSTEM_PROMPT]" in template else _instructions_in_last_question(turns)
    return turns


def merge_instructions(turns: list[Turn]) -> list[Turn]:
    """Leaves one system message, at the start. Later ones keep their place, as the user's."""
    leading = [turn["content"] for turn in takewhile(lambda turn: turn["role"] in _INSTRUCTION_ROLES, turns)]
    result = [{"role": "system", "content": "\n\n".join(leading)}] if leading else []
    for turn in turns[len(leading) :]:
        result.append(turn | {"role": "user"} if turn["role"] in _INSTRUCTION_ROLES else turn)
    return result


def calls_as_text(turns: list[Turn], syntax: CallSyntax | None) -> list[Turn]:
    """Writes each turn's calls after its text, as the model did."""
    return [_calls_as_text(turn, syntax or JsonList("")) if "tool_calls" in turn else turn for turn in turns]


def _calls_as_text(turn: Turn, syntax: CallSyntax) -> Turn:
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in turn["tool_calls"]]
    groups = [calls] if syntax.between is None else [[call] for call in calls]
    parts = ["", turn["content"]]
    opening = syntax.start
    for group in groups:
        parts += [opening, syntax.render(group)]
        opening = f"{syntax.end}{syntax.between}{syntax.start}"
    without_calls = {key: value for key, value in turn.items() if key != "tool_calls"}
    return without_calls | {"content": Markup(*parts, syntax.end)}


def _with_mention_kept(turn: Turn, reasoning: Reasoning) -> Turn:
    """Unless reasoning is given apart, Qwen's templates drop all the text before a mention of its end."""
    text = turn["content"]
    if (
        turn["role"] == "assistant"
        and reasoning.end in text
        and not text.lstrip().startswith(reasoning.start)
    ):
        return {"reasoning_content": ""} | turn
    return turn


def _with_mistral_ids(turn: Turn) -> Turn:
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": _mistral_id(call["id"])} for call in turn["tool_calls"]]}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _mistral_id(turn.get("tool_call_id"))}
    return turn


def _mistral_id(given: Any) -> str:
    """Mistral's templates refuse any id that is not nine letters and digits."""
    if re.fullmatch(r"[a-zA-Z0-9]{9}", str(given)):
        return str(given)
    return hashlib.sha256(ascii(str(given)).encode()).hexdigest()[:9]


def _instructions_in_last_question(turns: list[Turn]) -> list[Turn]:
    """Mistral's older templates put them there themselves, but drop them once a tool's result follows."""
    system, *rest = merge_instructions(turns)
    questions = [index for index, turn in enumerate(rest) if turn["role"] == "user"]
    if system["role"] != "system" or not questions or rest[-1]["role"] == "user":
        return turns
    last = rest[questions[-1]]
    rest[questions[-1]] = last | {"content": f"{system['content']}\n\n{last['content']}"}
    return rest


def _one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """gpt-oss's template writes only a turn's first call, and matches a result to the call before it."""
    exchanges: list[tuple[Turn, list[Turn]]] = []  # Each turn, with the results of its calls.
    last_answer = -1
    for turn in turns:
        if turn["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1][1].append(turn)
            continue
        if turn["role"] == "assistant" and "tool_calls" not in turn:
            last_answer = len(exchanges)
        exchanges.append((turn, []))
    result = []
    for index, (turn, results) in enumerate(exchanges):
        result += _harmony_calls(turn, results, index < last_answer) if "tool_calls" in turn else [turn]
    return result


def _harmony_calls(turn: Turn, results: list[Turn], is_answered: bool) -> list[Turn]:
    *turns, carrier = _harmony_preamble(turn, is_answered)
    for call, own_results in zip(turn["tool_calls"], _by_call(turn["tool_calls"], results), strict=True):
        turns += [carrier | {"tool_calls": [call]}, *own_results]
        carrier = {"role": "assistant", "content": ""}
    return turns


def _by_call(calls: list[dict[str, Any]], results: list[Turn]) -> list[list[Turn]]:
    """Returns each call's results. They are matched by id, or by their order where that fails."""
    places = {call["id"]: index for index, call in enumerate(calls)}
    if len(places) < len(calls):
        places = {}
    matched: list[list[Turn]] = [[] for _ in calls]
    for index, result in enumerate(results):
        place = places.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))
        matched[place].append(result)
    return matched


def _harmony_preamble(turn: Turn, is_answered: bool) -> list[Turn]:
    """The template takes text beside a call as reasoning, so it drops old text, and refuses both at once."""
    text = turn["content"]
    without_text = turn | {"content": ""}
    if text and is_answered:
        return [{"role": "assistant", "content": text}, without_text]
    if text and "thinking" in turn:
        commentary = f"{END}{NEXT_MESSAGE}{CHANNEL}commentary{MESSAGE}"
        return [without_text | {"thinking": Markup("", turn["thinking"], commentary, text)}]
    return [turn]
