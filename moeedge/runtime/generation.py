"""One answer, token by token."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, NamedTuple

from moeedge.backends.experts.pool import Traffic
from moeedge.runtime.context import Context
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.streaming import TextStream

StopReason = Literal["end", "stop", "max_tokens", "context", "closed"]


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


class Paging(NamedTuple):
    hit_rate: float
    fetched_per_token: float  # In bytes.


class Generation(Iterator[Token]):
    """An iterator of tokens. Once it ends, `stop_reason` says why."""

    def __init__(
        self,
        context: Context,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        ends: Collection[int],
        advance: Callable[[Generation], None] | None = None,
    ) -> None:
        """`advance` brings its next token nearer, if that is not for it to do alone."""
        self.tokens, self.prompt_tokens, self.sampler = list(prompt), len(prompt), sampler
        self.timing, self.logprobs = Timing(), sampler.logprobs
        self.error: BaseException | None = None
        self._context, self._stream, self._advance = context, stream, advance or Generation._step_alone
        self._ends = () if sampler.settings.ignore_eos else ends
        self._ready, self._held = deque[Token](), list[Token]()
        self._traffic: list[Traffic] = []  # After its first token, and after its latest.
        self.stop_reason = self._limit_reached()

    def __next__(self) -> Token:
        while not self.has_news:
            self.step()
        if self._ready:
            return self._ready.popleft()
        raise self.error or StopIteration

    def __aiter__(self) -> Generation:
        return self

    async def __anext__(self) -> Token:
        """The model runs on another thread, so the event loop goes on meanwhile."""
        import asyncio  # Only a caller that has already imported it gets here.

        token = await asyncio.to_thread(next, self, None)
        if token is None:
            raise StopAsyncIteration
        return token

    @property
    def completion_tokens(self) -> int:
        """So far. A stop token that ended the answer counts, as it does for OpenAI."""
        return len(self.tokens) - self.prompt_tokens + (self.stop_reason == "end")

    def close(self) -> None:
        """Ends it now, which frees its place in a batch."""
        self.stop_reason = self.stop_reason or "closed"

    def step(self) -> None:
        """Runs the model once. `next` may take several steps, as text is held back inside a character."""
        self._advance(self)

    def take(self) -> list[Token]:
        """The tokens that are ready, without running the model."""
        return [self._ready.popleft() for _ in range(len(self._ready))]

    @property
    def has_news(self) -> bool:
        return self.stop_reason is not None or bool(self._ready)

    @property
    def bytes_per_token(self) -> int:
        """What decoding read from memory for each token, on average."""
        return self._context.backend.bytes_per_token((self.prompt_tokens + len(self.tokens)) // 2)

    @property
    def paging(self) -> Paging | None:
        """How the expert cache did while this was decoding, if there is one."""
        if len(self._traffic) < 2:
            return None
        traffic = self._traffic[1].since(self._traffic[0])
        return Paging(traffic.hit_rate, traffic.bytes_read / self.timing.decode_tokens)

    def note_prefill(self, cached: int, seconds: float) -> None:
        if len(self.tokens) == self.prompt_tokens:
            self.timing.prefill_seconds += seconds
            if not self.timing.prefill_tokens:
                self.timing.cached_tokens, self.timing.prefill_tokens = cached, self.prompt_tokens - cached

    def accept(self, token: int, seconds: float) -> None:
        if len(self.tokens) == self.prompt_tokens:
            self.timing.prefill_seconds += seconds
        else:
            self.timing.decode_tokens += 1
            self.timing.decode_seconds += seconds
        if pool := self._context.backend.pool:
            self._traffic[1:] = [pool.traffic]
        self.sampler.note(token)
        if token in self._ends:
            del self.logprobs[len(self.tokens) - self.prompt_tokens :]
            return self._finish("end")
        self.tokens.append(token)
        self._ready += self._held
        # Text that is held back must go out with this token if it proves to be the last.
        self._held = [Token(token, self._stream.add(token))]
        if reason := self._limit_reached():
            self._finish(reason)
        elif not self._stream.holding:
            self._ready.append(self._held.pop())

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.close()

    def _step_alone(self) -> None:
        started = perf_counter()
        with self._context.lock:
            if not self.timing.prefill_tokens:
                self.note_prefill(self._context.rewind(self.tokens), 0)
            token = self._context.next_token(self.tokens, self.sampler)
        self.accept(token, perf_counter() - started)

    def _finish(self, reason: StopReason) -> None:
        self._ready += [Token(last.id, last.text + self._stream.flush()) for last in self._held]
        self.stop_reason = reason

    def _limit_reached(self) -> StopReason | None:
        if self._stream.stopped:
            return "stop"
        if len(self.tokens) - self.prompt_tokens >= self.sampler.settings.max_tokens:
            return "max_tokens"
        return "context" if len(self.tokens) >= self._context.backend.context else None
