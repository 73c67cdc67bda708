"""A loaded model: what `moeedge.load` returns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.backends import Backend
from moeedge.errors import MoeEdgeError
from moeedge.model.template import ChatTemplate, Message, check_unicode
from moeedge.model.text import TextSettings, encode_start
from moeedge.runtime.context import Context
from moeedge.runtime.generation import Generation
from moeedge.runtime.settings import Settings
from moeedge.runtime.streaming import TextStream


class Model:
    def __init__(self, backend: Backend, tokenizer: Tokenizer, text: TextSettings) -> None:
        self.backend = backend.description
        self.spec, self.context_length, self.tokenizer = backend.spec, backend.context, tokenizer
        self.context, self._text = Context(backend), text

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocab], from an empty cache."""
        return self.context.score(self._checked(token_ids, room=0))[0]

    def generate(
        self, prompt: str | Sequence[int], max_tokens: int = Settings.max_tokens, **settings: Any
    ) -> Generation:
        """Continues the text or the token ids. The keywords are the fields of `Settings`."""
        if isinstance(prompt, str):
            check_unicode(prompt)
            prompt = encode_start(self.tokenizer, prompt, self.context_length)
        tokens = self._checked(prompt, room=1)
        return self._start(tokens, Settings(max_tokens, **settings), after=tokens[-8:])

    def chat(
        self, messages: Sequence[Message], max_tokens: int = Settings.max_tokens, **settings: Any
    ) -> Generation:
        """Answers the messages. Whatever they share with the last call is not computed again."""
        tokens = self._checked(self._template.encode(messages, limit=self.context_length), room=1)
        return self._start(tokens, Settings(max_tokens, **settings), after=[])

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._text)

    def _start(self, tokens: list[int], settings: Settings, after: list[int]) -> Generation:
        stream = TextStream(self.tokenizer, settings.stops, after)
        return Generation(self.context, tokens, settings, stream, self._text.stop_tokens)

    def _checked(self, token_ids: Sequence[int], room: int) -> list[int]:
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
        if len(ids) + room > self.context_length:
            raise MoeEdgeError(
                f"The prompt does not fit in the context of {self.context_length:,} tokens. Shorten it, "
                f"or set a larger context: the model's own limit is {self.spec.max_positions:,}."
            )
        return list(ids.tolist())
