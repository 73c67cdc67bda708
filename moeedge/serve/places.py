"""The places in the queue. Each choice of a request takes one."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from moeedge.serve.errors import ApiError

MAX_CHOICES = 128  # This is OpenAI's limit.


class Places:
    def __init__(self, total: int) -> None:
        self.taken = 0
        self._total = total
        self._lock = threading.Lock()

    def check_choices(self, count: int) -> None:
        """Refuses a request that even an empty queue could not take."""
        if count > (most := min(MAX_CHOICES, self._total)):
            remedy = ", or raise --queue" if count <= MAX_CHOICES else ""
            raise ApiError(
                f"The request has {count:,} choices ('n' for each prompt), and the most is {most}. "
                f"Ask for fewer{remedy}.",
                param="n",
                code="too_many_choices",
            )

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        with self._lock:
            if self.taken + count > self._total:
                raise ApiError(
                    f"The queue is full: it has {self._total} places, and each choice takes one. "
                    "Try again, or raise --queue.",
                    429,
                    code="queue_full",
                )
            self.taken += count
        try:
            yield
        finally:
            with self._lock:
                self.taken -= count
