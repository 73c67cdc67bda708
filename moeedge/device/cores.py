"""How many threads this process can keep busy."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each core that this process may use. A second on the same core only gets in the way."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def _quotas() -> list[int]:
    """In whole cores, of this process's control group and those above it, in either version's files."""
    quotas = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with suppress(OSError):
                quota, period = " ".join(
                    (_CGROUPS / controllers / folder / f).read_text() for f in files
                ).split()
                if quota.isdigit():  # No limit is "max" or -1.
                    quotas.append(int(quota) // int(period))
    return quotas
