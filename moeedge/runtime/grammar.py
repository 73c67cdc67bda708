"""Holding an answer to a grammar, through llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError, import_extra

# Free whitespace would let a model that is lost fill its answer with it.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rule(NamedTuple):
    body: str  # Rules in llguidance's Lark, of which the first is `body`.
    after: int | None = None  # With this, text is free but for a body after each such token.


def json_rule(name: str, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """A lenient one passes over keywords that cannot be enforced."""
    options = _STYLE | {"lenient": lenient, "coerce_one_of": lenient}
    return f"{name}: %json {json.dumps({**schema, 'x-guidance': options})}\n"


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> None:
        self.library = import_extra("llguidance", "serve", "JSON output")
        self.size = size
        try:
            known = max(size, tokenizer.get_vocab_size())
            self.tokens = self.library.LLTokenizer(tokenizer.to_str(), known, list(ends) or None)
        except ValueError as error:
            raise MoeEdgeError(
                f"llguidance cannot use this tokenizer ({error}). Ask for plain text."
            ) from None

    def bytes_of(self, token: int) -> bytes:
        return bytes(self.tokens.decode_bytes([token]))


class Constraint:
    def __init__(self, vocabulary: Vocabulary, rule: Rule) -> None:
        self._rule, self._size, self._active = rule, vocabulary.size, rule.after is None
        grammar = f"start: GAP? body\nGAP: /\\n\\n?| /\n{rule.body}"
        self._matcher = vocabulary.library.LLMatcher(vocabulary.tokens, grammar, log_level=0)
        self._check()

    def allowed(self) -> NDArray[np.intp] | None:
        if not self._active:
            return None
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, self._size)
        self._check()
        return np.flatnonzero(mask != 0)

    def note(self, token: int) -> None:
        if not self._active:
            self._active = token == self._rule.after
            return
        self._matcher.consume_token(token)
        self._check()
        if self._rule.after is not None and self._matcher.is_stopped():
            self._matcher.reset()
            self._active = False

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise MoeEdgeError(f"This JSON schema cannot be enforced: {reason:.300}. Simplify it.")
