"""What a budget counts on each kind of device: what is taken already, and what is free."""

from __future__ import annotations

from typing import NamedTuple

from moeedge.device import detect, limits
from moeedge.device.cuda import Cuda
from moeedge.device.memory import Memory

# Python and sampling take about this much more as they run.
_SLACK_BYTES = 24 << 20
# The driver does not say what its context takes, so this is an allowance.
GPU_CONTEXT_BYTES = 300 << 20


class MemoryUse(NamedTuple):
    taken: int
    free: int
    discrete: bool = False

    def taken_with(self, host_bytes: int) -> int:
        """A discrete GPU's budget does not count the host's memory."""
        return self.taken + (0 if self.discrete else host_bytes)


def host_memory_use() -> MemoryUse:
    limits.return_freed_memory()
    return MemoryUse(limits.resident_bytes() + _SLACK_BYTES, limits.free_memory())


def memory_use(memory: Memory) -> MemoryUse:
    if not isinstance(memory, Cuda):
        return host_memory_use()
    if detect.require_gpu("cuda", "build for --target cpu").integrated:
        host = host_memory_use()
        return MemoryUse(host.taken + GPU_CONTEXT_BYTES, host.free + GPU_CONTEXT_BYTES)
    return MemoryUse(GPU_CONTEXT_BYTES, memory.free_bytes() + GPU_CONTEXT_BYTES, discrete=True)
