"""Rank 0, which runs the model and asks the others for their experts."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.mailbox import Held, parts_shape
from moeedge.errors import MoeEdgeError
from moeedge.ranks.group import HEADER_WORDS, HEARTBEAT, STOP, RankGroup, owners, request_buffer
from moeedge.store.manifest import Manifest

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0


class Leader:
    def __init__(self, group: RankGroup) -> None:
        self.count, self.on_this_host = group.count, group.on_this_host
        self._group = group
        self._others = range(1, group.count)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._heartbeats = threading.Thread(target=self._beat, name="moeedge-heartbeat", daemon=True)
        self._fault: str | None = None

    def own_experts(self, manifest: Manifest) -> Held:
        return [layer == 0 for layer in owners(manifest, self.count)]

    def meet(self, manifest: Manifest) -> None:
        if not self._heartbeats.ident:  # The self-check may open the back end twice.
            self._group.meet(manifest)
            self._owners = owners(manifest, self.count)
            self._request = request_buffer(manifest.spec)
            self._replies = np.zeros(parts_shape(manifest.spec), np.float32)
            self._heartbeats.start()

    def exchange(
        self,
        layer: int,
        rows: NDArray[np.float32],
        choices: NDArray[np.int64],
        parts: NDArray[np.float32],
        meanwhile: Callable[[], None],
    ) -> None:
        chosen = choices.ravel()
        holders = self._owners[layer][chosen]
        start = HEADER_WORDS + len(chosen)
        request = self._request[: start + rows.size]
        with self._talking():
            request[:start] = layer, len(rows), *chosen.tolist()
            request[start:].view(np.float32).reshape(rows.shape)[:] = rows
            asked, unused = [], self._replies
            for rank in self._others:
                if len(places := (holders == rank).nonzero()[0]):
                    reply, unused = unused[: len(places)], unused[len(places) :]
                    asked.append((places, reply, self._ask(rank, request, reply)))
            meanwhile()
            for places, reply, wait in asked:
                wait()
                parts[places] = reply

    def close(self) -> None:
        self._closed.set()
        if self._heartbeats.ident:
            self._heartbeats.join()
            with suppress(MoeEdgeError):  # The answer is complete, whatever becomes of the others.
                self._signal(STOP)

    def _beat(self) -> None:
        """Without this, an idle rank could not tell a quiet server from a broken network."""
        try:
            while not self._closed.wait(_HEARTBEAT_SECONDS) and not self._fault:
                self._signal(HEARTBEAT)
        except MoeEdgeError as error:
            logger.error(str(error))

    def _signal(self, signal: int) -> None:
        request = np.array([signal, 0], np.int32)
        with self._talking():
            for wait in [self._ask(rank, request, np.zeros(1, np.float32)) for rank in self._others]:
                wait()

    def _ask(self, rank: int, request: NDArray[np.int32], reply: NDArray[np.float32]) -> Callable[[], object]:
        received, sent = self._group.receive(reply, rank), self._group.send(request, rank)
        return lambda: [wait() for wait in (sent, received)]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """After half an exchange, a later request could get an earlier one's reply. So none is made."""
        with self._lock:
            if self._fault:
                raise MoeEdgeError(self._fault)
            try:
                yield
            except BaseException as error:
                interrupted = "The ranks were interrupted. Start them all again."
                self._fault = str(error) if isinstance(error, MoeEdgeError) else interrupted
                raise
