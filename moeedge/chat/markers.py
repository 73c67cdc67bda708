"""Finding markers, such as the end of reasoning, in text that arrives in pieces."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

_FIRST_SURROGATE = 0xD800
_SURROGATES = re.compile("[\ud800-\udfff]")


class MarkerTokens:
    """A special token is a marker only as a token, and not when the model spells it out.

    So in the text it stands as a lone surrogate, which no tokenizer can decode to.
    """

    def __init__(self, special_tokens: Mapping[int, str], markers: Collection[str]) -> None:
        used = [token for token, text in special_tokens.items() if any(text in each for each in markers)]
        self.stand_ins = {token: chr(code) for code, token in enumerate(used, _FIRST_SURROGATE)}
        self._spellings = {ord(self.stand_ins[token]): special_tokens[token] for token in used}

    def with_stand_ins(self, marker: str) -> str:
        for code, spelling in self._spellings.items():
            marker = marker.replace(spelling, chr(code))
        return marker

    def spelled_out(self, text: str) -> str:
        return text.translate(self._spellings)


def without_stand_ins(text: str) -> str:
    return _SURROGATES.sub("", text)


class MarkerSearch:
    def __init__(self, markers: Collection[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._prefixes = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)

    def partition(self, text: str) -> tuple[str, str, str]:
        """Splits the text at its first marker. With none, the last part is what could grow into one."""
        if found := self._pattern.search(text):
            return text[: found.start()], found[0], text[found.end() :]
        for at in range(max(0, len(text) - self._longest), len(text)):
            if text[at:] in self._prefixes:
                return text[:at], "", text[at:]
        return text, "", ""
