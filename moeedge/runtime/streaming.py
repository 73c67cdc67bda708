"""Turning tokens into text as they come, in whole characters and without any stop string."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def safe_length(text: str, markers: Collection[str]) -> int:
    """Returns the length of the text, without any ending that could grow into a marker."""
    first = max(0, len(text) - max(map(len, markers), default=0))
    starts = (at for at in range(first, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return next(starts, len(text))


class TextStream:
    """Its pieces add up to exactly what the tokenizer decodes from all of the answer's tokens.

    A token is decoded once its text can no longer change. That is not so inside a character, nor inside a run
    of byte-fallback tokens, which all become replacement characters if any of them is not valid UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], after: Iterable[int]) -> None:
        """`after` is the earlier tokens. They matter because some tokenizers drop a text's first space."""
        self._tokenizer, self._stops = tokenizer, stops
        self._started = any(map(self._is_text, after))
        # A plain token stands for whatever came before, whose own bytes may end inside a character.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    @property
    def holding(self) -> bool:
        return bool(self._held or self._undecoded)

    def add(self, token: int) -> str:
        if not self._is_text(token):
            return ""
        self._undecoded.append(token)
        text = self._held + self._decode()
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            self._held, self._undecoded = "", []
            return text[: min(found)]
        if text.endswith("\ufffd") or _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""):
            return ""
        safe = safe_length(text, self._stops)
        self._started = True
        self._held, self._undecoded = text[safe:], []
        return text[:safe]

    def flush(self) -> str:
        """Returns what was held back. An unfinished character becomes a replacement character."""
        return self._held + self._decode()

    def _decode(self) -> str:
        before = self._anchor if self._started else []
        return str(self._tokenizer.decode(before + self._undecoded)[len(self._tokenizer.decode(before)) :])

    def _is_text(self, token: int) -> bool:
        """Decoding skips control tokens, and ids that the tokenizer does not have."""
        decode = self._tokenizer.decode
        known = self._tokenizer.id_to_token(token) is not None
        return known and decode([token]) == decode([token], skip_special_tokens=False)
