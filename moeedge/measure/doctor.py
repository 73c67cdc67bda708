"""Finds what this machine can run, and what to install for the rest."""

from __future__ import annotations

import platform
from collections.abc import Callable, Collection
from importlib import metadata

import psutil
from msgspec import Struct

from moeedge.backends.cpu.isa import choose_isa
from moeedge.backends.engines.ort_runner import import_onnxruntime
from moeedge.backends.engines.trt_library import TensorRt
from moeedge.device import detect
from moeedge.device.limits import default_threads
from moeedge.errors import MoeEdgeError, import_extra, install_line
from moeedge.measure.sensors import find_sensors

_PACKAGES = (
    "moeedge",
    "llvmlite",
    "torch",
    "triton",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "cuda-bindings",
)


class Ability(Struct):
    usable: bool
    detail: str  # If usable, the device or library version. If not, what is missing and how to get it.


class Diagnosis(Struct):
    system: str
    cores: int
    memory_gb: float
    board: str | None
    gpu: str | None
    driver: str | None
    jetpack: str | None
    power_mode: str | None
    power_advice: str | None  # Set only if the power mode slows the device.
    target: str
    libraries: dict[str, str | None]
    backends: dict[str, Ability]
    tools: dict[str, Ability]


def diagnose(only: Collection[str] | None = None) -> Diagnosis:
    """If `only` is given, only those back ends are checked, so the others' libraries are not imported."""
    gpu = detect.find_gpu()
    sensors = find_sensors(on_gpu=True)
    backends = {
        "cpu": lambda: choose_isa().name,
        "reference": _torch,
        "cuda": _cuda,
        "onnxruntime": _onnxruntime,
        "tensorrt": _tensorrt,
    }
    tools = {
        "quantize, eval": _torch,
        "export": _onnx,
        "build for cuda": _triton,
        "build --target rtx": _rtx_builder,
    }
    return Diagnosis(
        system=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        cores=default_threads(),
        memory_gb=round(psutil.virtual_memory().total / 2**30, 1),
        board=detect.board_name(),
        gpu=str(gpu) if gpu else None,
        driver=_driver(gpu) if gpu else None,
        jetpack=detect.jetpack(),
        power_mode=sensors.power_mode(),
        power_advice=sensors.power_advice(),
        target=detect.detect_target().name,
        libraries={name: _installed_version(name) for name in _PACKAGES},
        backends={name: _ability(check) for name, check in backends.items() if not only or name in only},
        tools={name: _ability(check) for name, check in tools.items() if not only},
    )


def _driver(gpu: detect.Gpu) -> str:
    return " ".join(filter(None, [detect.driver_release(), "for CUDA {}.{}".format(*gpu.driver_cuda)]))


def _ability(check: Callable[[], str]) -> Ability:
    try:
        return Ability(True, check())
    except MoeEdgeError as error:
        return Ability(False, str(error))


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _torch() -> str:
    if not (
        _installed_version("torch") and _installed_version("transformers")
    ):  # Importing them would take seconds.
        raise MoeEdgeError(f"It needs the 'convert' extra. {install_line('convert')}")
    return f"torch {_installed_version('torch')}"


def _triton() -> str:
    return f"triton {import_extra('triton', 'convert', 'It runs only on Linux, and').__version__}"


def _cuda() -> str:
    gpu = detect.find_gpu()
    if gpu is None:
        raise MoeEdgeError(f"It needs an NVIDIA GPU. {install_line('cuda')}")
    import_extra("cuda.bindings.driver", "cuda", "It")
    return f"SM {gpu.sm}"


def _onnx() -> str:
    return f"onnx {import_extra('onnx', 'convert', 'It').__version__}"


def _onnxruntime() -> str:
    gpu = detect.find_gpu()
    providers = import_onnxruntime("It").get_available_providers()
    if gpu and "CUDAExecutionProvider" not in providers:
        return f"on the CPU only. For the GPU, uninstall onnxruntime. {install_line('onnxruntime-gpu')}"
    return f"on {gpu.name if gpu else 'the CPU'}"


def _rtx_builder() -> str:
    return f"tensorrt-rtx {import_extra('tensorrt_rtx', 'tensorrt-rtx', 'It').__version__}"


def _tensorrt() -> str:
    gpu = detect.find_gpu()
    library = detect.detect_target().engines
    if not (gpu and library):
        raise MoeEdgeError(
            f"It needs an NVIDIA GPU. {install_line('tensorrt-rtx')}, or on a Jetson '.[tensorrt]'"
        )
    import_extra("cuda.bindings.driver", library, "It")
    return str(TensorRt(library, (gpu.sm,), gpu.name).stamp)
