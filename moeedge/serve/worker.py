"""The thread that runs the model, and wakes each request when it has something to send."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from time import monotonic

from moeedge.errors import MoeEdgeError
from moeedge.runtime.batching import Batcher
from moeedge.runtime.generation import Generation

# Sending takes cores from the kernels, here and in the client. So tokens this close go out together.
_GATHER_SECONDS = 0.04


class Ticket:
    def __init__(self, generation: Generation, *, stream: bool, on_end: Callable[[], None]) -> None:
        self.generation, self.news, self.loop = generation, asyncio.Event(), asyncio.get_running_loop()
        self.stream, self.begun, self.on_end = stream, False, on_end


class Worker(threading.Thread):
    def __init__(self, batcher: Batcher) -> None:
        super().__init__(name="moeedge-worker", daemon=True)
        self._batcher, self._tickets, self._work = batcher, set[Ticket](), threading.Event()
        self.closing, self.tokens_per_second = False, 0.0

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
        counted = self._batcher.generated
        while (self._tickets or self._batcher.running) and not self.closing:
            try:
                self._batcher.step()
            except Exception as error:  # The batch's own bookkeeping failed, and not any one request.
                self._batcher.failure = error
                self._end(list(self._tickets), error)
            now = monotonic()
            if due := now - sent >= _GATHER_SECONDS:
                sent = now
            for ticket in list(self._tickets):
                generation = ticket.generation
                if generation.stop_reason or (
                    generation.has_news and (not ticket.begun or (due and ticket.stream))
                ):
                    self._wake(ticket)
            if now - since >= 1:
                self.tokens_per_second = (self._batcher.generated - counted) / (now - since)
                since, counted = now, self._batcher.generated
        self.tokens_per_second = 0.0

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
