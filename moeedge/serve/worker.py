"""The thread that runs the model, and wakes each request when it has something to send."""

from __future__ import annotations

import asyncio
import threading
import traceback
from time import monotonic

from moeedge.errors import MoeEdgeError, say
from moeedge.runtime.batching import Batcher
from moeedge.runtime.generation import Generation

# Sending takes cores from the kernels, here and in the client. So tokens this close go out together.
_GATHER_SECONDS = 0.04


class Ticket:
    def __init__(self, generation: Generation, *, stream: bool) -> None:
        self.generation, self.news, self.loop = generation, asyncio.Event(), asyncio.get_running_loop()
        self.stream, self.begun = stream, False


class Worker(threading.Thread):
    def __init__(self, batcher: Batcher) -> None:
        super().__init__(name="moeedge-worker", daemon=True)
        self._batcher, self._tickets, self._work = batcher, set[Ticket](), threading.Event()
        self.closing, self.tokens_per_second = False, 0.0

    def add(self, ticket: Ticket) -> None:
        self._tickets.add(ticket)
        self._work.set()
        if self.closing:  # The thread may be gone.
            self._end([ticket], "The server is shutting down.")

    def close(self) -> None:
        self.closing = True
        self._work.set()

    def run(self) -> None:
        while not self.closing:
            self._work.wait()
            self._work.clear()
            self._serve()
        self._end(list(self._tickets), "The server is shutting down.")

    def _serve(self) -> None:
        sent = since = monotonic()
        counted = self._batcher.generated
        while (self._tickets or self._batcher.running) and not self.closing:
            try:
                self._batcher.step()
            except Exception as error:  # Only its place is logged, as its message could quote a prompt.
                say(f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}")
                self._end(list(self._tickets), f"The model failed with {type(error).__name__}. See the log.")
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

    def _end(self, tickets: list[Ticket], reason: str) -> None:
        for ticket in tickets:
            if not ticket.generation.stop_reason:
                ticket.generation.fail(MoeEdgeError(reason))
            self._wake(ticket)

    def _wake(self, ticket: Ticket) -> None:
        ticket.begun = True
        if ticket.generation.stop_reason:
            self._tickets.discard(ticket)
        if not ticket.loop.is_closed():
            ticket.loop.call_soon_threadsafe(ticket.news.set)
