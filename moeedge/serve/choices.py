"""What the replies of OpenAI's chat and completions routes have in common: choices, usage and timings."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from moeedge.runtime.generation import Generation
from moeedge.runtime.sampling import Logprobs
from moeedge.serve import fields
from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json, Reply, server_sent_event

_DONE = b"data: [DONE]\n\n"


class Choice(ABC):
    """One generation of a reply. Streamed, it has many parts, each with the new tokens, and else one."""

    def __init__(self, generation: Generation[Any]) -> None:
        self.generation = generation
        self._tokens_sent = 0
        self._finished = False

    def next_part(self) -> Json | None:
        """Returns None if there is nothing new."""
        generation = self.generation
        ended = generation.stop_reason not in (
            None,
            "closed",
        )  # First, or a token could come between the two.
        tokens = generation.take()
        if self._finished or not (tokens or ended):
            return None
        self._finished = ended
        scores = None
        if generation.sampler.settings.logprobs is not None:
            scores = generation.logprobs[self._tokens_sent : self._tokens_sent + len(tokens)]
        self._tokens_sent += len(tokens)
        return self._describe(tokens, scores) | {"finish_reason": self._finish_reason() if ended else None}

    @property
    def reasoning_tokens(self) -> int:
        return 0

    @abstractmethod
    def _describe(self, tokens: Sequence[Any], scores: Sequence[Logprobs] | None) -> Json: ...

    def _finish_reason(self) -> str:
        return "stop" if self.generation.stop_reason in ("end", "stop") else "length"


class ChoicesReply(Reply):
    IGNORED = fields.IGNORED
    NEUTRAL_VALUES = fields.NEUTRAL_VALUES
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, name: str, request: fields.ChoicesRequest, choices: Iterable[Choice]) -> None:
        """`choices` starts each as it yields it. Those of one prompt come together."""
        self._choices: list[Choice] = []
        try:
            for choice in choices:
                self._choices.append(choice)
        except BaseException:
            for choice in self._choices:
                choice.generation.close()
            raise
        self.generations = [choice.generation for choice in self._choices]
        self.stream = request.stream
        self._choices_per_prompt = request.choices_per_prompt
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._streams_timings = request.timings_per_token
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": name,
        }

    def whole(self) -> Json:
        return self._envelope | {"choices": self._next_parts(), "usage": self._usage()} | self._timings()

    def events(self, last: bool) -> bytes:
        chunks: list[Json] = []
        for part in self._next_parts():
            timings = self._timings() if self._streams_timings or part["finish_reason"] else {}
            chunks.append({"choices": [part]} | timings)
        if last and self._streams_usage:
            chunks.append({"choices": [], "usage": self._usage()} | self._timings())
        return b"".join(server_sent_event(self._envelope | chunk) for chunk in chunks) + _DONE * last

    def error_event(self, error: ApiError) -> bytes:
        return super().error_event(error) + _DONE

    def _next_parts(self) -> list[Json]:
        parts = (choice.next_part() for choice in self._choices)
        return [{"index": index} | part for index, part in enumerate(parts) if part]

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.generations[:: self._choices_per_prompt]
        prompt = sum(each.prompt_tokens for each in firsts)
        completion = sum(each.completion_tokens for each in self.generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.timing.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(x.reasoning_tokens for x in self._choices)},
        }

    def _timings(self) -> Json:
        """llama.cpp's figures describe one sequence, so a reply with several choices has none."""
        if len(self.generations) > 1:
            return {}
        [generation] = self.generations
        timing = generation.timing
        prompt = _speed("prompt", timing.prefill_tokens, timing.prefill_seconds)
        # The first token comes with the prompt's pass, so it is counted, but it has no part in the speed.
        predicted = _speed("predicted", timing.decode_tokens, timing.decode_seconds)
        predicted["predicted_n"] = generation.completion_tokens
        return {"timings": {"cache_n": timing.cached_tokens} | prompt | predicted}


def _speed(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
