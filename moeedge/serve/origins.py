"""The web pages that may use the server."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from moeedge.errors import MoeEdgeError

ANY_ORIGIN = "*"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origins(given: Iterable[str], api_key: str | None) -> set[str]:
    """Returns each origin as a browser writes it."""
    origins = {each if each == ANY_ORIGIN else _read_origin(each) for each in given}
    if ANY_ORIGIN in origins and not api_key:
        raise MoeEdgeError(
            "--allow-origin '*' lets in every web page that you visit, so it needs an API key. "
            "Set MOEEDGE_API_KEY, or name the page."
        )
    return origins


def with_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """It goes around the guard, because a preflight has no key, and a page must be able to read a refusal."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )


def _read_origin(text: str) -> str:
    if not (found := _ORIGIN.fullmatch(text.lower())):
        raise MoeEdgeError(
            f"'{text}' is not an origin. Give --allow-origin a page's scheme, host and port, with no path "
            "and no wildcard, such as http://localhost:3000."
        )
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"
