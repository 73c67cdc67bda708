"""The reply to /v1/completions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from moeedge.runtime.generation import Token
from moeedge.runtime.model import Model
from moeedge.runtime.sampling import Logprobs
from moeedge.serve.choices import ChoicesReply
from moeedge.serve.errors import unsupported
from moeedge.serve.reply import Json
from moeedge.serve.requests import CompletionRequest
from moeedge.serve.sampling import sampling_keywords

_DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class CompletionReply(ChoicesReply):
    REQUEST = CompletionRequest
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, model: Model, name: str, request: CompletionRequest) -> None:
        prompt: Any = request.prompt
        if isinstance(prompt, list) and not all(isinstance(each, int) for each in prompt):
            if len(prompt) > 1:
                raise unsupported(
                    "prompt", "Send one prompt in each request. Concurrent requests are batched."
                )
            prompt = prompt[0]
        limit = _DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens
        self._tokenizer = model.tokenizer
        self._offset = len(prompt) if isinstance(prompt, str) else 0
        generation = model.generate(
            prompt, limit, logprobs=request.logprobs, **sampling_keywords(model, **request.sampling())
        )
        super().__init__(generation, name, request)

    def choice(self, tokens: Sequence[Token], last: bool) -> Json:
        return {"text": "".join(token.text for token in tokens)}

    def logprobs(self, scored: Sequence[tuple[Token, Logprobs]]) -> Json:
        *offsets, self._offset = accumulate((len(token.text) for token, _ in scored), initial=self._offset)
        return {
            "tokens": [self._decode(token.id) for token, _ in scored],
            "token_logprobs": [each.chosen for _, each in scored],
            "top_logprobs": [
                {self._decode(id): x for id, x in reversed(each.likeliest.items())} for _, each in scored
            ],
            "text_offset": offsets,
        }

    def _decode(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))
