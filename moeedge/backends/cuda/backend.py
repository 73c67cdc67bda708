"""Running a plan behind the runtime's interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Following, Observer, Segment, SegmentOutput
from moeedge.backends.cuda.plan import ADDRESSES, Counts, Launch
from moeedge.backends.cuda.runner import PlanRunner
from moeedge.backends.cuda.state import DELTA_CHUNK, LONGEST_DRAFT, MOST_SCORED, MOST_SEGMENTS, TILE
from moeedge.backends.cuda.step import StepInputs, divide, rounded, sampling_programs
from moeedge.backends.cuda.tape import span
from moeedge.backends.recorded import Stage
from moeedge.backends.state import SequenceState, whole_pages
from moeedge.store.weights import round_up

_MOST_GRAPHS = 48
# A KV cache is copied each time that it grows. So it doubles from the first size, up to steps of the second.
_FIRST_CAPACITY, _LARGEST_GROWTH = 1024, 4096


class CudaBackend(PlanRunner):
    """A step costs one small upload, one graph launch, and a download of the tokens that were sampled."""

    batches = True
    longest_answer = LONGEST_DRAFT
    prompt_multiple = DELTA_CHUNK

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._graphs: dict[tuple[tuple[str, ...], Counts, bool], list[Stage]] = {}  # The newest is last.
        self._last: list[tuple[int, Segment]] = []  # The last step's segments, with their numbers.
        self._addresses: list[NDArray[np.int64]] = []  # What the device's table now holds, by segment.

    def new_state(self) -> SequenceState:
        def capacity(length: int) -> int:
            grown = min(span(max(length, _FIRST_CAPACITY)), round_up(length or 1, _LARGEST_GROWTH))
            return min(grown, whole_pages(context))

        context = self.context  # A state must not keep the back end alive.
        return SequenceState(self.memory, self._states, capacity)

    def link(self, launches: Sequence[Launch], counts: Counts, *, capture: bool) -> Callable[[], None]:
        enqueue = partial(self.bind(launches, self.buffers), counts)
        return self.launcher.capture(enqueue) if capture and launches else enqueue

    def _forward(
        self, segments: Sequence[Segment], routes: bool, observer: Observer | None
    ) -> list[SegmentOutput]:
        outputs: dict[int, SegmentOutput] = {}
        for numbers in divide(segments):
            self._last = [(number, segments[number]) for number in numbers]
            own = self._step([segments[number] for number in numbers], routes, observer)
            outputs.update(zip(numbers, own, strict=True))
        return [outputs[number] for number in range(len(segments))]

    def predict(self, following: Sequence[Following]) -> list[int | None]:
        """If the segments took several steps, only the last one's rows are still there."""
        step = StepInputs(
            [x._replace(tokens=following[n].padded(len(x.tokens)), wanted=0) for n, x in self._last]
        )
        rows = {
            number: stop - len(segment.tokens) + len(following[number].tokens) - 1
            for (number, segment), stop in zip(self._last, step.stops, strict=True)
            if following[number].wanted
        }
        for place in range(len(rows)):
            self._seen.pop(place, None)  # Drawing marks the guess as seen.
        self.memory.upload(self.buffers["step"], step.words([(row, 0, None) for row in rows.values()]))
        programs = f"mtp {self._program(step.counts, cut=False)}", *["mtp head", "draw"] * bool(rows)
        self._launch(programs, rounded(step.counts._replace(scored=len(rows))), None)
        chosen = self.memory.download(self.buffers["chosen"]).tolist() if rows else []
        guesses = {number: token for number, token in zip(rows, chosen, strict=False) if token >= 0}
        return [guesses.get(number) for number in range(len(following))]

    def _step(self, segments: list[Segment], routes: bool, observer: Observer | None) -> list[SegmentOutput]:
        step, vocab = StepInputs(segments), self.spec.vocab
        self._count = step.counts.tokens
        self._upload_addresses(segments)
        logits = [np.empty((0 if each.draw else each.wanted, vocab), np.float32) for each in segments]
        tokens: list[list[int]] = [[] for _ in segments]
        layers: list[str] = [self._program(step.counts, cut=bool(observer or self.pool))]
        for first in range(0, len(step.scored) or 1, MOST_SCORED):  # The layers run only in the first turn.
            scored = step.scored[first : first + MOST_SCORED]
            draws = [draw for _, _, draw in scored if draw]
            for place, (row, number, draw) in enumerate(scored):
                own = segments[number]
                self._upload_seen(place, draw, own.position + len(own.tokens) + row + 1 - step.stops[number])
            self.memory.upload(self.buffers["step"], step.words(scored))
            programs = *layers, *["head"] * bool(scored), *sampling_programs(draws)
            counts = (step.counts if layers else Counts(0))._replace(scored=len(scored))
            self._launch(programs, rounded(counts), observer if layers else None)
            layers = []

            chosen = self.memory.download(self.buffers["chosen"]).tolist() if draws else []
            rows = self._download_logits(len(scored)) if len(draws) < len(scored) else np.empty(0)
            for place, (row, number, draw) in enumerate(scored):
                if draw:
                    tokens[number].append(chosen[place])
                else:
                    logits[number][row - step.stops[number]] = rows[place][:vocab]

        choices = [self._choices(x)[:, : self.spec.layers[x].mlp.top_k] for x in self._routers if routes]
        return [
            SegmentOutput(scores, [layer[stop - segment.wanted : stop] for layer in choices], drawn)
            for segment, stop, scores, drawn in zip(segments, step.stops, logits, tokens, strict=True)
        ]

    def _program(self, counts: Counts, *, cut: bool) -> str:
        """The program for one token routes inside a product, so the host cannot step in after its routers."""
        if counts.prompts or counts.tokens > TILE:
            return "prefill"
        return "batch" if cut or counts.tokens > 1 else "decode"

    def _launch(self, programs: tuple[str, ...], counts: Counts, observer: Observer | None) -> None:
        key = programs, counts, observer is not None
        if not (stages := self._graphs.pop(key, None)):
            launches = [launch for name in programs for launch in self.plan.programs[name]]
            link = partial(self.link, counts=counts, capture=not observer)
            cuts = self.plan.cuts(self.spec, launches)
            stages = self._stages(launches, cuts, link, observer is not None, self._stops_at_routers(counts))
            if len(self._graphs) >= _MOST_GRAPHS:
                self.memory.wait()  # A graph must not be destroyed while it runs.
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = stages
        self._run(stages, observer)

    def _stops_at_routers(self, counts: Counts) -> bool:
        return False

    def _upload_addresses(self, segments: Sequence[Segment]) -> None:
        """A state drops what is bound to it when its tensors move. So the same array means no change."""
        for state, *_ in segments:
            if ADDRESSES not in state.bound:
                addresses = [state.tensors[name].address for name in self.plan.addressed]
                state.bound[ADDRESSES] = np.array(addresses, np.int64)
        columns = [segment.state.bound[ADDRESSES] for segment in segments]
        if list(map(id, columns)) != list(map(id, self._addresses)):
            self._addresses = []
            table = np.zeros((len(self.plan.addressed), MOST_SEGMENTS), np.int64)
            table[:, : len(columns)] = np.transpose(columns)
            self.memory.upload(self.buffers[ADDRESSES], table)
            self._addresses = columns

    def _download_logits(self, count: int) -> NDArray[np.float32]:
        logits = self.buffers["logits"]
        return self.memory.download(logits.shaped(count, logits.shape[0] // MOST_SCORED))
