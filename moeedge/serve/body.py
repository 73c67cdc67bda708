"""Receives request bodies. Large ones go to disk, so that many of them take no more memory than one."""

from __future__ import annotations

import asyncio
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.requests import ClientDisconnect, Request

from moeedge.serve.errors import ApiError

MAX_BODY_BYTES = 4 << 20
SMALL_BODY_BYTES = 32 << 10
_BODY_SECONDS = 30


def new_spool() -> IO[bytes]:
    """A buffer that moves to a temporary file once it is large. The file has no name, so it is private."""
    return SpooledTemporaryFile(SMALL_BODY_BYTES)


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
