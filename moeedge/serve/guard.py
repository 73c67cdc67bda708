"""Access control: the API key, and the checks on Origin and Host."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moeedge.serve.errors import ApiError
from moeedge.serve.origins import ANY_ORIGIN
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
    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app = app
        self._key = api_key
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (reply_class(scope["path"]).refusal(refusal) if refusal else self._app)(scope, receive, send)

    def _allows_sender(self, headers: Headers) -> bool:
        """The server serves no web pages, so every request from a page is cross-origin."""
        if "origin" in headers:
            return headers["origin"] in self._origins or ANY_ORIGIN in self._origins
        return headers.get("sec-fetch-site", "none") == "none"

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        if not self._allows_sender(headers):
            message = (
                "This web page may not use the server. To let it in, start the server with --allow-origin."
            )
            return ApiError(message, 403, code="forbidden_origin")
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
