"""The CPU kernels behind the runtime's interface."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Following, Observer, Segment, SegmentOutput, describe_threads
from moeedge.backends.cpu.batch import CHUNK, HEAD_CHUNK
from moeedge.backends.cpu.compiler import describe_platform, load_kernels
from moeedge.backends.cpu.isa import Isa, choose_isa
from moeedge.backends.cpu.kernels.attention import scratch_floats
from moeedge.backends.cpu.needs import cpu_needs
from moeedge.backends.cpu.packed_state import DEFAULT_KV_TYPE, PackedState
from moeedge.backends.cpu.paging import HostPool
from moeedge.backends.cpu.recorder import Recorder
from moeedge.backends.cpu.threads import Threads
from moeedge.backends.cpu.weights import Weights
from moeedge.backends.experts.budget import MemoryLimits, fit_budget
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import OtherRanks
from moeedge.backends.experts.pool import Traffic
from moeedge.backends.experts.usage import host_memory_use
from moeedge.backends.recorded import Cut, RecordedBackend, Stage
from moeedge.backends.state import SequenceState, whole_pages
from moeedge.device.limits import default_threads
from moeedge.device.memory import HostMemory, Tensor
from moeedge.model.decoder import run_body, run_mtp
from moeedge.store.folder import Folder
from moeedge.store.sizes import bytes_per_token


class CpuBackend(RecordedBackend):
    chunk = CHUNK
    batches = True
    longest_answer = 24

    def __init__(
        self,
        bundle: Folder,
        limits: MemoryLimits,
        threads: int | None,
        isa: Isa | None = None,
        ranks: OtherRanks | None = None,
    ) -> None:
        isa = isa or choose_isa()
        sharing = ranks.on_this_host if ranks else 1
        threads = threads or max(1, default_threads() // sharing)
        self.spec = bundle.manifest.spec
        self.kv_dtype = kv_type = limits.kv_cache or DEFAULT_KV_TYPE
        self.description = (
            f"cpu ({isa.name}, {describe_threads(threads)}{f', {ranks.count} ranks' if ranks else ''})"
        )
        self.platform = describe_platform()
        self.memory = HostMemory()

        kernels = load_kernels(isa)  # First, so that a budget counts what the compiler has taken.
        files = LayerFiles(bundle.manifest)
        self.weight_bytes = bytes_per_token(bundle.manifest)
        use = host_memory_use()
        states = PackedState(self.spec, kv_type, limits.context).states
        needs = cpu_needs(files, states, use.taken_with(limits.reserved), threads)
        held = ranks.own_experts(bundle.manifest) if ranks else files.all_held()
        if ranks:  # Its messages take about as much again as the parts.
            needs = needs._replace(
                fixed=needs.fixed + 2 * needs.paging, paging=0, experts=files.sizes_of(held)
            )
        self.context, pool_bytes, self.spare_bytes = allocation = fit_budget(
            needs, limits, use.free // sharing
        )
        is_whole = pool_bytes is None and not ranks
        weights = Weights(bundle, files, threads, with_experts=is_whole)
        self._pool = None if is_whole else HostPool(files, weights.pieces, needs.experts, held, pool_bytes)
        if is_whole and files.mtp_file and files.has_room_for_mtp(allocation):
            weights.load_mtp(bundle, files.mtp_file)
            self.has_mtp = True
        self._state = PackedState(self.spec, kv_type, limits.context, with_mtp=self.has_mtp)
        self._threads = Threads(kernels, threads, scratch_floats(isa))

        self._recorder = recorder = Recorder(
            self.spec, weights, isa, self._state, self.context, threads, self._pool
        )
        self._residual_rows = run_body(recorder, self.spec)
        # These are copies, because recording the MTP head adds to them.
        self._cuts, self._routed = list(recorder.cuts), dict(recorder.routed)
        self._calls = recorder.take_calls()
        self._lengths: list[int] = []  # Those of the last segments.
        if self.has_mtp:
            self._mtp_rows = run_mtp(recorder, self.spec, self._residual_rows)
            self._run_mtp = self._threads.link(recorder.take_calls())
        self._linked: dict[bool, list[Stage]] = {}
        self._head_inputs = recorder.rows("head inputs", self.spec.hidden)
        self._head_outputs = recorder.logits(self._head_inputs)
        self._run_head = self._threads.link(recorder.take_calls())
        self._ranks = ranks
        if ranks:
            routed = self._routed.items()
            self._own_experts = {layer: self._threads.link(each.own_calls) for layer, each in routed}
            ranks.meet(bundle.manifest)

    @property
    def traffic(self) -> Traffic | None:
        return self._pool.traffic if self._pool else None

    def new_state(self) -> SequenceState:
        return SequenceState(self.memory, self._state.states, whole_pages, whole_pages(self.context))

    def _forward(
        self, segments: Sequence[Segment], routes: bool, observer: Observer | None
    ) -> list[SegmentOutput]:
        recorder, observed = self._recorder, observer is not None
        if observed not in self._linked:
            link, at_routers = self._threads.link, self._ranks is not None
            self._linked[observed] = self._stages(self._calls, self._cuts, link, observed, at_routers)
        self._lengths = [len(segment.tokens) for segment in segments]
        wanted_rows = recorder.inputs.set(segments)
        if pool := self._pool:
            pool.before_pass()
        self._run(self._linked[observed], observer)
        if pool:
            pool.note(sum(self._lengths))
            pool.check_pass()
        logits = self._logits(np.concatenate([self._residual_rows[rows] for rows in wanted_rows]))
        outputs = []
        for segment, rows in zip(segments, wanted_rows, strict=True):
            chosen = [each.chosen[rows, : each.top_k] for each in self._routed.values()] if routes else ()
            outputs.append(SegmentOutput(logits[: segment.wanted], chosen))
            logits = logits[segment.wanted :]
        return outputs

    def predict(self, following: Sequence[Following]) -> list[int | None]:
        tokens: list[int] = []
        rows = []
        for own, length in zip(following, self._lengths, strict=True):
            rows += [len(tokens) + len(own.tokens) - 1] * own.wanted
            tokens += own.padded(length)
        self._recorder.inputs.tokens[: len(tokens)] = tokens
        self._run_mtp()
        guesses = iter(self._logits(self._mtp_rows[rows]).argmax(1).tolist())
        return [next(guesses) if own.wanted else None for own in following]

    def _logits(self, residual: NDArray[np.float32]) -> NDArray[np.float32]:
        logits = np.empty((len(residual), self.spec.vocab), np.float32)
        for start in range(0, len(residual), HEAD_CHUNK):
            rows = residual[start : start + HEAD_CHUNK]
            self._head_inputs[: len(rows)] = rows
            self._recorder.inputs.head_rows[1] = len(rows)
            self._run_head()
            logits[start : start + len(rows)] = self._head_outputs[: len(rows)]
        return logits

    def _residual(self, cut: Cut) -> NDArray[np.float32]:
        return self._residual_rows[: self._recorder.inputs.all_rows[1]]

    def _routing(self, layer: int) -> tuple[Tensor, Tensor]:
        routed, count = self._recorder.routed[layer], int(self._recorder.inputs.all_rows[1])
        chosen, gates = (Tensor(x.ctypes.data, x.shape, x.dtype) for x in (routed.chosen, routed.gates))
        return chosen.rows(count), gates.rows(count)

    def _after_router(self, layer: int, guessed: int | None) -> None:
        if self._ranks:
            routed = self._routed[layer]
            first, count = routed.batch[:2].tolist()  # The last layer routes only the wanted rows.
            rows, choices = self._residual_rows[first : first + count], routed.chosen[first : first + count]
            parts = self._recorder.parts[first * choices.shape[1] :]
            self._ranks.exchange(layer, rows, choices, parts, self._own_experts[layer])
