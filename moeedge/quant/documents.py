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
# After any comments or a code fence: an object's first key, a list of strings, or a string with escapes.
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
    """Text, or a conversation."""

    where: str  # For errors.
    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: Any = None


def read_documents(path: Path) -> Iterator[CalibrationSample]:
    """A file is data if its name or its start says so. Fields that are not used are named."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise MoeEdgeError(
            f"{path} is a table, and its text could be in any column. Save it as .jsonl. {_FORMS}"
        )
    text = read_text(path)
    if not _is_data(path, text):
        yield CalibrationSample(str(path), text.strip())
        return
    unused: set[str] = set()
    for where, record in _records(path, text):
        try:
            yield _document(where, record, unused)
        except ValueError as error:
            raise MoeEdgeError(f"{where} {error}. {_FORMS}") from None
    if unused:
        logger.warning(f"These fields of {path} are not used: {', '.join(sorted(unused)):.300}.")


def _is_data(path: Path, text: str) -> bool:
    return bool(_JSON_SUFFIXES & {suffix.lower() for suffix in path.suffixes} or _JSON_START.match(text))


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """From one JSON value, or from many in a row, as in JSON Lines."""
    decoder, position, line, start = json.JSONDecoder(), 0, 1, 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, position), position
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
    """Data sets give every record every column, and leave the ones that do not apply empty."""
    return {key.lower(): value for key, value in record.items() if value not in (None, "", [])}


def _document(where: str, record: Any, unused: set[str]) -> CalibrationSample:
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
        document = CalibrationSample(where, _text(fields.pop(columns[0], "")))
    else:
        system = [{"role": "system", "content": fields.pop("system")}] if "system" in fields else []
        messages = tuple(_message(turn, unused) for turn in system + turns)
        tools = fields.pop("tools", None)
        document = CalibrationSample(
            where, messages=messages, tools=json.loads(tools) if isinstance(tools, str) else tools
        )
    unused.update(fields)
    return document


def _take_turns(fields: dict[str, Any]) -> list[Any] | None:
    """Removes the fields that it uses."""
    for key in ("messages", "conversations", "conversation"):
        if key in fields:
            return _listed(fields.pop(key), "")
    for question, answer in _QUESTIONS_AND_ANSWERS:
        if answer in fields and (question in fields or (question == "instruction" and "input" in fields)):
            asked = fields.pop(question, "")
            if question == "instruction":
                extras = [fields.pop(key) for key in ("input", "context") if key in fields]
                asked = "\n\n".join(filter(None, map(_text, [asked, *extras])))
            history = [
                {"role": role, "content": said}
                for pair in _listed(fields.pop("history", []), "")
                for role, said in zip(("user", "assistant"), _listed(pair, ""), strict=True)
            ]
            return [*history, *_listed(asked, "user"), *_listed(fields.pop(answer), "assistant")]
    return None


def _listed(value: Any, role: str) -> list[Any]:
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
    value.encode()  # JSON can spell half of a character, and this raises a ValueError for it.
    return value


def read_prose(path: Path) -> str:
    """A file's text as one piece, for scoring. A data set gives its documents, and not its JSON."""
    if path.suffix.lower() not in _TABLE_SUFFIXES and not _is_data(path, text := read_text(path)):
        return text
    pieces = (
        [each.text, *(message["content"] for message in each.messages)] for each in read_documents(path)
    )
    return "\n\n".join(piece for document in pieces for piece in document if piece)
