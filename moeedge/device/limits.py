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
    """Returns the number of physical cores that this process may use. Two threads on one core are slower."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    limits += [
        quota // period
        for quota, period in _cgroup_limits(["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    ]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def return_freed_memory(*, from_now_on: bool = False) -> None:
    """Gives freed memory back to the system. With `from_now_on`, later frees of large blocks do so too.

    glibc otherwise keeps freed memory in each thread's heap, and a memory budget cannot predict how much.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.malloc_trim(0)
        if from_now_on:
            library.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
            library.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def free_memory() -> int:
    """Returns the most memory that this process could hold, including what it holds now."""
    limits = [limit for (limit,) in _cgroup_limits(["memory.limit_in_bytes"], "memory.max")]
    return min([psutil.virtual_memory().available + resident_bytes(), *limits])


def _cgroup_limits(v1_files: list[str], v2_file: str) -> list[list[int]]:
    """Reads a limit from the cgroup v1 or v2 files, for this process's group and for each group above it."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        files = v1_files if controllers else [v2_file]
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with suppress(OSError):
                words = " ".join((_CGROUPS / controllers / folder / f).read_text() for f in files).split()
                if words[0].isdigit():  # A group with no limit has "max" or -1 here.
                    found.append(list(map(int, words)))
    return found
