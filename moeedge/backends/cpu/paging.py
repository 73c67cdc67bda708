"""The experts that the CPU holds apart from their layers. The kernels page in those that do not fit."""

from __future__ import annotations

import ctypes
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.kernels.paging import FAILED, READING, READY, PagedExpert, PoolCounts, PoolState
from moeedge.backends.cpu.records import Arena, aligned_zeros
from moeedge.backends.cpu.threads import function_address, yield_address
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import Held
from moeedge.backends.experts.policy import ABSENT, LfuPolicy, Sizes
from moeedge.backends.experts.pool import READERS, Traffic
from moeedge.device.disk import ReadQueue
from moeedge.model.names import LayerNames
from moeedge.store.layout import PAGE_BYTES
from moeedge.store.pieces import Pieces

logger = logging.getLogger(__name__)


class HostPool:
    def __init__(
        self, files: LayerFiles, pieces: dict[int | None, Pieces], sizes: Sizes, held: Held, size: int | None
    ) -> None:
        """It may be asked for any expert that has a size. `held` says which of those it is to compute now.

        With no `size`, it has room for them all.
        """
        self.held, self.pages = held, size is not None
        shares = np.concatenate(files.manifest.expert_shares()) * np.concatenate(held)
        self.policy = policy = LfuPolicy(sizes, shares.tolist(), size or sum(map(sum, sizes)))
        self.memory = aligned_zeros(policy.pool, np.uint8, PAGE_BYTES)
        self._files, self._pieces = files, pieces
        self._states = np.zeros(len(policy.sizes), np.int64)
        self._read([each for each in policy.holders.tolist() if policy.sizes[each]])
        if self.pages:
            self._start_paging()

    @property
    def traffic(self) -> Traffic | None:
        return Traffic(*(int(self._counts[name][0]) for name in Traffic._fields)) if self.pages else None

    def place_of(self, layer: int, expert: int) -> NDArray[np.uint8]:
        """Returns an expert's bytes. In a pool that pages, they may be another's by the next pass."""
        number = self.policy.starts[layer] + expert
        return self.memory[self.policy.offsets[number] :][: self.policy.sizes[number]]

    def addresses(self, layer: int) -> dict[str, int]:
        """Returns where each of a layer's matrices lies now, by name."""
        names, found = LayerNames(layer), dict[str, int]()
        starts = self.memory.ctypes.data + self.policy.offsets[self.policy.of_layer(layer)]
        for expert, (gate_up, _) in enumerate(self._files.experts(layer)):
            start = int(starts[expert])
            found |= {names.gate_up(expert): start, names.down(expert): start + gate_up.size}
        return found

    def before_pass(self) -> None:
        if self.pages:
            self._error: BaseException | None = None
            if self._process != os.getpid():  # Reads that were under way at a fork never arrive here.
                self._states[self._states == READING], self._under_way[0] = FAILED, 0
                self._open_queue()

    def check_pass(self) -> None:
        if self.pages and self._error:
            raise self._error

    def note(self, tokens: int) -> None:
        """Tells the policy what this many tokens have chosen since the last call."""
        if self.pages:
            self.policy.note(self._choices, tokens)
            self._choices.fill(0)

    def _read(self, experts: list[int]) -> None:
        def read(number: int) -> None:
            layer, expert = self.policy.locate(number)
            self._pieces[layer].read(1 + expert, self.place_of(layer, expert))
            self._states[number] = READY

        with ThreadPoolExecutor(READERS) as readers:
            list(readers.map(read, experts))

    def _read_again(self) -> None:
        """The kernels call this, so it must not raise."""
        late = self._late[: self._counts["late"][0]]
        try:
            self._read(late[self._states[late] == FAILED].tolist())
        except BaseException as error:
            self._error = self._error or error
        self._name_files()

    def _start_paging(self) -> None:
        policy, count = self.policy, len(self.policy.sizes)
        self._experts, self._counts = self._describe_experts(), PoolCounts.zeros(1)
        self._name_files()
        self._choices, self._late = np.zeros((2, count), np.int64)
        self._under_way, self._context = np.zeros((2, 1), np.int64)
        self._callback = ctypes.CFUNCTYPE(None)(self._read_again)
        self._arena = Arena()
        self.state = self._arena.pack(
            PoolState,
            offsets=policy.offsets,
            frequency=policy.frequency,
            holders=policy.holders,
            experts=self._experts,
            states=self._states,
            needed_at=np.zeros(count, np.int64),
            choices=self._choices,
            queue=np.zeros(count, np.int64),
            late=self._late,
            counts=self._counts,
            under_way=self._under_way,
            memory=self.memory,
            context=self._context,
            read_again=function_address(self._callback),
            yield_core=yield_address(),
            **self._open_queue(),
        )

    def _open_queue(self) -> dict[str, int]:
        """Returns what the kernels call. With no context, `_read_again` does all the reading."""
        self._process, self._context[0] = os.getpid(), 0
        names = "syscall", "submit_number", "collect_number", "checksum"
        try:
            self._queue = queue = ReadQueue(4 * max(map(len, self.held)), self.memory)
            checksum = ctypes.CDLL(import_module("xxhash._xxhash").__file__).XXH3_64bits
        except (OSError, ImportError, AttributeError) as error:
            logger.warning(f"Experts will be read on threads, which is slower: {error}.")
            return dict.fromkeys(names, 0)
        self._context[0] = queue.context
        values = (
            function_address(queue.syscall),
            queue.submit_number,
            queue.collect_number,
            function_address(checksum),
        )
        return dict(zip(names, values, strict=True))

    def _describe_experts(self) -> NDArray[np.void]:
        policy = self.policy
        gate_ups, downs = zip(
            *(x for n in range(len(self.held)) for x in self._files.experts(n)), strict=True
        )
        experts = PagedExpert.zeros(len(policy.sizes))
        experts["number"], experts["size"] = range(len(experts)), policy.sizes
        experts["address"] = np.where(policy.offsets == ABSENT, 0, self.memory.ctypes.data + policy.offsets)
        experts["file_offset"], experts["gate_up_size"] = np.transpose([(x.offset, x.size) for x in gate_ups])
        for name, entries in ("gate_up_checksum", gate_ups), ("down_checksum", downs):
            experts[name] = np.array([int(each.xxh3, 16) for each in entries], np.uint64).view(np.int64)
        slots = [policy.slots[size] for size in policy.sizes]
        experts["first_slot"], experts["stop_slot"] = np.transpose([(x.start, x.stop) for x in slots])
        return experts

    def _name_files(self) -> None:
        for layer in range(len(self.held)):  # The low half is 0, which asks for a read.
            self._experts["operation_and_file"][self.policy.of_layer(layer)] = (
                self._pieces[layer].fileno() << 32
            )
