"""Receives and sends bodies. Large ones go to disk, so that many of them take no more memory than one."""

from __future__ import annotations

import asyncio
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json

MAX_BODY_BYTES = 4 << 20
SMALL_BODY_BYTES = 32 << 10
_BODY_SECONDS = 30


def new_spool() -> IO[bytes]:
    """A buffer that moves to a temporary file once it is large. The file has no name, so it is private."""
    return SpooledTemporaryFile(SMALL_BODY_BYTES)


class JsonBody:
    """A response that is sent in parts, so that a client that reads slowly holds only one in memory."""

    def __init__(self, value: Json) -> None:
        self._spool = new_spool()
        self._length = self._spool.write(msgspec.json.encode(value))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % self._length)]
        with self._spool as spool:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            spool.seek(0)
            while part := spool.read(SMALL_BODY_BYTES):
                await asyncio.sleep(0)  # Other requests get a turn, and a closed connection is noticed.
                await send(
                    {"type": "http.response.body", "body": part, "more_body": spool.tell() < self._length}
                )


async def receive_body(http: Request, spool: IO[bytes]) -> None:
    too_large = ApiError(
        f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", 413, code="body_too_large"
    )
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large

    async def read() -> None:
        async for chunk in http.stream():
            spool.write(chunk)
            if spool.tell() > MAX_BODY_BYTES:
                raise too_large

    try:
        await asyncio.wait_for(read(), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise ApiError(f"The body did not arrive completely within {_BODY_SECONDS} seconds.", 408) from None
