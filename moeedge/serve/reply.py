"""What the server needs from the reply to any POST route."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from starlette.responses import JSONResponse

from moeedge.language_model import Model
from moeedge.runtime.generation import Generation
from moeedge.serve.errors import ApiError

Json = dict[str, Any]


class Reply(ABC):
    """It is made on a parser's thread. Its other methods run on the event loop, so they must not block."""

    REQUEST: ClassVar[type[msgspec.Struct]]  # A field that this lacks is refused, unless it is listed below.
    IGNORED: ClassVar[Collection[str]] = ()  # These fields cannot change the answer.
    NEUTRAL_VALUES: ClassVar[Mapping[str, Any]] = {}  # These are accepted at the value that turns them off.

    generations: Sequence[Generation[Any]] = ()  # The server runs these, and closes them in the end.
    stream = False

    @abstractmethod
    def __init__(self, model: Model, name: str, request: Any) -> None:
        """Starts the generations. `name` is the model's name, and `request` is a `REQUEST`."""

    @classmethod
    def count_choices(cls, request: Any) -> int:
        """Returns how many places in the queue the request takes, before any of its generations starts."""
        return 1

    @abstractmethod
    def whole(self) -> Json:
        """Returns the body of a reply that is not streamed. Every generation has ended without an error."""

    def events(self, last: bool) -> bytes:
        """Returns server-sent events for the tokens that are ready. There may be none.

        `last` means that every generation has ended without an error. Until then they go on in another
        thread, so only `take()` tells which tokens are ready.
        """
        raise NotImplementedError

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        """The default is OpenAI's form."""
        kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
        kind = "server_error" if error.status >= 500 else kind
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_event(self, error: ApiError) -> bytes:
        """Returns what ends a stream that has failed, in place of `events(last=True)`."""
        return server_sent_event(self.error_body(error))

    @classmethod
    def refusal(cls, error: ApiError) -> JSONResponse:
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return JSONResponse(cls.error_body(error), error.status, headers)


def server_sent_event(data: Json, name: str | None = None) -> bytes:
    heading = f"event: {name}\n".encode() if name else b""
    return b"%bdata: %b\n\n" % (heading, msgspec.json.encode(data))
