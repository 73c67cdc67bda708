"""Saving the work after every layer, so that a run that was stopped can carry on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch

from moeedge.errors import MoeEdgeError
from moeedge.progress import progress_bar
from moeedge.quant.workers import Tensors, Workers, from_bytes, to_bytes
from moeedge.store.cache import read_cached, write_cached
from moeedge.store.output import Output

logger = logging.getLogger(__name__)

_DONE = "layers done"


class SavedWork:
    """Every rank must make the same calls. Only the leader has an `output`. It broadcasts what it reads."""

    def __init__(self, output: Output | None, workers: Workers) -> None:
        self._output = output
        self._workers = workers

    def run_layers(
        self,
        task: str,
        layers: Sequence[int],
        start: Callable[[], Tensors],
        step: Callable[[int, Tensors], Tensors],
    ) -> Tensors:
        """Calls `step` for each layer, and saves the state after each one. Returns the final state.

        The state comes from an earlier run of this `task` if there was one, and else from `start`.
        `step` returns the entries of the state that it has changed or added.
        """
        state = self._find(task)
        done = int(state.pop(_DONE, 0))
        if self._output and 0 < done < len(layers):
            logger.info(f"Resuming: {task.lower()} had finished {done} of {len(layers)} layers.")
        state = state or start()
        hidden = not self._output or done == len(layers)
        for layer in progress_bar(
            layers[done:], task, len(layers), unit="layer", initial=done, hidden=hidden
        ):
            state |= step(layer, state)
            done += 1
            self.save(task, state | {_DONE: torch.tensor(done, device="cpu")})
        return state

    def layers_done(self, task: str) -> int:
        return int(self._find(task).get(_DONE, 0))

    def once(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Returns what the leader's `compute` gives, in this run or in an earlier one. All ranks call it."""
        if not (tensors := self._find(name)):
            self.save(name, tensors := self._workers.broadcast(compute()))
        return tensors

    def save(self, name: str, tensors: Tensors) -> None:
        if self._output:
            write_cached(self._output.notes / name, to_bytes(tensors))

    def load(self, name: str) -> Tensors:
        if tensors := self._find(name):
            return tensors
        raise MoeEdgeError("The saved work was damaged, and is now cleared. Run the command again.")

    def _find(self, name: str) -> Tensors:
        data = read_cached(self._output.notes / name) if self._output else None
        return self._workers.broadcast(from_bytes(data, self._workers.device) if data else {})
