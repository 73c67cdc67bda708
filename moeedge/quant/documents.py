"""Reading a file of calibration text: prose, or a data set in one of the usual shapes."""

from __future__ import annotations

import json
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moeedge.errors import MoeEdgeError
from moeedge.model.files import read_text

logger = logging.getLogger(__name__)

_FORMS = (
    'A record must be a string, or have "text", "messages", "conversations" (ShareGPT), '
    '"instruction" and "output" (Alpaca), or "prompt" and "completion".'
)
_JSON_SUFFIXES, _TABLE_SUFFIXES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv", ".parquet", ".arrow"}
# A text counts as JSON if it starts with an object's first key, a list of strings, or a string with escapes.
# A few comment lines or a code fence may come first.
_JSON_START = re.compile(
    r"""(?:\s*(?:\#|//|```).*\n){0,3}
    (?: [\s\[]* { \s* "[^"\n]*" \s* :
      | \s* \[ \s* "(?:[^"\\\n]|\\.){0,100000}" \s* [,\]]
      | \s* "[^"\n]* \\[nu"] .* " \s*? \n )""",
    re.VERBOSE,
)
_SPACE = re.compile(r"\s*")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function_call": "assistant", "developer": "system"}
_QUESTIONS_AND_ANSWERS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
]

Message = dict[str, Any]


class CalibrationSample(NamedTuple):
    """One piece of calibration data: either plain text or a conversation."""

    where: str  # Its file and line, for error messages.
    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: Any = None


def read_documents(path: Path) -> Iterator[CalibrationSample]:
    """Yields a file's samples. The file is a data set if its name or its start says so, and else prose."""
    text = _read_file(path)
    if _is_data(path, text):
        yield from _parse_data_set(path, text)
    else:
        yield CalibrationSample(str(path), text.strip())


def read_prose(path: Path) -> str:
    """Returns a file's text in one piece, for scoring. For a data set, this is the text of its samples."""
    text = _read_file(path)
    if not _is_data(path, text):
        return text
    pieces = []
    for sample in _parse_data_set(path, text):
        pieces += [sample.text, *(message["content"] for message in sample.messages)]
    return "\n\n".join(filter(None, pieces))


def _read_file(path: Path) -> str:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise MoeEdgeError(
            f"{path} is a table, and its text could be in any column. Save it as .jsonl. {_FORMS}"
        )
    return read_text(path)


def _parse_data_set(path: Path, text: str) -> Iterator[CalibrationSample]:
    """Yields a sample for each record, and then warns about the fields that were not used."""
    unused: set[str] = set()
    for where, record in _records(path, text):
        try:
            yield _parse_record(where, record, unused)
        except ValueError as error:
            raise MoeEdgeError(f"{where} {error}. {_FORMS}") from None
    if unused:
        logger.warning(f"These fields of {path} are not used: {', '.join(sorted(unused)):.300}.")


def _is_data(path: Path, text: str) -> bool:
    return bool(_JSON_SUFFIXES & {suffix.lower() for suffix in path.suffixes} or _JSON_START.match(text))


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yields each record and its place in the file. The text is one JSON value, or many as in JSON Lines."""
    decoder = json.JSONDecoder()
    position = start = 0
    line = 1
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, position)
        start = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise MoeEdgeError(
                f"Line {getattr(error, 'lineno', line)} of {path} is not valid JSON: "
                f"{getattr(error, 'msg', 'it is too large or too deep')}. The file's name or its start says "
                "that it is JSON. If it is prose, call it .txt and start it with a line of plain text."
            ) from None
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"Record {number} of {path}", each) for number, each in enumerate(value, 1))
        else:
            yield f"Line {line} of {path}", value


def _is_conversation(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and bool({"role", "from"} & _fields(value[0]).keys())


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that are not empty. Data sets often give every column to every record."""
    return {key.lower(): value for key, value in record.items() if value not in (None, "", [])}


def _parse_record(where: str, record: Any, unused: set[str]) -> CalibrationSample:
    if isinstance(record, str):
        return CalibrationSample(where, record)
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise ValueError("is not text")
    fields = _fields(record)
    turns = _take_turns(fields)
    if turns is None:
        columns = [key for key in ("text", "content") if key in map(str.lower, record)]
        if not columns:
            raise ValueError(f"has no text that moeedge knows, only {', '.join(record) or 'nothing':.200}")
        sample = CalibrationSample(where, _text(fields.pop(columns[0], "")))
    else:
        system = [{"role": "system", "content": fields.pop("system")}] if "system" in fields else []
        messages = tuple(_message(turn, unused) for turn in system + turns)
        tools = fields.pop("tools", None)
        sample = CalibrationSample(
            where, messages=messages, tools=json.loads(tools) if isinstance(tools, str) else tools
        )
    unused.update(fields)
    return sample


def _take_turns(fields: dict[str, Any]) -> list[Any] | None:
    """Returns the record's conversation, if it has one, and removes the fields for it from `fields`."""
    for key in ("messages", "conversations", "conversation"):
        if key in fields:
            return _as_list(fields.pop(key), "")
    for question, answer in _QUESTIONS_AND_ANSWERS:
        if answer in fields and (question in fields or (question == "instruction" and "input" in fields)):
            asked = fields.pop(question, "")
            if question == "instruction":
                extras = [fields.pop(key) for key in ("input", "context") if key in fields]
                asked = "\n\n".join(filter(None, map(_text, [asked, *extras])))
            history = [
                {"role": role, "content": said}
                for pair in _as_list(fields.pop("history", []), "")
                for role, said in zip(("user", "assistant"), _as_list(pair, ""), strict=True)
            ]
            return [*history, *_as_list(asked, "user"), *_as_list(fields.pop(answer), "assistant")]
    return None


def _as_list(value: Any, role: str) -> list[Any]:
    """Returns a list as it is. Any other value becomes one message, which needs a `role`."""
    if isinstance(value, list):
        return value
    if not role:
        raise ValueError("has a conversation that is not a list")
    return [{"role": role, "content": value}]


def _message(turn: Any, unused: set[str]) -> Message:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str):
        raise ValueError("has a message with no role")
    content = fields.pop("content", None) or fields.pop("value", "")
    if isinstance(content, list):
        content = "\n".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    role = unicodedata.normalize("NFKC", role).strip().lower()
    message = {"role": _ROLES.get(role, role), "content": _text(content)}
    for key in ("name", "reasoning_content", "thinking", "tool_calls", "tool_call_id"):
        if key in fields:
            message[key] = fields.pop(key)
    if fields and len(message) == 2 and not content:
        raise ValueError(f"has a message with no content, only {', '.join(fields):.200}")
    unused.update(fields)
    return message


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"has {value!r:.60} where text should be")
    value.encode()  # This raises a ValueError for a lone surrogate, which JSON allows.
    return value
