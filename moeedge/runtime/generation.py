"""One answer, token by token."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, Literal, NamedTuple, TypeVar, cast

from moeedge.backends import Draw, Segment, SegmentOutput
from moeedge.backends.experts.pool import Traffic
from moeedge.runtime.drafts import Draft, Drafter
from moeedge.runtime.request import Request
from moeedge.runtime.sampling import Logprobs, Sampler, log_probabilities
from moeedge.runtime.scheduler import Scheduler
from moeedge.runtime.streaming import StopStrings, TextStream

StopReason = Literal["end", "stop", "max_tokens", "context", "closed"]


class Token(NamedTuple):
    id: int
    text: str  # It may be empty, as a character comes with the token that completes it.


T = TypeVar("T", bound=Token)


@dataclass
class Timing:
    """Time spent on the model and on sampling, without whatever the caller does between tokens."""

    cached_tokens: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # The drafted tokens that were right. They count as decoded too.


class Paging(NamedTuple):
    hit_rate: float
    fetched_per_token: float  # In bytes.


class Generation(Request, Iterator[T], Generic[T]):
    """An iterator of tokens, for `for` or `async for`. Once it ends, `stop_reason` says why."""

    most_wanted = 48  # A prompt's logits are not kept, so a few rows at a time bound the memory.

    def __init__(
        self,
        scheduler: Scheduler,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        eos: Collection[int],
    ) -> None:
        scores_prompt = sampler.settings.prompt_logprobs is not None
        super().__init__(list(prompt), first_wanted=0 if scores_prompt else len(prompt) - 1)
        self.prompt_logprobs: list[Logprobs] = []
        self.prompt_tokens = len(prompt)
        self.sampler = sampler
        self.logprobs = sampler.logprobs
        self.timing = Timing()
        self._scheduler = scheduler
        self._stream = stream
        self._stops = StopStrings(sampler.settings.stops)
        self._ended_by_eos = False
        self._eos = () if sampler.settings.ignore_eos else eos
        self._ready = deque[T]()
        self._held: list[T] = []
        self.drafter = Drafter(prompt) if sampler.settings.speculate and scheduler.speculates else None
        self._traffic: list[Traffic] = []  # The expert cache's totals after the first token and the latest.
        self.stop_reason = None if self.first_wanted < len(prompt) - 1 else self._limit_reached()

    def __next__(self) -> T:
        self._scheduler.run_until(self, lambda: self.has_news)
        if self._ready:
            return self._ready.popleft()
        raise self.error or StopIteration

    def __aiter__(self) -> Generation[T]:
        return self

    async def __anext__(self) -> T:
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
        """Computes one more token, or more with a draft. `next` may need several, as text is held back."""
        length = len(self.tokens)
        self._scheduler.run_until(self, lambda: self.done or len(self.tokens) > length)
        if self.error:
            raise self.error

    def take(self) -> list[T]:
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
        return len(self.tokens) - self.prompt_tokens + self._ended_by_eos

    @property
    def stop_string(self) -> str | None:
        """The one of the `stop` strings that ended the answer, if any did."""
        return self._stops.found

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

    @property
    def is_answering(self) -> bool:
        return len(self.tokens) > self.prompt_tokens

    def draw(self) -> Draw | None:
        return self.sampler.as_draw(self.first_wanted) if self.first_wanted + 1 == len(self.tokens) else None

    def propose(self, count: int) -> Draft:
        settings, constraint = self.sampler.settings, self.sampler.constraint
        count = min(count, settings.max_tokens - self.completion_tokens - 1)
        if not self.drafter or count <= 0:
            return Draft()
        return self.drafter.propose(count, constraint.forced() if constraint else ())

    def accept(self, segment: Segment, output: SegmentOutput, started: float) -> None:
        timing = self.timing
        if self.is_answering:
            self._accept_answer(segment, output)
            timing.decode_seconds += perf_counter() - started
            return
        token = output.tokens[0] if output.tokens else None
        for logits in output.logits:
            if self.first_wanted + 1 < len(self.tokens):
                self.first_wanted += 1
                count = self.sampler.settings.prompt_logprobs or 0
                self.prompt_logprobs.append(log_probabilities(logits, self.tokens[self.first_wanted], count))
            elif self.sampler.settings.max_tokens:
                token = self.sampler.choose(logits)
        timing.prefill_seconds += perf_counter() - started
        if not timing.prefill_tokens:
            timing.cached_tokens = segment.position
            timing.prefill_tokens = self.prompt_tokens - segment.position
        if token is not None:
            self._append(token)
        elif self.first_wanted + 1 == len(self.tokens):
            self.stop_reason = self.stop_reason or self._limit_reached()

    def _accept_answer(self, segment: Segment, output: SegmentOutput) -> None:
        """Each token is chosen just as it would be with no draft. The draft only makes the next row valid."""
        draft = segment.tokens[len(segment.tokens) - segment.wanted + 1 :]
        self.timing.drafted_tokens += len(draft)
        for row in range(segment.wanted):
            self.timing.decode_tokens += 1
            if row and self.drafter:
                self.timing.accepted_tokens += 1
                self.drafter.allowance += 1
            self._append(output.tokens[row] if output.tokens else self.sampler.choose(output.logits[row]))
            # The back end drew the next token with no grammar, so it is of no use if one has just begun.
            needs_logits = output.tokens and self.sampler.constraint
            if self.done or needs_logits or row == len(draft) or self.tokens[-1] != draft[row]:
                break

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        self.close()

    def _append(self, token: int) -> None:
        if traffic := self._scheduler.backend.traffic:
            self._traffic[1:] = [traffic]
        self.sampler.note(token)
        if token in self._eos:
            del self.logprobs[len(self.tokens) - self.prompt_tokens :]
            self._ended_by_eos = True
            return self._finish("end")
        self.tokens.append(token)
        if self.drafter:
            self.drafter.add(token)
        self.first_wanted += 1
        self._ready += self._held
        # Text that is held back must go out with this token, if it proves to be the last.
        self._held = [self._decode(token)]
        if reason := self._limit_reached():
            self._finish(reason)
        elif not self._holding:
            self._ready.append(self._held.pop())

    @property
    def _holding(self) -> bool:
        return self._stream.holding or bool(self._stops.held)

    def _next_text(self, token: int) -> str:
        """A stop string may end in text that the stream still holds, such as a byte token for a newline."""
        text = self._stream.add(token)
        return (
            self._stream.flush()
            if self._stream.holding and self._stops.occurs_with(self._stream.held)
            else text
        )

    def _decode(self, token: int) -> T:
        return cast(T, Token(token, self._stops.add(self._next_text(token))))

    def _flush(self, last: T, reason: StopReason) -> T:
        """Returns the last token, with all the text that was held back."""
        rest = self._stops.add(self._stream.flush()) + self._stops.flush()
        return cast(T, Token(last.id, last.text + rest))

    def _finish(self, reason: StopReason) -> None:
        self._ready += [self._flush(last, reason) for last in self._held]
        self.stop_reason = reason if self.stop_string is None else "stop"

    def _limit_reached(self) -> StopReason | None:
        if self.stop_string is not None:
            return "stop"
        if len(self.tokens) - self.prompt_tokens >= self.sampler.settings.max_tokens:
            return "max_tokens"
        return "context" if len(self.tokens) >= self._scheduler.backend.context else None
