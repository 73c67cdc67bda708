"""Turning tokens into text as they come, in whole characters and short of any stop string."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def safe_length(text: str, markers: Collection[str]) -> int:
    """Of the text before any end of it that could grow into a marker."""
    first = max(0, len(text) - max(map(len, markers), default=0))
    starts = (at for at in range(first, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return next(starts, len(text))


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], after: Sequence[int]) -> None:
        """Some tokenizers space a token by what it comes `after`."""
        self._tokenizer, self._stops = tokenizer, stops
        self._decoder = DecodeStream(list(after), skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    @property
    def holding(self) -> bool:
        return bool(self._held or self._undecoded)

    def add(self, token: int) -> str:
        piece = self._decoder.step(self._tokenizer, token)
        if piece is None:
            self._undecoded.append(token)
            return ""
        self._undecoded.clear()
        text = self._held + piece
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. A character whose last bytes never came is left out."""
        return self._held + str(self._tokenizer.decode(self._undecoded)).rstrip("\ufffd")
