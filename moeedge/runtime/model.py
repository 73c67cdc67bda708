"""A loaded model: what `moeedge.load` returns."""

from __future__ import annotations

import gc
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.backends import Backend
from moeedge.errors import MoeEdgeError, TooLong
from moeedge.model.template import ChatTemplate, Message, check_unicode
from moeedge.model.text import TextSettings, encode_start
from moeedge.runtime.generation import Generation
from moeedge.runtime.grammar import Constraint, MemoryCap, Rule, Vocabulary, json_rule
from moeedge.runtime.request import Scoring
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.scheduler import Scheduler
from moeedge.runtime.settings import Settings
from moeedge.runtime.streaming import TextStream


class Model:
    """A model on a back end. Its methods may be called from several threads at once."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        text: TextSettings,
        sequences: int | None = None,
        memory_cap: MemoryCap | None = None,
    ) -> None:
        self.backend = backend.description
        self.spec = backend.spec
        self.context_length = backend.context
        self.tokenizer = tokenizer
        self.text = text
        self.scheduler = Scheduler(backend, sequences)
        self._memory_cap = memory_cap
        self._vocabulary: Vocabulary | None = None
        self._making_vocabulary = threading.Lock()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory and threads now. Any later use raises, also of an answer that is open."""
        self.scheduler.close()
        gc.collect()

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns [tokens, vocab], computed from an empty KV cache."""
        return self.score(token_ids).logits

    def score(self, token_ids: Sequence[int], first: int = 0) -> Scoring:
        """Computes the logits and routes of the tokens from `first` on. Earlier ones may be cached."""
        scoring = Scoring(self._checked(token_ids, new_tokens=0), first, self.spec.vocab)
        self.scheduler.add(scoring)
        self.scheduler.run_until(scoring, lambda: scoring.done)
        if scoring.error:
            raise scoring.error
        return scoring

    def generate(
        self, prompt: str | Sequence[int], max_tokens: int = Settings.max_tokens, **settings: Any
    ) -> Generation:
        """Continues the text or the token ids. The keywords are the fields of `Settings`."""
        return self.start(self.encode(prompt), Settings.named(max_tokens, settings), continuing=True)

    def chat(
        self, messages: Sequence[Message], max_tokens: int = Settings.max_tokens, **settings: Any
    ) -> Generation:
        """Answers the messages. Whatever they share with the last call is not computed again."""
        return self.start(
            self.template.encode(messages, self.context_length), Settings.named(max_tokens, settings)
        )

    def encode(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        check_unicode(prompt)
        return encode_start(self.tokenizer, prompt, self.context_length)

    def start(
        self, prompt: Sequence[int], settings: Settings, rule: Rule | None = None, *, continuing: bool = False
    ) -> Generation:
        """`continuing` says that the answer's text follows on from the prompt's."""
        tokens = self._checked(prompt, new_tokens=1)
        if settings.json_schema is not None:
            rule = Rule(json_rule("body", settings.json_schema))
        sampler = Sampler(settings, tokens, self.spec.vocab, rule and Constraint(self.vocabulary, rule))
        stream = TextStream(self.tokenizer, settings.stops, reversed(tokens) if continuing else [])
        generation = Generation(self.scheduler, tokens, sampler, stream, self.text.stop_tokens)
        self.scheduler.add(generation)
        return generation

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.text)

    @property
    def vocabulary(self) -> Vocabulary:
        with self._making_vocabulary:  # Two at once would take twice what a budget has set aside.
            self._vocabulary = self._vocabulary or Vocabulary(
                self.tokenizer, self.spec.vocab, self.text.stop_tokens, self._memory_cap
            )
            return self._vocabulary

    def _checked(self, token_ids: Sequence[int], new_tokens: int) -> list[int]:
        try:
            ids = np.asarray(token_ids)
        except ValueError:  # Lists of unequal lengths, which the check below then refuses.
            ids = np.array(token_ids, object)
        if not ids.size:
            raise MoeEdgeError("The prompt is empty. Give at least one token.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.spec.vocab:
            raise MoeEdgeError(
                f"Token ids must be a flat list of whole numbers from 0 to {self.spec.vocab - 1}."
            )
        if len(ids) + new_tokens > self.context_length:
            raise TooLong(
                f"The prompt does not fit in the context of {self.context_length:,} tokens. Shorten it, "
                f"or set a larger context: the model's own limit is {self.spec.max_positions:,}."
            )
        return list(ids.tolist())
