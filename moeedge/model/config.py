"""A checkpoint's config.json, read strictly."""

from __future__ import annotations

from typing import Any, NoReturn

import msgspec

from moeedge.errors import MoeEdgeError
from moeedge.model.config_keys import NEUTRAL_VALUES

_REQUIRED: Any = object()


class Config:
    def __init__(self, values: dict[str, Any], where: str = "config.json") -> None:
        self._values = values
        self._where = where
        self._read: set[str] = set()
        self._sections: dict[str, Config] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Returns the key's value, converted to `kind`. A null counts as a missing key."""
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
        """Refuses any value that moeedge does not implement."""
        self._read.add(key)
        if self._values.get(key) not in (None, *supported):
            self.refuse(key, "moeedge implements only " + " or ".join(map(repr, supported)))

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def section(self, key: str) -> Config:
        made = Config(self.get(key, dict[str, Any], {}), f"'{key}' in {self._where}")
        return self._sections.setdefault(key, made)

    def is_null(self, key: str) -> bool:
        """transformers gives some keys one default if they are absent, and another if they are null."""
        return self._values.get(key, ...) is None

    def used(self) -> dict[str, Any]:
        """Returns the values that have been read. No other value affects the model."""
        given = {key: self._values[key] for key in sorted(self._read & self._values.keys())}
        return given | {key: section.used() for key, section in self._sections.items() if section}

    def unread(self) -> list[str]:
        return [key for key, value in self._values.items() if value and key not in self._read]

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise MoeEdgeError(
            f"{self._where} sets {key} = {self._values[key]!r:.80}, which is not supported: {reason}. "
            "Remove the key if the model does not need it, or choose another model."
        )

    def refuse_unread(self) -> None:
        """Refuses an unread key that is known to change the arithmetic.

        Other unread keys are ignored, as in transformers, because tools leave their own keys in a config.
        """
        for key, neutral in NEUTRAL_VALUES.items():
            if key not in self._read and self._values.get(key) not in (None, *neutral):
                self.refuse(key, "this family has no such setting in moeedge, and it changes the arithmetic")
