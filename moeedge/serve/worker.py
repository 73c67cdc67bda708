"""The thread that runs the model, and wakes each request when it has something to send."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from moeedge.errors import MoeEdgeError
from moeedge.runtime.generation import Generation
from moeedge.runtime.scheduler import Scheduler
from moeedge.serve.expert_counts import ExpertCounts
from moeedge.serve.logprob_memory import LogprobMemory

# Sending takes cores from the kernels, here and in the client. So tokens this close go out together.
_GATHER_SECONDS = 1 / 15


class Ticket:
    """Joins generations, which the worker runs, to the request on the event loop that waits for them."""

    def __init__(
        self, generations: Sequence[Generation[Any]], *, stream: bool, on_end: Callable[[], None]
    ) -> None:
        self.generations = generations
        self.stream = stream
        self.on_end = on_end
        self.begun = False
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()

    @property
    def error(self) -> BaseException | None:
        return next((each.error for each in self.generations if each.error), None)

    @property
    def done(self) -> bool:
        """One generation's error ends the whole request."""
        return all(each.done for each in self.generations) or self.error is not None

    @property
    def has_news(self) -> bool:
        return any(each.has_news for each in self.generations)

    def close(self) -> None:
        for generation in self.generations:
            generation.close()


class Worker(threading.Thread):
    def __init__(self, scheduler: Scheduler, logprob_memory: LogprobMemory) -> None:
        super().__init__(name="moeedge-worker", daemon=True)
        self.closing = False
        self.generated = 0
        self.tokens_per_second = 0.0
        self.expert_counts = ExpertCounts(scheduler.backend)
        self._scheduler = scheduler
        self._logprob_memory = logprob_memory
        self._steps = 0
        self._tickets = set[Ticket]()
        self._work = threading.Event()

    @property
    def finished_choices(self) -> int:
        """They hold their places in the queue until the rest of their request has finished."""
        return sum(each.done for ticket in list(self._tickets) for each in ticket.generations)

    def add(self, ticket: Ticket) -> None:
        self._tickets.add(ticket)
        self._work.set()
        if self.closing:  # The thread may be gone.
            self._end([ticket], _shutting_down())

    def close(self) -> None:
        self.closing = True
        self._work.set()

    def run(self) -> None:
        while not self.closing:
            self._work.wait()
            self._work.clear()
            self._serve()
        self._end(list(self._tickets), _shutting_down())

    def _serve(self) -> None:
        sent = since = monotonic()
        counted = self.generated
        while (self._tickets or self._scheduler.running) and not self.closing:
            self._step()
            self._logprob_memory.enforce()
            now = monotonic()
            if due := now - sent >= _GATHER_SECONDS:
                sent = now
            for ticket in list(self._tickets):
                wants_news = not ticket.begun or (due and ticket.stream)
                if ticket.done or (wants_news and ticket.has_news):
                    self._wake(ticket)
            if now - since >= 1:
                self.tokens_per_second = (self.generated - counted) / (now - since)
                since, counted = now, self.generated
        self.tokens_per_second = 0.0

    def _step(self) -> None:
        self._steps += 1
        counting = self._steps % self.expert_counts.interval == 0
        try:
            outputs = self._scheduler.step(routes=counting)
        except Exception as error:  # The scheduler itself failed, and not any one request.
            self._scheduler.failure = error
            return self._end(list(self._tickets), error)
        self.generated += sum(output.tokens for output in outputs)
        if counting:
            self.expert_counts.add(outputs)

    def _end(self, tickets: list[Ticket], error: Exception) -> None:
        for ticket in tickets:
            for generation in ticket.generations:
                if not generation.done:
                    generation.fail(error)
            self._wake(ticket)

    def _wake(self, ticket: Ticket) -> None:
        ticket.begun = True
        if ended := ticket.done:
            ticket.close()
            self._tickets.discard(ticket)
        if not ticket.loop.is_closed():
            if ended:
                ticket.loop.call_soon_threadsafe(ticket.on_end)
            ticket.loop.call_soon_threadsafe(ticket.news.set)


def _shutting_down() -> MoeEdgeError:
    return MoeEdgeError("The server is shutting down.")
