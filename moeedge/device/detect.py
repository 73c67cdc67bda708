"""Which device this is. It asks the driver directly, so that it works before any extra is installed."""

from __future__ import annotations

import ctypes
import re
import sys
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from moeedge.device.target import Target, known_targets
from moeedge.errors import MoeEdgeError

_BOARD, _TEGRA_RELEASE = Path("/proc/device-tree/model"), Path("/etc/nv_tegra_release")
_JETPACKS = {"35": "5", "36": "6", "38": "7", "39": "7"}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # From CUdevice_attribute.


class Gpu(NamedTuple):
    name: str
    sm: int
    memory_bytes: int
    driver_cuda: tuple[int, int]  # The newest CUDA that the driver runs.
    uuid: str = ""


def find_gpu() -> Gpu | None:
    """The first that CUDA_VISIBLE_DEVICES leaves."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    identity = ctypes.create_string_buffer(16)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDeviceGetUuid(identity, device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if failed:
        return None
    cuda = version.value // 1000, version.value % 1000 // 10
    return Gpu(
        name.value.decode(),
        10 * major.value + minor.value,
        memory.value,
        cuda,
        f"GPU-{UUID(bytes=identity.raw)}",
    )


def require_gpu(backend: str, remedy: str) -> Gpu:
    if gpu := find_gpu():
        return gpu
    raise MoeEdgeError(
        f"The {backend} back end needs an NVIDIA GPU, and none was found. Run `moeedge doctor`, or {remedy}."
    )


def board_name() -> str | None:
    return _BOARD.read_text().rstrip("\0\n") if _BOARD.exists() else None


def jetpack() -> str | None:
    found = _TEGRA_RELEASE.exists() and re.search(r"R(\d+).*?REVISION: ([\d.]+)", _TEGRA_RELEASE.read_text())
    return f"{_JETPACKS.get(found[1], 'unknown')} (Jetson Linux {found[1]}.{found[2]})" if found else None


def detect_target() -> Target:
    """The known target that names this GPU most closely, or one made for it."""
    gpu, known = find_gpu(), known_targets()
    if gpu is None:
        return known["cpu"]
    names = f"{board_name()} {gpu.name}"
    fitting = [each for each in known.values() if gpu.sm in each.sm and str(each.detected_by) in names]
    if fitting:
        return max(fitting, key=lambda target: len(str(target.detected_by)))
    return Target(
        f"sm{gpu.sm}", gpu.name, engines="tensorrt", sm=(gpu.sm,), memory_gb=gpu.memory_bytes / 2**30
    )
