"""How many cores and how much memory this process may use."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each core that this process may use. A second on the same core only gets in the way."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    limits += [
        quota // period for quota, period in _limits(["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    ]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def return_freed_memory(*, from_now_on: bool = False) -> None:
    """glibc keeps freed memory for reuse, in each thread's own heap, which a budget cannot allow for."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.malloc_trim(0)
        if from_now_on:
            library.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
            library.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def free_memory() -> int:
    """The most that this process could hold, with what it has now."""
    limits = [limit for (limit,) in _limits(["memory.limit_in_bytes"], "memory.max")]
    return min([psutil.virtual_memory().available + resident_bytes(), *limits])


def _limits(first_version: list[str], second_version: str) -> list[list[int]]:
    """The numbers in these files, for this process's control group and those above it."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        files, inner = first_version if controllers else [second_version], Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with suppress(OSError):
                words = " ".join((_CGROUPS / controllers / folder / f).read_text() for f in files).split()
                if words[0].isdigit():  # No limit is "max" or -1.
                    found.append(list(map(int, words)))
    return found
