"""Decoding many answers at once. It has no thread: whoever waits for a token runs the next step for all."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np

from moeedge.errors import NotFinite
from moeedge.runtime.context import Context
from moeedge.runtime.generation import Generation
from moeedge.runtime.slots import Slots

# Prompt tokens between two steps: fewer stall the others less, and more read each expert less often.
_PIECE = 192
# Without batching, routes may have to come from a GPU, so only one step in this many is counted.
_ROUTE_SAMPLING = 16

Running = list[tuple[Generation, Context]]


class Batcher:
    """It holds answers weakly, so one that its caller has dropped leaves at the next step."""

    def __init__(self, context: Context, sequences: int) -> None:
        self._context, self._slots = context, Slots(context, sequences)
        self.contexts = self._slots.all
        self.sequences = len(self.contexts)
        self._waiting = deque[weakref.ref[Generation]]()
        self._running: dict[Context, weakref.ref[Generation]] = {}  # The oldest comes first.
        self.failure: BaseException | None = None  # What the back end last raised, until it next works.
        self._turns, self._stepping = threading.Condition(), False

        mlps = [layer.mlp for layer in context.backend.spec.layers]
        self.experts = [(layer, expert) for layer, mlp in enumerate(mlps) for expert in range(mlp.routed)]
        self.generated, self.expert_tokens = 0, np.zeros(len(self.experts), np.int64)
        starts = np.cumsum([0, *(mlp.routed for mlp in mlps)])[:-1]
        self._first_experts = starts.repeat([mlp.router.top_k if mlp.router else 0 for mlp in mlps])

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, generation: Generation) -> None:
        self._waiting.append(weakref.ref(generation))

    def advance(self, generation: Generation) -> None:
        with self._turns:
            self._turns.wait_for(lambda: generation.has_news or not self._stepping)
            if generation.has_news:
                return
            self._stepping = True
        try:
            self.step()
        finally:
            with self._turns:
                self._stepping = False
                self._turns.notify_all()

    def step(self) -> None:
        with self._context.lock:
            self._admit()
            ready = self._read_prompts(self._within_memory())
            if self._context.batching and ready:
                self._decode_together(ready)
            elif ready:
                self._decode_alone(*ready[0])
            self._release()

    def _release(self) -> None:
        for slot, reference in list(self._running.items()):
            if not _alive(reference):
                del self._running[slot]
                self._slots.give_back(slot)

    def _admit(self) -> None:
        self._release()
        while self._waiting:
            if generation := _alive(self._waiting[0]):
                if not (slot := self._slots.take(generation.tokens)):
                    return
                self._running[slot] = self._waiting[0]
            self._waiting.popleft()

    def _within_memory(self) -> Running:
        """If there is no room to grow, the youngest goes back to wait, and reads its text again later."""
        running = [(each, slot) for slot, reference in self._running.items() if (each := reference())]
        while not all(self._slots.make_room(slot, len(each.tokens)) for each, slot in running):
            slot = running.pop()[1]
            self._waiting.appendleft(self._running.pop(slot))
            self._slots.give_back(slot)
        return running

    def _read_prompts(self, running: Running) -> Running:
        """Gives those that lack only their last token."""
        ready, decoding = [], any(len(each.tokens) > each.prompt_tokens for each, _ in running)
        left = _PIECE if decoding else self._context.backend.chunk
        for generation, slot in running:
            with _failing(generation), self._watching():
                started, cached = perf_counter(), slot.rewind(generation.tokens)
                read = slot.read_ahead(generation.tokens, left) if cached + 1 < len(generation.tokens) else 0
                generation.note_prefill(cached, perf_counter() - started)
                left -= read
                if cached + read + 1 == len(generation.tokens):
                    ready.append((generation, slot))
        return ready

    def _decode_together(self, ready: Running) -> None:
        started, generations = perf_counter(), [generation for generation, _ in ready]
        with _failing(*generations):
            with self._watching():
                rows = self._context.next_logits_of(
                    [slot for _, slot in ready], [each.tokens for each in generations]
                )
            self._count(len(ready), 1)
            for (generation, slot), logits in zip(ready, rows, strict=True):
                with _failing(generation):
                    generation.accept(
                        generation.sampler.choose(slot.finite(logits)), perf_counter() - started
                    )

    def _decode_alone(self, generation: Generation, slot: Context) -> None:
        started = perf_counter()
        with _failing(generation):
            tokens, sampler = generation.tokens, generation.sampler
            with self._watching():
                found = slot.next_logits(tokens) if sampler.needs_logits else slot.next_token(tokens, sampler)
            token = found if isinstance(found, int) else sampler.choose(found)
            generation.accept(token, perf_counter() - started)
            self._count(1, 0 if self.generated % _ROUTE_SAMPLING else _ROUTE_SAMPLING)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except NotFinite:
            raise
        except Exception as error:
            self.failure = error
            raise

    def _count(self, tokens: int, weight: int) -> None:
        self.generated, self.failure = self.generated + tokens, None
        if weight and self.experts:
            chosen = np.concatenate(self._context.backend.routes(), axis=1) + self._first_experts
            self.expert_tokens += weight * np.bincount(chosen.ravel(), minlength=len(self.experts))


def _alive(reference: weakref.ref[Generation]) -> Generation | None:
    generation = reference()
    return generation if generation and not generation.stop_reason else None


@contextmanager
def _failing(*generations: Generation) -> Iterator[None]:
    """An error ends only the answers that it touches."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        for generation in generations:
            generation.fail(error)
