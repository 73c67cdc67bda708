"""What the Responses API and Anthropic's API both need, to put a request in the chat layer's terms."""

from __future__ import annotations

import base64
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.reply import Json

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)

_PACKED = "moeedge:"


class Transcript:
    """Chat messages. These APIs give reasoning, text and calls apart, and a template needs one turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, content: str | list[Json]) -> None:
        self.messages.append({"role": role, "content": content})

    def add_result(self, call_id: str, content: str | list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def add_text(self, text: str) -> None:
        turn = self._assistant_turn()
        is_another_message = turn["content"] and text and not turn["tool_calls"]
        turn["content"] += f"\n\n{text}" if is_another_message else text

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_turn()["reasoning_content"] += text

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        self._assistant_turn()["tool_calls"].append({"id": call_id, "function": function})

    def _assistant_turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append(
                {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
            )
        return self.messages[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}


def no_such_tool() -> ApiError:
    return unsupported(
        "tool_choice", "It demands a tool that is hosted or is not in 'tools'. Choose a function, or 'auto'."
    )


def pack_reasoning(text: str) -> str:
    """For the opaque field that a client sends back when it drops the text. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Another server's reasoning cannot be read, and the conversation must go on without it."""
    if not packed:
        return ""
    try:
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        pass
    leave_out("the encrypted reasoning of", "another server")
    return ""


def read_as(kind: type[S], given: Mapping[str, Any], path: str) -> S:
    """Clients write null for what they have not set, so that is taken as absent."""
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise ApiError(f"The request is not valid: in `{path}`, {error!s:.300}.", param=path) from None


def read_options(kind: type[S], given: Mapping[str, Any], path: str) -> S:
    """An unknown option is not refused, as an agent sends it at every turn and its user cannot remove it."""
    unknown = [key for key in given if key not in kind.__struct_fields__ and given[key] is not None]
    for key in unknown[:8]:
        leave_out("the option", f"{path}.{key}")
    return read_as(kind, given, path)


def leave_out(what: str, name: object) -> None:
    _warn_once(f"moeedge cannot use {what} {str(name)[:60]!r}, so requests are answered without it.")


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logger.warning(message)
