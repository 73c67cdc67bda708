"""Constrained decoding: making an answer follow a grammar, with llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.device.limits import resident_bytes, return_freed_memory
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.runtime.schema import BadSchema, check_schemas

# If any whitespace were allowed, a confused model could fill its whole answer with it.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With llguidance 1.9, making its tables takes about 900 bytes for each token, and a wide grammar 1 MiB.
_BYTES_PER_TOKEN = 900
_OPEN_GRAMMARS_BYTES, _GROWTH_BYTES = 12 << 20, 4 << 20


def grammar_bytes(vocab: int) -> int:
    """Returns what a memory budget sets aside for JSON output."""
    return _BYTES_PER_TOKEN * vocab + _OPEN_GRAMMARS_BYTES


class MemoryCap(NamedTuple):
    total: int
    kept_free: int  # The part that is set aside for things other than grammars.


class OutOfGrammarMemory(MoeEdgeError):
    """Other open answers hold the memory that this one needs."""


class Rule(NamedTuple):
    body: str  # Rules in llguidance's Lark, of which the first is `body`.
    after: int | None = None  # If this token is given, text is free, but a body must follow each use of it.


def json_rule(name: str, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """A lenient rule ignores keywords that cannot be enforced."""
    if not isinstance(schema, Mapping):
        raise BadSchema("it is not a JSON object")
    check_schemas([schema])
    options = _STYLE | {"lenient": lenient, "coerce_one_of": lenient}
    return f"{name}: %json {json.dumps({**schema, 'x-guidance': options})}\n"


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, size: int, ends: Sequence[int], memory_cap: MemoryCap | None
    ) -> None:
        self.library = import_extra("llguidance", "serve", "JSON output")
        self.size, self._memory_cap = size, memory_cap
        try:
            known = max(size, tokenizer.get_vocab_size())
            self.tokens = self.library.LLTokenizer(tokenizer.to_str(), known, list(ends) or None)
        except ValueError as error:
            message = f"llguidance cannot use this tokenizer ({error}). Ask for plain text."
            raise MoeEdgeError(message) from None
        return_freed_memory()

    def require_memory(self, *, new: bool) -> None:
        """A grammar grows as it is used, by an amount that cannot be known beforehand."""
        cap = self._memory_cap
        if cap and resident_bytes() + _GROWTH_BYTES + cap.kept_free * new > cap.total:
            raise OutOfGrammarMemory(
                "There is no room for this schema under --memory. Try again, or raise that."
            )

    def bytes_of(self, token: int) -> bytes:
        return bytes(self.tokens.decode_bytes([token]))


class Constraint:
    def __init__(self, vocabulary: Vocabulary, rule: Rule) -> None:
        self._vocabulary, self._rule = vocabulary, rule
        self._active = rule.after is None
        vocabulary.require_memory(new=True)
        grammar = f"start: GAP? body\nGAP: /\\n\\n?| /\n{rule.body}"
        self._matcher = vocabulary.library.LLMatcher(vocabulary.tokens, grammar, log_level=0)
        self._check()

    def allowed(self) -> NDArray[np.intp] | None:
        if not self._active:
            return None
        self._vocabulary.require_memory(new=False)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, self._vocabulary.size)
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
            raise BadSchema(self._matcher.get_error().partition("\n")[0])
