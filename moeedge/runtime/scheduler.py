"""The one loop that runs the model: it chooses segments, calls `forward`, and hands out the results."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend, Following, Segment, SegmentOutput
from moeedge.backends.state import whole_pages
from moeedge.errors import MoeEdgeError, NotFinite
from moeedge.runtime.prefix_cache import PrefixCache, Slot
from moeedge.runtime.request import Request
from moeedge.runtime.step_cost import StepCost

# Prompt tokens in a step that others wait for. Fewer delay them less, and more read each expert less often.
_SHARED_PREFILL = 192
# The oldest prompt always gets this part of a step's prompt tokens, so that short ones cannot starve it.
_OLDEST_SHARE = 1 / 4
_MOST_WITH_DRAFTS = 64  # Drafts do not take a step past this many tokens.
_MTP_TRIAL_EVERY = 16  # An MTP head that does not pay still guesses this often, in case that changes.


class Result(NamedTuple):
    """What one request got from a step."""

    tokens: int
    routes: Sequence[NDArray[np.integer]]  # For each routed layer, [tokens, top_k], if they were asked for.


class Scheduler:
    """It has no thread of its own: whoever waits for a result runs the next step for all."""

    def __init__(self, backend: Backend, sequences: int | None) -> None:
        """Without `sequences` there is no queue, and a request runs only while its caller waits for it."""
        self.sequences = sequences
        self.speculates = backend.longest_answer > 1
        self.running = 0  # The requests that had a slot in the last step, and are not done.
        self.failure: Exception | None = None  # What the back end last raised, until it next works.
        self._backend: Backend | None = backend
        self._cache = PrefixCache(backend, sequences or 1)
        self._cost = StepCost()
        # The references are weak, so a request that its caller has dropped leaves at the next step.
        self._queue: list[weakref.ref[Request]] = []
        self._receiving: Request | None = None
        self._lock, self._next_in_line = threading.RLock(), threading.RLock()

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise MoeEdgeError("This model has been closed. Load it again.")
        return self._backend

    def add(self, request: Request) -> None:
        if self.sequences:
            self._queue.append(weakref.ref(request))

    def run_until(self, request: Request, ready: Callable[[], bool]) -> None:
        if not self.sequences:
            with self._lock:
                while not ready():
                    self._step([request], routes=False)
        while not ready():
            # Python's locks are not fair. The second lock lets a waiting thread look at its own result
            # before the thread that has just stepped takes the first lock again.
            with self._next_in_line, self._lock:
                if ready():
                    return
            self.step()

    def step(self, routes: bool = False) -> list[Result]:
        """Runs one forward pass for the oldest requests. A request that wanted no logits has no result."""
        with self._lock:
            return self._step(self._oldest_requests(), routes)

    def clear_cache(self) -> None:
        with self._lock:
            for slot in self._cache.slots:
                slot.clear()

    def close(self) -> None:
        with self._lock:
            self._backend = None
            self._cache.slots = []

    def _oldest_requests(self) -> list[Request]:
        requests: list[Request] = []
        while len(requests) < min(len(self._queue), len(self._cache.slots)):
            request = self._queue[len(requests)]()
            if request and not request.done:
                requests.append(request)
            else:
                del self._queue[len(requests)]
        return requests

    def _step(self, requests: Sequence[Request], routes: bool) -> list[Result]:
        backend, started = self.backend, perf_counter()
        if self._receiving:  # Its sampler and its text may each have taken only part of the last result.
            self._receiving.fail(MoeEdgeError("An interrupt came in the middle of this answer. Ask again."))
            self._receiving = None
            return []
        batch: dict[Request, Segment] = {}
        try:
            slots = self._cache.assign(requests)
            batch = _choose_segments(slots, backend)
            only_answers = all(segment.is_answer for segment in batch.values())
            drafted = self._add_drafts(batch) if self.speculates and only_answers else []
            for request in batch:
                slots[request].begin_forward()
            for request in drafted:
                slots[request].state.save_before_draft()
            routes = routes or any(request.wants_routes for request in batch)
            outputs = backend.forward(list(batch.values()), routes=routes) if batch else []
        except Exception as error:
            self.failure, self.running = error, 0
            for request in batch or requests:
                request.fail(error)
            return []
        if batch and only_answers:
            tokens = sum(len(segment.tokens) for segment in batch.values())
            self._cost.note(tokens, perf_counter() - started, drafted=tokens > len(batch))
        results = []
        for (request, segment), output in zip(batch.items(), outputs, strict=True):
            self.failure = None
            if used := self._hand_out(request, slots[request], segment, output, started):
                results.append(Result(used, [layer[:used] for layer in output.routes]))
        self.running = sum(not request.done for request in slots)
        if backend.has_mtp and any(request.drafter and not request.done for request in batch):
            self._predict(batch, perf_counter() - started)
        return results

    def _predict(self, batch: dict[Request, Segment], step_seconds: float) -> None:
        """The head's layer always runs, to fill its KV cache. A guess costs more, so it must pay."""
        following = []
        for request, (state, position, tokens, *_) in batch.items():
            after = request.tokens[position + 1 : position + 1 + len(tokens)]
            wanted = False
            if request.drafter and request.is_answering and position + len(after) + 1 == len(request.tokens):
                chances, replayed = [request.drafter.mtp_chance], int(bool(state.irreversible))
                pays = self._cost.choose(chances, 1, 1.0, replayed, math.inf, self._cost.mtp_share).length
                wanted = not request.done and bool(pays or len(request.tokens) % _MTP_TRIAL_EVERY == 0)
            following.append(Following(after, wanted))
        started = perf_counter()
        try:
            guesses = self.backend.predict(following)
        except Exception as error:
            self.failure = error
            for request in batch:
                request.fail(error)
            return
        for request, guess in zip(batch, guesses, strict=True):
            if request.drafter and guess is not None:
                request.drafter.predicted = guess
        if any(each.wanted for each in following):
            self._cost.note_mtp((perf_counter() - started) / step_seconds)

    def _add_drafts(self, batch: dict[Request, Segment]) -> list[Request]:
        """Lengthens the segments where that should give more tokens a second. Returns their requests."""
        backend, drafted = self.backend, []
        tokens, gained = sum(len(segment.tokens) for segment in batch.values()), float(len(batch))
        for request, segment in batch.items():
            # Memory was set aside for the tokens so far, which is up to the end of their page.
            room = min(whole_pages(len(request.tokens)), backend.context - 1) - len(request.tokens)
            most = min(backend.longest_answer - len(segment.tokens), _MOST_WITH_DRAFTS - tokens, room)
            if not request.drafter:
                continue
            draft, replayed = request.propose(most), len(segment.tokens) * bool(segment.state.irreversible)
            length, accepted, price = self._cost.choose(
                draft.chances, tokens, gained, replayed, request.drafter.allowance
            )
            if length:
                longer = [*segment.tokens, *draft.tokens[:length]]
                batch[request] = segment._replace(tokens=longer, wanted=1 + length)
                tokens, gained = tokens + length, gained + accepted
                request.drafter.allowance -= price
                drafted.append(request)
        return drafted

    def _hand_out(
        self, request: Request, slot: Slot, segment: Segment, output: SegmentOutput, started: float
    ) -> int:
        """Returns how many of the wanted rows were used. An error here ends only this request."""
        used = segment.wanted
        try:
            if not output.finite:
                slot.release()  # A mask does not hide a NaN, so none may stay in the KV cache.
                raise NotFinite(
                    f"The model's logits are not finite on {self.backend.description}: a value overflowed. "
                    "Check the original checkpoint with --backend reference."
                )
            slot.end_forward(segment.tokens)
            self._receiving = request
            request.accept(segment, output, started)
            # What the slot holds past the answer's last token but one was a wrong draft.
            if segment.is_answer and (unused := len(slot.tokens) - len(request.tokens) + 1) > 0 and used > 1:
                used = max(1, used - unused)
                slot.drop_draft(segment.position, len(request.tokens) - 1)
            slot.owner = request.number
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            request.fail(error)
        self._receiving = None
        return used


