"""Access control: the API key, and the checks on Origin and Host."""

from __future__ import annotations

import secrets
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moeedge.serve.errors import ApiError
from moeedge.serve.routes import reply_class


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in given)


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (reply_class(scope["path"]).refusal(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        # The server serves no web pages, so every request from a page is cross-origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(
                "Web pages may not use this server. Call it from a program.", 403, code="forbidden_origin"
            )
        if self._key:
            if path != "/health" and not _has_key(headers, self._key):
                message = "Send the API key as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'."
                return ApiError(message, 401, code="invalid_api_key")
            return None
        # This stops DNS rebinding: a page can point its name at this machine, but Host still has that name.
        host = headers.get("host", "")
        if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
            return ApiError(
                "With no API key, the Host must be localhost or 127.0.0.1.", 403, code="forbidden_host"
            )
        return None
