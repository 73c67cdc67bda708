"""What the runtime asks of a back end. A back end holds the weights, and each sequence has its own state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.pool import Traffic
from moeedge.backends.state import SequenceState
from moeedge.model.spec import Spec
from moeedge.model.state import bytes_read, model_states


class Routing(NamedTuple):
    experts: NDArray[np.integer]  # [tokens, active], with any shared experts last.
    gates: NDArray[np.float32]


class Observer(Protocol):
    """Sees each operation of a forward pass. In the last layer, only the wanted rows are computed."""

    def residual(self, rows: NDArray[np.float32]) -> None:
        """Receives [tokens, hidden] after the embedding, and then after each mixer and each MLP."""

    def route(self, own: Routing) -> Routing:
        """Receives what a router chose, and returns the routing to go on with."""


class Draw(NamedTuple):
    """How to sample one token. The defaults take the likeliest."""

    seed: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    temperature: float = 0.0
    penalty: float = 1.0
    seen: NDArray[np.bool_] = np.zeros(0, bool)  # The tokens to penalise. An answer always passes one array.


class Segment(NamedTuple):
    """Consecutive tokens of one sequence: a chunk of a prompt, one decoded token, or a token and its draft.

    The tokens replace whatever the KV cache holds from `position` on. A recurrent state cannot go back, so
    with one, `position` is 0 or the place where that state stands.
    """

    state: SequenceState
    position: int
    tokens: Sequence[int]
    wanted: int = 0  # How many of the last tokens need logits.
    # With this, a back end may sample in place of giving logits. Each wanted row adds 1 to the seed.
    draw: Draw | None = None
    is_answer: bool = False  # The tokens must get exactly the logits that they would get one at a time.


class SegmentOutput(NamedTuple):
    logits: NDArray[np.float32]  # [wanted, vocab], or no rows if the back end has sampled.
    routes: Sequence[NDArray[np.integer]] = ()  # For each routed layer, [wanted, top_k].
    tokens: Sequence[int] = ()  # What the back end sampled. A token is negative if a logit was not finite.

    @property
    def finite(self) -> bool:
        return min(self.tokens) >= 0 if self.tokens else bool(np.isfinite(self.logits).all())


class Following(NamedTuple):
    """The token that came after each of a segment's first rows. Any other rows held a wrong draft."""

    tokens: Sequence[int]
    wanted: bool  # Whether to guess the token after the last of these.

    def padded(self, length: int) -> list[int]:
        return [*self.tokens, *[0] * (length - len(self.tokens))]


class Backend(ABC):
    spec: Spec
    context: int
    chunk: int  # The most tokens in one segment, or in all of them together if the back end batches.
    batches = False  # Whether segments share one pass over the weights. Otherwise they run in turn.
    longest_answer = 1  # The most tokens in a segment that `is_answer`. With more than one, drafts can run.
    has_mtp = False  # Whether `predict` works.
    prompt_multiple = 1  # Cutting a prompt into multiples of this many tokens leaves its results the same.
    description: str
    platform: str  # The device and its software, in enough detail that a change could change the results.
    weight_bytes: int  # What one decoded token reads.
    kv_dtype = "float16"
    spare_bytes = 0  # What all sequences' states may take together, if that is more than one full context.

    @property
    def traffic(self) -> Traffic | None:
        """Counts the uses of an expert cache. It is None if there is no such cache."""
        return None

    @abstractmethod
    def new_state(self) -> SequenceState: ...

    def forward(
        self, segments: Sequence[Segment], *, routes: bool = False, observer: Observer | None = None
    ) -> list[SegmentOutput]:
        """Runs the model on segments of different sequences. An observer takes one segment, and is slow.

        Routes are given only if they are asked for, and the next call may overwrite them.
        """
        for state, position, tokens, wanted, *_ in segments:
            # The kernels trust these values, so a caller's mistake must stop here.
            assert 0 <= wanted <= len(tokens) <= self.chunk and 0 <= position <= self.context - len(tokens)
            assert min(tokens) >= 0 and max(tokens) < self.spec.vocab
            state.prepare(position, position + len(tokens))
        return self._forward(segments, routes, observer)

    def _forward(
        self, segments: Sequence[Segment], routes: bool, observer: Observer | None
    ) -> list[SegmentOutput]:
        """A back end that batches overrides this. The others supply `_forward_one`."""
        return [self._forward_one(segment, routes, observer) for segment in segments]

    def _forward_one(self, segment: Segment, routes: bool, observer: Observer | None) -> SegmentOutput:
        raise NotImplementedError

    def predict(self, following: Sequence[Following]) -> list[int | None]:
        """Runs the MTP head on the segments of the last `forward`, and returns the wanted guesses."""
        raise NotImplementedError

    def bytes_per_token(self, position: int) -> int:
        """Returns how much of the weights and the state a decoded token at this position reads."""
        return self.weight_bytes + bytes_read(model_states(self.spec, self.kv_dtype), position)


def describe_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"
