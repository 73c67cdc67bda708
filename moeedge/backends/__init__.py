"""The ways to run a model, and what the runtime needs from each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.model.spec import Spec

# The most tokens that one `read` takes.
CHUNK = 512


class Backend(Protocol):
    spec: Spec
    context: int
    description: str

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        """Runs the layers on tokens that follow the first `position` in the cache, dropping any later.

        Only the last `wanted` of them can then be asked about.
        """

    def logits(self) -> NDArray[np.float32]:
        """[wanted, vocab]"""

    def routes(self) -> list[NDArray[np.int32]]:
        """For each routed layer, the experts chosen: [wanted, top_k]."""

    def bytes_per_token(self, position: int) -> int:
        """The weights and cache that decoding a token at this position reads."""
