"""Access control: the API key, and the checks on Origin and Host."""

from __future__ import annotations

import secrets
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moeedge.serve.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        # The server serves no web pages, so every request from a page is cross-origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(
                "Web pages may not use this server. Call it from a program.", 403, code="forbidden_origin"
            )
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            key_matches = secrets.compare_digest(given.encode("latin-1"), self._key.encode())
            if path != "/health" and not (key_matches and scheme.lower() == "bearer"):
                return ApiError(
                    "Send the API key as 'Authorization: Bearer KEY'.", 401, code="invalid_api_key"
                )
            return None
        # This stops DNS rebinding: a page can point its name at this machine, but Host still has that name.
        host = headers.get("host", "")
        if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
            return ApiError(
                "With no API key, the Host must be localhost or 127.0.0.1.", 403, code="forbidden_host"
            )
        return None