def _choose_segments(slots: dict[Request, Slot], backend: Backend) -> dict[Request, Segment]:
    """Prompts come first and decoded tokens last, as the last layer skips the rows before any wanted one."""
    missing = {request: len(request.tokens) - len(slot.tokens) for request, slot in slots.items()}
    decoding = {request: 1 for request, count in missing.items() if count == 1}
    for request, count in missing.items():  # After a wrong draft, a recurrent state lacks a few tokens more.
        fits = count <= backend.longest_answer and sum(decoding.values()) + count <= 2 * _MOST_WITH_DRAFTS
        if request.is_answering and fits:
            decoding[request] = count
    prompts = {request: count for request, count in missing.items() if request not in decoding}
    multiple, segments = backend.prompt_multiple, {}
    for request, count in (_share_prefill(prompts, backend.chunk, bool(decoding)) | decoding).items():
        slot = slots[request]
        start = len(slot.tokens)
        stop = slot.next_stop(min(len(request.tokens), request.first_wanted + request.most_wanted))
        if start + count < stop:  # The step is full. What is left over must still be run as a prompt.
            stop = start + min(count, stop - start - multiple) // multiple * multiple
        if stop <= start:
            continue
        wanted = max(0, stop - request.first_wanted)
        draw = request.draw() if wanted else None
        is_answer = request in decoding and request.is_answering and wanted == 1
        segments[request] = Segment(slot.state, start, request.tokens[start:stop], wanted, draw, is_answer)
    return segments


def _share_prefill(prompts: dict[Request, int], chunk: int, decoding: bool) -> dict[Request, int]:
    """Shares a step's prompt tokens out, given how many each request lacks. The shortest prompt goes first.

    So a short request starts at once behind long ones, and of equal ones the oldest finishes soonest.
    """
    if not prompts:
        return {}
    # The step is no longer than the shortest prompt needs, so that the first token of that one comes soon.
    enough = 0 if decoding else round(min(prompts.values()) / (1 - _OLDEST_SHARE))
    budget = min(chunk, max(_SHARED_PREFILL, enough))
    oldest = next(iter(prompts))
    counts = {oldest: min(prompts[oldest], int(budget * _OLDEST_SHARE))}
    for request in sorted(prompts, key=prompts.__getitem__):
        left = budget - sum(counts.values())
        counts[request] = min(prompts[request], counts.get(request, 0) + left)
    return {request: count for request, count in counts.items() if count}
