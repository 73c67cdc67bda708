"""A loaded model: what `moeedge.load` returns."""

from __future__ import annotations

import gc
import threading
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.backends import Backend
from moeedge.chat.answer import Answer
from moeedge.chat.constraints import GrammarConstraint, MemoryCap, Vocabulary
from moeedge.chat.grammars import Grammars, json_grammar
from moeedge.chat.options import ChatOptions
from moeedge.chat.prompt import PromptMaker
from moeedge.chat.schema import as_schema
from moeedge.chat.steering import ChatParts
from moeedge.errors import MoeEdgeError, TooLong
from moeedge.model.template import Message, check_unicode
from moeedge.model.text import TextSettings, encode_start
from moeedge.runtime.generation import Generation, Token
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
        self, prompt: str | Sequence[int], max_tokens: int = Settings.max_tokens, **keywords: Any
    ) -> Generation[Token]:
        """Continues the text or the token ids. The keywords are the fields of `Settings`."""
        [given] = _sort_keywords(keywords, Settings)
        settings = Settings(max_tokens, **given)
        tokens = self._checked(self.encode(prompt), new_tokens=1)
        sampler = Sampler(settings, tokens, self.spec.vocab)
        if settings.json_schema is not None:
            grammar = json_grammar(as_schema(settings.json_schema))
            sampler.constraint = GrammarConstraint(self.vocabulary, grammar)
        stream = TextStream(self.tokenizer, after=reversed(tokens))
        generation = Generation[Token](self.scheduler, tokens, sampler, stream, self.prompts.stop_tokens)
        self.scheduler.add(generation)
        return generation

    def chat(self, messages: Sequence[Message], max_tokens: int | None = None, **keywords: Any) -> Answer:
        """Answers the messages. The keywords are the fields of `Settings` and `ChatOptions`.

        What the messages share with an earlier call is not computed again. By default an answer may have
        1,024 tokens, or fill the context if the model reasons.
        """
        given, options = _sort_keywords(keywords, Settings, ChatOptions)
        settings = Settings(Settings.max_tokens if max_tokens is None else max_tokens, **given)
        schema = None if settings.json_schema is None else as_schema(settings.json_schema)
        prompt = self.prompts.make(messages, ChatOptions(**options), schema, self.context_length)
        self._checked(prompt.tokens, new_tokens=1)
        if max_tokens is None and prompt.may_reason:
            settings = replace(settings, max_tokens=self.context_length)
        parts = ChatParts(self.tokenizer, self.prompts, self._grammars, lambda: self.vocabulary)
        answer = Answer(self.scheduler, parts, prompt, Sampler(settings, prompt.tokens, self.spec.vocab))
        self.scheduler.add(answer)
        return answer

    def encode(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        check_unicode(prompt)
        return encode_start(self.tokenizer, prompt, self.context_length)

    @cached_property
    def prompts(self) -> PromptMaker:
        return PromptMaker(self.tokenizer, self.text)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.prompts.format, self.tokenizer)

    @property
    def vocabulary(self) -> Vocabulary:
        with self._making_vocabulary:  # Two at once would take twice what a budget has set aside.
            self._vocabulary = self._vocabulary or Vocabulary(
                self.tokenizer, self.spec.vocab, self.prompts.stop_tokens, self._memory_cap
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


def _sort_keywords(keywords: Mapping[str, Any], *kinds: Any) -> list[dict[str, Any]]:
    """Returns the keywords that belong to each dataclass."""
    names = [[field.name for field in fields(kind)] for kind in kinds]
    known = [name for own in names for name in own]
    if unknown := keywords.keys() - known:
        raise MoeEdgeError(f"There is no setting '{min(unknown)}'. Choose from: {', '.join(known)}.")
    return [{name: keywords[name] for name in own if name in keywords} for own in names]
