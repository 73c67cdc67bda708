"""Turning tokens into text as they come, in whole characters and without any stop string."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class StopStrings:
    """Passes text on up to the first stop string, and holds back any ending that could grow into one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self.held = ""
        self._stops = stops
        self._longest = max(map(len, stops), default=0)

    def add(self, text: str) -> str:
        if self.found is not None:
            return ""
        text = self.held + text
        if matches := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.found = min(matches)
            self.held = ""
            return text[:end]
        starts = range(max(0, len(text) - self._longest), len(text))
        end = next((at for at in starts if any(x.startswith(text[at:]) for x in self._stops)), len(text))
        self.held = text[end:]
        return text[:end]

    def occurs_with(self, text: str) -> bool:
        return any(stop in self.held + text for stop in self._stops)

    def flush(self) -> str:
        text = self.held
        self.held = ""
        return text


class TextStream:
    """Its pieces add up to exactly what the tokenizer decodes from all of the answer's tokens.

    A token is decoded once its text can no longer change. That is not so inside a character, nor inside a run
    of byte-fallback tokens, which all become replacement characters if any of them is not valid UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, after: Iterable[int]) -> None:
        """`after` is the earlier tokens. They matter because some tokenizers drop a text's first space."""
        self._tokenizer = tokenizer
        self._started = any(map(self._is_text, after))
        # A plain token stands for whatever came before, whose own bytes may end inside a character.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._undecoded: list[int] = []
        self.held = ""  # The text that the undecoded tokens have so far.

    @property
    def holding(self) -> bool:
        return bool(self._undecoded)

    def add(self, token: int) -> str:
        if not self._is_text(token):
            return ""
        self._undecoded.append(token)
        self.held = self._decode()
        if self.held.endswith("\ufffd") or _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""):
            return ""
        return self.flush()

    def flush(self) -> str:
        """Returns what was held back. An unfinished character becomes a replacement character."""
        self._started = self._started or self.holding
        text = self.held
        self.held = ""
        self._undecoded = []
        return text

    def _decode(self) -> str:
        before = self._anchor if self._started else []
        start = len(self._tokenizer.decode(before))
        return str(self._tokenizer.decode(before + self._undecoded)[start:])

    def _is_text(self, token: int) -> bool:
        """Decoding skips control tokens, and ids that the tokenizer does not have."""
        decode = self._tokenizer.decode
        known = self._tokenizer.id_to_token(token) is not None
        return known and decode([token]) == decode([token], skip_special_tokens=False)
