"""Parses a request's body. A field that its route does not know is refused, with an error that names it."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from typing import Any

import msgspec
from msgspec import Struct

from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.reply import Reply

MAX_MESSAGES = 4096
MAX_VALUES = 100_000
# Escaped backslashes and whole pairs are matched too, so that no part of one is taken for a lone half.
_ESCAPES = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


class Strict(Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    pass


def replace_lone_surrogates(text: bytes) -> bytes:
    """Takes JSON text. JavaScript can leave half of a surrogate pair where it cuts a string."""
    repaired = None
    for escape in _ESCAPES.finditer(text):
        if escape["lone"]:
            repaired = repaired or bytearray(text)
            repaired[escape.start() : escape.end()] = rb"\ufffd"
    return bytes(repaired) if repaired else text


def parse_request(body: bytes, route: type[Reply], context: int) -> Struct:
    # A parsed JSON value takes far more memory than its text, so values are counted before parsing.
    # The context is added to the limit because a prompt of token ids has one value for each token.
    if sum(map(body.count, b",[{")) > (limit := MAX_VALUES + context):
        raise ApiError(
            f"The body has over {limit:,} commas and brackets. Send less.", code="body_too_complex"
        )
    try:
        fields = msgspec.json.decode(
            replace_lone_surrogates(body.removeprefix(BOM_UTF8)), type=dict[str, Any]
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"The body is not a JSON object in UTF-8: {error}.", code="invalid_json") from None
    given = {name: value for name, value in fields.items() if value is not None and name not in route.IGNORED}
    for name in sorted(given.keys() - set(route.REQUEST.__struct_encode_fields__)):
        if name not in route.NEUTRAL_VALUES:
            raise unsupported(name[:100])
        if given.pop(name) != (neutral := route.NEUTRAL_VALUES[name]):
            raise unsupported(name, f"Leave it out, or set it to {msgspec.json.encode(neutral).decode()}.")
    try:
        return msgspec.convert(given, route.REQUEST, str_keys=True)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(.*)`", str(error)) or re.search("field `(.*)`", str(error))
        raise ApiError(
            f"The request is not valid: {error!s:.300}.", param=field[1][:100] if field else None
        ) from None
