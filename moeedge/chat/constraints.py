"""Constrained decoding: limiting the next token to what a grammar allows, or to a given one."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.chat.grammars import control_tokens
from moeedge.chat.schema import BadSchema
from moeedge.device.limits import resident_bytes, return_freed_memory
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.runtime.sampling import Constraint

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


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, size: int, ends: Sequence[int], memory_cap: MemoryCap | None
    ) -> None:
        self.library = import_extra("llguidance", "serve", "JSON output")
        self.size = size
        self._memory_cap = memory_cap
        try:
            known = max(size, tokenizer.get_vocab_size())
            self.tokens = self.library.LLTokenizer(tokenizer.to_str(), known, list(ends) or None)
        except ValueError as error:
            message = f"llguidance cannot use this tokenizer ({error}). Ask for plain text."
            raise MoeEdgeError(message) from None
        # llguidance never takes tokens such as Qwen's <think> as text, but a string may hold them.
        added = tokenizer.get_added_tokens_decoder()
        tags = {id: text for text, id in control_tokens(tokenizer).items() if not added[id].special}
        self.tag_spellings = {
            id: self.spell(text) for id, text in tags.items() if id < size and id not in ends
        }
        return_freed_memory()

    def spell(self, text: str) -> list[int]:
        """Returns ordinary tokens for exactly this text, with no space before it."""
        return list(self.tokens.greedy_tokenize(text))

    def require_memory(self, *, new: bool) -> None:
        """A grammar grows as it is used, by an amount that cannot be known beforehand."""
        cap = self._memory_cap
        if cap and resident_bytes() + _GROWTH_BYTES + cap.kept_free * new > cap.total:
            raise OutOfGrammarMemory(
                "There is no room for this schema under --memory. Try again, or raise that."
            )

    def bytes_of(self, token: int) -> bytes:
        return bytes(self.tokens.decode_bytes([token]))


class ForcedTokens:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)

    @property
    def finished(self) -> bool:
        return not self._tokens

    def allowed(self) -> NDArray[np.intp]:
        return np.array(self._tokens[:1])

    def accept(self, token: int) -> None:
        del self._tokens[0]

    def forced(self) -> Sequence[int]:
        return self._tokens


class GrammarConstraint:
    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        vocabulary.require_memory(new=True)
        self._matcher = vocabulary.library.LLMatcher(vocabulary.tokens, grammar, log_level=0)
        self._check()

    @property
    def finished(self) -> bool:
        return bool(self._matcher.is_stopped())

    def allowed(self) -> NDArray[np.intp]:
        self._vocabulary.require_memory(new=False)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, self._vocabulary.size)
        self._check()
        allowed = mask != 0
        for token, spelling in self._vocabulary.tag_spellings.items():
            if allowed[spelling[0]] and self._allows(spelling):
                allowed[token] = True
        return np.flatnonzero(allowed)

    def accept(self, token: int) -> None:
        if self.finished:  # Only a stop token can have come, and `ignore_eos` goes on after it.
            return
        spelling = self._vocabulary.tag_spellings.get(token)
        self._matcher.consume_tokens(spelling if spelling and not self._allows([token]) else [token])
        self._check()

    def forced(self) -> Sequence[int]:
        # This call changes the matcher, which may then refuse a forced control token. So it gets a copy.
        text = b"" if self.finished else self._matcher.deep_copy().compute_ff_bytes()
        text = text.partition(b"\xff")[0]  # That byte starts the name of a control token.
        return list(self._vocabulary.tokens.tokenize_bytes(text)) if text else []

    def copy(self) -> GrammarConstraint:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def accept_text(self, text: str) -> bool:
        """Takes text that was written before the grammar began. Returns False if it does not fit."""
        tokens = self._vocabulary.spell(text)
        if not self._allows(tokens):
            return False
        self._matcher.consume_tokens(tokens)
        return True

    def _allows(self, tokens: list[int]) -> bool:
        return not tokens or self._matcher.validate_tokens(tokens) == len(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise BadSchema(self._matcher.get_error().partition("\n")[0])


class OptionalConstraint:
    """Gives way if its grammar fails or runs out of memory, for an answer that was promised none."""

    def __init__(self, constraint: Constraint, vocab: int) -> None:
        self._constraint: Constraint | None = constraint
        self._vocab = vocab

    @property
    def finished(self) -> bool:
        return self._constraint is None or self._constraint.finished

    def allowed(self) -> NDArray[np.intp]:
        try:
            if self._constraint:
                return self._constraint.allowed()
        except MoeEdgeError:
            self._constraint = None
        return np.arange(self._vocab)

    def accept(self, token: int) -> None:
        try:
            if self._constraint:
                self._constraint.accept(token)
        except MoeEdgeError:
            self._constraint = None

    def forced(self) -> Sequence[int]:
        return self._constraint.forced() if self._constraint else []
