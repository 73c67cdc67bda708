"""One answer, token by token."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, NamedTuple

from moeedge.runtime.context import Context
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.settings import Settings
from moeedge.runtime.streaming import TextStream

StopReason = Literal["end", "stop", "max_tokens", "context"]


class Token(NamedTuple):
    id: int
    text: str  # May be empty: a character is given with the token that completes it.


@dataclass
class Timing:
    """Time spent on the model and on sampling, without whatever the caller does between tokens."""

    cached_tokens: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0


class Generation(Iterator[Token]):
    """An iterator of tokens. Once it ends, `stop_reason` says why."""

    def __init__(
        self,
        context: Context,
        prompt: list[int],
        settings: Settings,
        stream: TextStream,
        ends: Collection[int],
    ) -> None:
        self.stop_reason: StopReason | None = None
        self.timing = Timing()
        self._context, self._tokens, self._settings, self._stream = context, list(prompt), settings, stream
        self._prompt_length, self._ends = len(prompt), () if settings.ignore_eos else ends
        self._sampler = Sampler(settings, prompt, context.backend.spec.vocab)
        self._waiting: Token | None = None

    def __next__(self) -> Token:
        token, self._waiting = self._waiting or self._step(), None
        if token is None:
            raise StopIteration
        # Text that is held back must go out with this token if it proves to be the last.
        if self._stream.holding:
            self._waiting = self._step()
            if self._waiting is None:
                return Token(token.id, token.text + self._stream.flush())
        return token

    @property
    def bytes_per_token(self) -> int:
        """What decoding read from memory for each token, on average."""
        return self._context.backend.bytes_per_token((self._prompt_length + len(self._tokens)) // 2)

    def _step(self) -> Token | None:
        self.stop_reason = self.stop_reason or self._limit_reached()
        if self.stop_reason:
            return None
        started, timing = perf_counter(), self.timing
        token, cached = self._context.next_token(self._tokens, self._sampler)
        if len(self._tokens) == self._prompt_length:
            timing.cached_tokens, timing.prefill_tokens = cached, len(self._tokens) - cached
            timing.prefill_seconds = perf_counter() - started
        else:
            timing.decode_tokens += 1
            timing.decode_seconds += perf_counter() - started
        if token in self._ends:
            self.stop_reason = "end"
            return None
        self._tokens.append(token)
        return Token(token, self._stream.add(token))

    def _limit_reached(self) -> StopReason | None:
        if self._stream.stopped:
            return "stop"
        if len(self._tokens) - self._prompt_length >= self._settings.max_tokens:
            return "max_tokens"
        return "context" if len(self._tokens) >= self._context.backend.context else None
