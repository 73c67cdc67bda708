"""What the replies of OpenAI's chat and completions routes have in common."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from moeedge.runtime.generation import Generation, Token
from moeedge.runtime.sampling import Logprobs
from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json, Reply, server_sent_event
from moeedge.serve.requests import ApiRequest

_DONE = b"data: [DONE]\n\n"


class ChoicesReply(Reply):
    """A streamed reply has many parts, each with the new tokens. Any other reply is a single part."""

    IGNORED = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"})
    NEUTRAL_VALUES: ClassVar = {
        "n": 1,
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "store": False,
        "modalities": ["text"],
    }
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, generation: Generation[Any], model: str, request: ApiRequest) -> None:
        self.generation = generation
        self.generations = [generation]
        self.stream = request.stream
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._tokens_sent = 0
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        return self.usage() | self.part(self.generation.take(), last=True)

    def events(self, last: bool) -> bytes:
        parts = [self.part(self.generation.take(), last=last), *[self.usage()] * (last and self._with_usage)]
        return b"".join(map(server_sent_event, parts)) + _DONE * last

    @classmethod
    def error_event(cls, error: ApiError) -> bytes:
        return super().error_event(error) + _DONE

    def part(self, tokens: Sequence[Token], *, last: bool) -> Json:
        logprobs = self.generation.logprobs[self._tokens_sent : self._tokens_sent + len(tokens)]
        self._tokens_sent += len(tokens)
        choice = {"index": 0, "logprobs": None} | self.choice(tokens, last)
        if self.generation.sampler.settings.logprobs is not None:
            choice["logprobs"] = self.logprobs(list(zip(tokens, logprobs, strict=True)))
        return self._envelope | {
            "choices": [choice | {"finish_reason": self.finish_reason() if last else None}]
        }

    def usage(self) -> Json:
        generation = self.generation
        prompt, completion = generation.prompt_tokens, generation.completion_tokens
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        details = {"prompt_tokens_details": {"cached_tokens": generation.timing.cached_tokens}}
        return self._envelope | {"choices": [], "usage": counts | details}

    def finish_reason(self) -> str:
        return "stop" if self.generation.stop_reason in ("end", "stop") else "length"

    def choice(self, tokens: Sequence[Any], last: bool) -> Json:
        raise NotImplementedError

    def logprobs(self, scored: Sequence[tuple[Token, Logprobs]]) -> Json:
        raise NotImplementedError
