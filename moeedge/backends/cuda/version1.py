"""Running a plan of version 1, whose kernels take one segment at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from moeedge.backends import Draw, Observer, Segment, SegmentOutput
from moeedge.backends.cuda.plan import Counts, Launch
from moeedge.backends.cuda.runner import PlanRunner
from moeedge.backends.cuda.step import sampling_programs
from moeedge.backends.state import SequenceState

# The token ids follow it. `row` is the token that the head scores.
_STATE = np.dtype(
    [(name, np.int32) for name in ("count", "position", "context", "row", "seed")]
    + [(name, np.float32) for name in ("top_k", "top_p", "min_p", "temperature", "penalty")]
)


class Version1Backend(PlanRunner):
    def new_state(self) -> SequenceState:
        """Graphs hold the KV cache's addresses, so it is allocated once, for the whole context."""
        return SequenceState(self.memory, self._states, lambda length: self.context)

    def _forward_one(self, segment: Segment, routes: bool, observer: Observer | None) -> SegmentOutput:
        state, position, tokens, wanted, draw, _ = segment
        self._count = count = len(tokens)
        head = ["head"] if wanted else []
        if draw:
            self._upload_seen(0, draw, position + count)
            head += sampling_programs([draw])
        self._upload_inputs(segment, row=count - 1)
        if count == 1 and not observer:
            self._launch(state, "decode", *head)
        else:
            self._launch(state, "decode" if count == 1 else "prefill", observer=observer)
            if head:
                self._launch(state, *head)

        chosen = []
        for layer in self._routers if routes else ():
            chosen.append(self._choices(layer)[count - wanted :, : self.spec.layers[layer].mlp.top_k])
        logits = np.empty((0 if draw else wanted, self.spec.vocab), np.float32)
        if draw:
            return SegmentOutput(logits, chosen, self.memory.download(self.buffers["chosen"]).tolist())
        for back in range(wanted):  # The head scores one row at a time, and has just scored the last.
            if back:
                self._upload_inputs(segment, row=count - 1 - back)
                self._launch(state, "head")
            logits[-1 - back] = self.memory.download(self.buffers["logits"].shaped(self.spec.vocab))
        return SegmentOutput(logits, chosen)

    def _launch(self, state: SequenceState, *programs: str, observer: Observer | None = None) -> None:
        observed = observer is not None

        def link(launches: Sequence[Launch]) -> Callable[[], None]:
            enqueue = self.bind(launches, self.buffers | state.tensors)
            if observed or "prefill" in programs:  # Prefill's grids depend on the length.
                return lambda: enqueue(Counts(self._count))
            return self.launcher.capture(partial(enqueue, Counts(1)))

        if (programs, observed) not in state.bound:
            launches = [launch for name in programs for launch in self.plan.programs[name]]
            cuts = self.plan.cuts(self.spec, launches)
            state.bound[programs, observed] = self._stages(launches, cuts, link, observed)
        self._run(state.bound[programs, observed], observer)

    def _upload_inputs(self, segment: Segment, row: int) -> None:
        draw = segment.draw or Draw()
        sampling = draw.seed, draw.top_k, draw.top_p, draw.min_p, draw.temperature, draw.penalty
        fields = np.array([(len(segment.tokens), segment.position, self.context, row, *sampling)], _STATE)
        words = np.concatenate([fields.view(np.int32), np.array(segment.tokens, np.int32)])
        self.memory.upload(self.buffers["state"], words)
