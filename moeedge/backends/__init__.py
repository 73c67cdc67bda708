"""The ways to run a model, and what the runtime needs from each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.pool import ExpertPool
from moeedge.model.spec import Spec

# Copies of a recurrent state that the runtime keeps, to go back to.
SAVED_STATES = 3


class Routing(NamedTuple):
    experts: NDArray[np.integer]  # [tokens, active], with any shared experts last.
    gates: NDArray[np.float32]


class Observer(Protocol):
    """Is shown each operation of a forward pass. In the last layer, only the wanted rows are computed."""

    def residual(self, rows: NDArray[np.float32]) -> None:
        """[tokens, hidden], after the embedding, and then after each mixer and each bank of experts."""

    def route(self, own: Routing) -> Routing:
        """Is given what a router chose, and says what to go on with."""


class Backend(Protocol):
    spec: Spec
    context: int
    chunk: int  # The most tokens that one `read` takes.
    description: str
    platform: str  # The device and its software, in enough detail that a change could change the results.
    observer: Observer | None  # It makes `read` slow.
    pool: ExpertPool | None  # None if every expert is in memory.

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        """Runs the layers on tokens that follow the first `position` in the cache, dropping any later.

        Only the last `wanted` of them can then be asked about. A recurrent state cannot go back, so
        if there is one, `position` is 0 or where the state stands.
        """

    def logits(self) -> NDArray[np.float32]:
        """[wanted, vocab]"""

    def routes(self) -> Sequence[NDArray[np.integer]]:
        """For each routed layer, the experts chosen: [wanted, top_k]. The next `read` may overwrite them."""

    def save_state(self) -> Any:
        """A copy of the recurrent state."""

    def restore_state(self, state: Any) -> None: ...

    def bytes_per_token(self, position: int) -> int:
        """The weights and cache that decoding a token at this position reads."""


class Draw(NamedTuple):
    """How to choose one token. The defaults take the likeliest."""

    seed: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    temperature: float = 0.0
    penalty: float = 1.0
    seen: NDArray[np.bool_] = np.zeros(0, bool)  # The same array for a whole answer.


@runtime_checkable
class Drawing(Protocol):
    """A back end that samples for itself, so that logits need not reach the host."""

    def read_and_draw(self, tokens: Sequence[int], position: int, draw: Draw) -> int | None:
        """Reads the tokens, and gives the next one, or None if a logit is not finite."""


@runtime_checkable
class Batching(Protocol):
    """A back end that decodes several sequences in one step. Each is a fork, and they take turns."""

    has_budget: bool  # If so, all the forks together may hold no more than one full context.

    def fork(self) -> Backend:
        """The same weights, with an empty cache of its own."""

    def forget(self) -> None:
        """Gives its cache's memory back."""

    def copy_cache(self, source: Any, length: int) -> None:
        """The first positions of another fork's."""

    def read_together(self, forks: Sequence[Any], tokens: Sequence[int], positions: Sequence[int]) -> None:
        """One token for each. `logits` and `routes` then have a row for each."""


def describe_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"
