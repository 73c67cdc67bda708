"""Drops the connection of a client that has stopped reading, or that never sends a request."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 15.0


class Connection(H11Protocol):
    """uvicorn would wait for such clients for ever, and they would use up its limit of connections."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With a limit of 0, any byte that cannot be sent calls pause_writing, which starts the timer.
        transport.set_write_buffer_limits(0)
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(
            PATIENCE_SECONDS, self._check, self.transport.get_write_buffer_size()
        )

    def _check(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if 0 < unsent < unsent_before:  # The client is slow, but it still reads.
            self._restart_timer()
        elif unsent or self.cycle is None or self.cycle.response_complete:
            self.transport.abort()
