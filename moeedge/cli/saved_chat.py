"""A conversation as a file: a JSON list of messages in OpenAI's form."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moeedge.chat.messages import read_messages
from moeedge.chat.tools import ToolCall
from moeedge.cli.conversation import ChatMessage
from moeedge.cli.json_files import read_json_file
from moeedge.errors import MoeEdgeError
from moeedge.store.cache import stamp, write_atomically


class ChatFiles:
    """Remembers which files hold the present conversation, as only those are replaced without a question."""

    def __init__(self) -> None:
        self._own: set[tuple[int, ...]] = set()

    def forget(self) -> None:
        self._own.clear()

    def save(self, path: Path, messages: list[ChatMessage], confirm: Callable[[str], bool]) -> bool:
        """Returns whether the file was written."""
        text = json.dumps(messages, ensure_ascii=False, indent=2)
        try:
            if path.exists():
                _require_file(path)
                if stamp(path) not in self._own and not confirm(f"{path} exists. Replace it?"):
                    return False
            write_atomically(Path(os.path.realpath(path)), f"{text}\n".encode(errors="backslashreplace"))
            self._own.add(stamp(path))
        except OSError as error:
            raise MoeEdgeError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
        return True

    def load(self, path: Path, check: Callable[[list[ChatMessage]], None]) -> list[ChatMessage]:
        """Also takes a request's body, whose list is under `messages`. `check` may refuse the messages."""
        if path.exists():
            _require_file(path)
        stored = read_json_file(path)
        try:
            turns = read_messages(stored.get("messages", []) if isinstance(stored, dict) else stored)
            messages = [_as_message(turn) for turn in turns]
            check(messages)
        except MoeEdgeError as error:
            raise MoeEdgeError(f"{path} is not a conversation that this model can take. {error}") from None
        # Saving over a request would lose its other fields.
        self._own = {stamp(path)} if isinstance(stored, list) else set()
        return messages


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise MoeEdgeError(f"{path} is not a file. Give a file's name.")


def _as_message(turn: dict[str, Any]) -> ChatMessage:
    """Returns a turn in the form of `Answer.message`."""
    message = {key: value for key, value in turn.items() if key != "thinking"}
    if calls := turn.get("tool_calls"):
        message["tool_calls"] = [ToolCall(call["id"], **call["function"]).as_dict() for call in calls]
    return message
