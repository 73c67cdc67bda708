"""The reference operations behind the runtime's interface."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch

from moeedge.backends import Backend, Observer, Segment, SegmentOutput, describe_threads
from moeedge.backends.reference.operations import Reader, Reference
from moeedge.backends.state import SequenceState, whole_pages
from moeedge.device.memory import HostMemory, host_view
from moeedge.model.decoder import run_body
from moeedge.model.spec import Spec
from moeedge.model.state import model_states
from moeedge.store.weights import Stored, dequantise


def dequantising(read: Callable[[str], Stored]) -> Reader:
    return lambda name: torch.tensor(dequantise(read(name)), device="cpu")


class ReferenceBackend(Backend):
    """It keeps every weight that it has used, in float32."""

    chunk = 512
    kv_dtype = "float32"
    spare_bytes = 1 << 30  # It has no memory budget to take this from.
    platform = f"torch {torch.__version__}"

    def __init__(
        self, spec: Spec, read: Reader, *, rescored_rows: int, context: int, threads: int | None
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        self.spec = spec
        self.context = context
        self.description = f"reference (float32 torch, {describe_threads(torch.get_num_threads())})"
        layers = [each for index in range(len(spec.layers)) for each in spec.layer_weights(index).values()]
        values = spec.vocab * spec.hidden + sum(int(math.prod(each.shape) * each.share) for each in layers)
        self.weight_bytes = 4 * values
        self._read = cache(read)
        self._rescored_rows = rescored_rows

    def new_state(self) -> SequenceState:
        return SequenceState(HostMemory(), model_states(self.spec, self.kv_dtype), whole_pages)

    def _forward_one(self, segment: Segment, routes: bool, observer: Observer | None) -> SegmentOutput:
        ops = Reference(self.spec, self._read, [segment.tokens], rescored_rows=self._rescored_rows)
        ops.state = {name: torch.from_numpy(host_view(each)) for name, each in segment.state.tensors.items()}
        ops.position = segment.position
        ops.observer = observer
        rows = slice(len(segment.tokens) - segment.wanted, None)
        logits = ops.logits(run_body(ops, self.spec)[rows]).numpy()
        return SegmentOutput(logits, [experts[rows].numpy() for experts in ops.routes])
