"""The CPU kernels behind the runtime's interface."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Observer, describe_threads
from moeedge.backends.cpu.compiler import describe_platform, load_kernels
from moeedge.backends.cpu.isa import Isa, choose_isa
from moeedge.backends.cpu.kernels.attention import PAGE, scratch_floats
from moeedge.backends.cpu.layout import LAYOUT
from moeedge.backends.cpu.needs import cpu_needs
from moeedge.backends.cpu.paging import PagedProgram
from moeedge.backends.cpu.pasts import CHUNK, HEAD_CHUNK
from moeedge.backends.cpu.program import Program
from moeedge.backends.cpu.recorder import Recorder
from moeedge.backends.cpu.threads import Threads
from moeedge.backends.cpu.weights import Weights
from moeedge.backends.experts.budget import MemoryLimits, fit_budget
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.pool import ExpertPool
from moeedge.backends.experts.usage import host_memory_use
from moeedge.device.limits import default_threads
from moeedge.model.decoder import run_body
from moeedge.store.folder import Folder


class CpuBackend:
    chunk = CHUNK
    observer: Observer | None = None

    def __init__(
        self, bundle: Folder, request: MemoryLimits, threads: int | None, isa: Isa | None = None
    ) -> None:
        isa, threads, self.spec = isa or choose_isa(), threads or default_threads(), bundle.manifest.spec
        self.description = f"cpu ({isa.name}, {describe_threads(threads)})"
        self.platform = describe_platform()
        kernels, split, room = load_kernels(isa), LayerFiles(LAYOUT, bundle.manifest), host_memory_use()
        self.context, pool_bytes, memory = fit_budget(
            cpu_needs(split, room.taken_with(request.reserved), threads), request, room.free
        )
        self.has_budget, self._weight_bytes = memory is not None, LAYOUT.bytes_per_token(bundle.manifest)

        weights = Weights(bundle, split, threads, with_experts=pool_bytes is None)
        team = Threads(kernels, threads, scratch_floats(isa, self.context))
        self._recorder = recorder = Recorder(self.spec, weights, isa, self.context, threads)
        self._residual, calls = run_body(recorder, self.spec), recorder.take_calls()
        self._run_body: Program | PagedProgram
        self.pool: ExpertPool | None = None
        if pool_bytes is None:
            self._run_body = Program(team, calls, self._residual, {x.route: x for x in recorder.routed})
        else:
            self._run_body = PagedProgram(
                team, calls, self._residual, recorder.routed, split, weights.pieces, pool_bytes
            )
            self.pool = self._run_body.pool
        self._head_inputs = recorder.rows("head inputs", self.spec.hidden)
        self._logits = recorder.logits(self._head_inputs)
        self._run_head = team.link(recorder.take_calls())
        self._wanted, self._past = slice(0), recorder.pasts.new()

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        self._read([self], tokens, [position], wanted)

    def read_together(
        self, forks: Sequence[CpuBackend], tokens: Sequence[int], positions: Sequence[int]
    ) -> None:
        self._read(forks, tokens, positions, len(tokens))

    def fork(self) -> CpuBackend:
        fork = copy(self)
        fork.forget()
        return fork

    def forget(self) -> None:
        self._past = self._recorder.pasts.new()

    def copy_cache(self, source: CpuBackend, length: int) -> None:
        pages = slice(-(-length // PAGE))
        self._past.pages[pages] = source._past.pages[pages]

    def logits(self) -> NDArray[np.float32]:
        residual = self._residual[self._wanted]
        logits = np.empty((len(residual), self.spec.vocab), np.float32)
        for start in range(0, len(residual), HEAD_CHUNK):
            rows = residual[start : start + HEAD_CHUNK]
            self._head_inputs[: len(rows)], self._recorder.pasts.head_rows[1] = rows, len(rows)
            self._run_head()
            logits[start : start + len(rows)] = self._logits[: len(rows)]
        return logits

    def routes(self) -> list[NDArray[np.int64]]:
        return [experts[self._wanted] for experts in self._recorder.routes]

    def save_state(self) -> NDArray[np.float32]:
        return self._past.state.copy()

    def restore_state(self, state: NDArray[np.float32]) -> None:
        self._past.state[:] = state

    def bytes_per_token(self, position: int) -> int:
        return self._weight_bytes + self.spec.past_bytes(position)

    def _read(
        self, forks: Sequence[CpuBackend], tokens: Sequence[int], positions: Sequence[int], wanted: int
    ) -> None:
        recorder, count = self._recorder, len(tokens)
        # The kernels trust these, so a caller's slip must stop here.
        assert 0 <= wanted <= count and 0 <= min(positions) <= max(positions) <= self.context - count // len(
            forks
        )
        assert min(tokens) >= 0 and max(tokens) < self.spec.vocab
        recorder.tokens[:count] = tokens
        recorder.pasts.set_batch([fork._past for fork in forks], positions, count, wanted)
        self._wanted = slice(count - wanted, count)
        self._run_body(count, self.observer)
