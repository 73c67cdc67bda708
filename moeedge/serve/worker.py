"""The thread that runs the model, and wakes each request when it has something to send."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from time import monotonic

from moeedge.errors import MoeEdgeError
from moeedge.runtime.generation import Generation
from moeedge.runtime.scheduler import Scheduler
from moeedge.serve.expert_counts import ExpertCounts

# Sending takes cores from the kernels, here and in the client. So tokens this close go out together.
_GATHER_SECONDS = 0.04


class Ticket:
    """Joins a generation, which the worker runs, to the request on the event loop that waits for it."""

    def __init__(self, generation: Generation, *, stream: bool, on_end: Callable[[], None]) -> None:
        self.generation = generation
        self.stream = stream
        self.on_end = on_end
        self.begun = False
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()


class Worker(threading.Thread):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(name="moeedge-worker", daemon=True)
        self.closing = False
        self.generated = 0
        self.tokens_per_second = 0.0
        self.expert_counts = ExpertCounts(scheduler.backend)
        self._scheduler = scheduler
        self._steps = 0
        self._tickets = set[Ticket]()
        self._work = threading.Event()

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
            now = monotonic()
            if due := now - sent >= _GATHER_SECONDS:
                sent = now
            for ticket in list(self._tickets):
                wants_news = not ticket.begun or (due and ticket.stream)
                if ticket.generation.done or (wants_news and ticket.generation.has_news):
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
        self.generated += len(outputs)
        if counting:
            self.expert_counts.add(outputs)

    def _end(self, tickets: list[Ticket], error: Exception) -> None:
        for ticket in tickets:
            if not ticket.generation.stop_reason:
                ticket.generation.fail(error)
            self._wake(ticket)

    def _wake(self, ticket: Ticket) -> None:
        ticket.begun = True
        if ended := ticket.generation.stop_reason:
            self._tickets.discard(ticket)
        if not ticket.loop.is_closed():
            if ended:
                ticket.loop.call_soon_threadsafe(ticket.on_end)
            ticket.loop.call_soon_threadsafe(ticket.news.set)


def _shutting_down() -> MoeEdgeError:
    return MoeEdgeError("The server is shutting down.")
