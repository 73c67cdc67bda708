"""The CPU kernels behind the runtime's interface."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import describe_threads
from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.isa import Isa, choose_isa
from moeedge.backends.cpu.kernels.attention import scratch_floats
from moeedge.backends.cpu.layout import LAYOUT
from moeedge.backends.cpu.pasts import CHUNK, HEAD_CHUNK
from moeedge.backends.cpu.recorder import Recorder
from moeedge.backends.cpu.threads import Threads
from moeedge.backends.cpu.weights import Weights
from moeedge.device.cores import default_threads
from moeedge.model.decoder import run_body
from moeedge.store.folder import Folder


class CpuBackend:
    chunk = CHUNK

    def __init__(self, bundle: Folder, *, context: int, threads: int | None, isa: Isa | None = None) -> None:
        isa, threads, spec = isa or choose_isa(), threads or default_threads(), bundle.manifest.spec
        self.spec, self.context = spec, context
        self.description = f"cpu ({isa.name}, {describe_threads(threads)})"
        self._weights, self._weight_bytes = Weights(bundle, threads), LAYOUT.bytes_per_token(bundle.manifest)
        team = Threads(load_kernels(isa), threads, scratch_floats(isa, context))
        self._recorder = recorder = Recorder(spec, self._weights, isa, context, threads)
        self._residual = run_body(recorder, spec)
        self._run_body = team.link(recorder.take_calls())
        self._head_inputs = recorder.rows("head inputs", spec.hidden)
        self._logits = recorder.logits(self._head_inputs)
        self._run_head = team.link(recorder.take_calls())
        self._wanted, self._past = slice(0), recorder.pasts.new()

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        recorder, count = self._recorder, len(tokens)
        # The kernels trust these, so a caller's slip must stop here.
        assert 0 <= wanted <= count and 0 <= position <= self.context - count
        assert min(tokens) >= 0 and max(tokens) < self.spec.vocab
        recorder.tokens[:count] = tokens
        recorder.pasts.set_batch([self._past], [position], count, wanted)
        self._wanted = slice(count - wanted, count)
        self._run_body()

    def logits(self) -> NDArray[np.float32]:
        residual = self._residual[self._wanted]
        logits = np.empty((len(residual), self.spec.vocab), np.float32)
        for start in range(0, len(residual), HEAD_CHUNK):
            rows = residual[start : start + HEAD_CHUNK]
            self._head_inputs[: len(rows)], self._recorder.pasts.head_rows[1] = rows, len(rows)
            self._run_head()
            logits[start : start + len(rows)] = self._logits[: len(rows)]
        return logits

    def routes(self) -> list[NDArray[np.int32]]:
        return [experts[self._wanted].astype(np.int32) for experts in self._recorder.routes]

    def save_state(self) -> NDArray[np.float32]:
        return self._past.state.copy()

    def restore_state(self, state: NDArray[np.float32]) -> None:
        self._past.state[:] = state

    def bytes_per_token(self, position: int) -> int:
        return self._weight_bytes + self.spec.past_bytes(position)
