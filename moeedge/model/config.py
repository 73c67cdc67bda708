"""A checkpoint's config.json, read strictly."""

from __future__ import annotations

import re
from typing import Any, NoReturn

import msgspec

from moeedge.errors import MoeEdgeError

# Fine-tuning tools leave keys of their own in configs, so not every unread key can be an error.
# One whose name speaks of the arithmetic is.
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|norm|scal|multiplier|rout|expert|moe|top_?k|scor|gat(e|ing)|window|bias|"
    r"activation|_act\b|clip|clamp|cap(ping)?\b|sink|shared|layer_types|attention|attn|group"
)
_TRAINING_OR_TOOLING = re.compile(r"dropout|loss|output_|jitter|implementation|^top_k$|num_beam_groups")
_REQUIRED: Any = object()


class Config:
    def __init__(self, values: dict[str, Any], where: str = "config.json") -> None:
        self._values, self._where = values, where
        self._read: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The value as `kind`. Null counts as absent."""
        self._read.add(key)
        value = self._values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise MoeEdgeError(f"{self._where} has no '{key}'. Download the model again.")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            self.refuse(key, str(error))

    def expect(self, key: str, *supported: object) -> None:
        """Refuse any value that moeedge does not implement."""
        self._read.add(key)
        if self._values.get(key) not in (None, *supported):
            self.refuse(key, "moeedge implements only " + " or ".join(map(repr, supported)))

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def section(self, key: str) -> Config:
        return Config(self.get(key, dict[str, Any], {}), f"'{key}' in {self._where}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise MoeEdgeError(
            f"{self._where} sets {key} = {self._values[key]!r:.80}, which is not supported: {reason}. "
            "Choose a model without that setting."
        )

    def refuse_unread(self) -> None:
        for key, value in self._values.items():
            unread = value and key not in self._read
            if unread and _ARITHMETIC.search(key) and not _TRAINING_OR_TOOLING.search(key):
                self.refuse(key, "moeedge does not know this setting, and it may change the arithmetic")
