"""One answer, token by token."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, NamedTuple

from moeedge.backends import Draw, Segment, SegmentOutput
from moeedge.backends.experts.pool import Traffic
from moeedge.runtime.request import Request
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.scheduler import Scheduler
from moeedge.runtime.streaming import TextStream

StopReason = Literal["end", "stop", "max_tokens", "context", "closed"]


class Token(NamedTuple):
    id: int
    text: str  # It may be empty, as a character comes with the token that completes it.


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


class Generation(Request, Iterator[Token]):
    """An iterator of tokens, for `for` or `async for`. Once it ends, `stop_reason` says why."""

    def __init__(
        self,
        scheduler: Scheduler,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        eos: Collection[int],
    ) -> None:
        super().__init__(list(prompt), first_wanted=len(prompt) - 1)
        self.prompt_tokens = len(prompt)
        self.sampler = sampler
        self.logprobs = sampler.logprobs
        self.timing = Timing()
        self._scheduler = scheduler
        self._stream = stream
        self._eos = () if sampler.settings.ignore_eos else eos
        self._ready = deque[Token]()
        self._held: list[Token] = []
        self._traffic: list[Traffic] = []  # The expert cache's totals after the first token and the latest.
        self.stop_reason = self._limit_reached()

    def __next__(self) -> Token:
        self._scheduler.run_until(self, lambda: self.has_news)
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

    def close(self) -> None:
        """Ends the answer now, which frees its place in a batch."""
        self.stop_reason = self.stop_reason or "closed"

    def step(self) -> None:
        """Computes one more token. `next` may need several, as text is held back inside a character."""
        length = len(self.tokens)
        self._scheduler.run_until(self, lambda: self.done or len(self.tokens) > length)
        if self.error:
            raise self.error

    def take(self) -> list[Token]:
        """Returns the tokens that are ready, without running the model."""
        return [self._ready.popleft() for _ in range(len(self._ready))]

    @property
    def done(self) -> bool:
        return self.stop_reason is not None

    @property
    def has_news(self) -> bool:
        return self.done or bool(self._ready)

    @property
    def completion_tokens(self) -> int:
        """The tokens so far. A stop token that ended the answer counts, as it does for OpenAI."""
        return len(self.tokens) - self.prompt_tokens + (self.stop_reason == "end")

    @property
    def bytes_per_token(self) -> int:
        """What decoding read from memory for each token, on average."""
        return self._scheduler.backend.bytes_per_token((self.prompt_tokens + len(self.tokens)) // 2)

    @property
    def paging(self) -> Paging | None:
        """How well the expert cache did while this answer was decoded, if there is such a cache."""
        if len(self._traffic) < 2:
            return None
        traffic = self._traffic[1].since(self._traffic[0])
        return Paging(traffic.hit_rate, traffic.bytes_read / self.timing.decode_tokens)

    def draw(self) -> Draw | None:
        return self.sampler.as_draw(self.first_wanted)

    def accept(self, segment: Segment, output: SegmentOutput, started: float) -> None:
        token, timing = output.token, self.timing
        if token is None and segment.wanted:
            token = self.sampler.choose(output.logits[0])
        if len(self.tokens) > self.prompt_tokens:
            timing.decode_tokens += segment.wanted
            timing.decode_seconds += perf_counter() - started
        else:
            timing.prefill_seconds += perf_counter() - started
            if not timing.prefill_tokens:
                timing.cached_tokens = segment.position
                timing.prefill_tokens = self.prompt_tokens - segment.position
        if token is not None:
            self._append(token)

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        self.close()

    def _append(self, token: int) -> None:
        if pool := self._scheduler.backend.pool:
            self._traffic[1:] = [pool.traffic]
        self.sampler.note(token)
        if token in self._eos:
            del self.logprobs[len(self.tokens) - self.prompt_tokens :]
            return self._finish("end")
        self.tokens.append(token)
        self.first_wanted += 1
        self._ready += self._held
        # Text that is held back must go out with this token, if it proves to be the last.
        self._held = [Token(token, self._stream.add(token))]
        if reason := self._limit_reached():
            self._finish(reason)
        elif not self._stream.holding:
            self._ready.append(self._held.pop())

    def _finish(self, reason: StopReason) -> None:
        self._ready += [Token(last.id, last.text + self._stream.flush()) for last in self._held]
        self.stop_reason = reason

    def _limit_reached(self) -> StopReason | None:
        if self._stream.stopped:
            return "stop"
        if len(self.tokens) - self.prompt_tokens >= self.sampler.settings.max_tokens:
            return "max_tokens"
        return "context" if len(self.tokens) >= self._scheduler.backend.context else None
