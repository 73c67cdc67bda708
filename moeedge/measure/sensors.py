"""Reads the machine's energy use, power mode and peak memory."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import mean
from time import perf_counter

import psutil
import pynvml

from moeedge.device import detect

_MONITORS = Path("/sys/class/hwmon")
_POWER_MODES = Path("/etc/nvpmodel.conf")
# A Jetson has either one power rail for the whole module, or several rails that add up to it.
_WHOLE_RAILS = {"VDD_IN", "VIN"}
_PART_RAILS = {"VDD_GPU_SOC", "VDD_GPU", "VDD_CPU_CV", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"}
_SAMPLE_SECONDS = 0.05


class Sensors:
    """The base class is for a machine with no sensors. A figure that is not available is None."""

    def power_mode(self) -> str | None:
        return None

    def power_advice(self) -> str | None:
        """What the user can do if the power mode slows the device."""
        return None

    def joules(self, work: Callable[[], None]) -> float | None:
        """Runs `work`, even if there is no sensor, and returns the energy that it used."""
        work()
        return None

    def gpu_bytes(self) -> int | None:
        """The GPU memory that all programs use together."""
        return None


class _Jetson(Sensors):
    def __init__(self, on_gpu: bool) -> None:
        labels = {path.read_text().strip(): path for path in _MONITORS.glob("*/in*_label")}
        names = labels.keys() & _WHOLE_RAILS or labels.keys() & _PART_RAILS
        self._rails = [(labels[name].parent, labels[name].name[2:].removesuffix("_label")) for name in names]
        self._on_gpu = on_gpu

    def power_mode(self) -> str | None:
        if not shutil.which("nvpmodel"):
            return None
        output = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, check=False).stdout
        return found[1].strip() if (found := re.search("Power Mode:(.+)", output)) else None

    def power_advice(self) -> str | None:
        listed = _POWER_MODES.read_text() if _POWER_MODES.exists() else ""
        numbers = {
            name: number for number, name in re.findall(r"(?m)^< *POWER_MODEL ID=(\d+) NAME=(\w+)", listed)
        }
        mode = self.power_mode()
        fastest = max(numbers, key=_rank_of_mode, default=None)
        if not (mode and fastest) or _rank_of_mode(mode) >= _rank_of_mode(fastest):
            return None
        return (
            "That lowers the clocks and may turn part of the GPU off, which slows both prompts and decoding. "
            f"`sudo nvpmodel -m {numbers[fastest]}` chooses {fastest}, the fastest."
        )

    def joules(self, work: Callable[[], None]) -> float | None:
        try:
            samples = [self._watts()]
        except OSError:  # Some JetPack releases let only root read the rails.
            return super().joules(work)
        done = threading.Event()

        def sample() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                samples.append(self._watts())

        threading.Thread(target=sample, daemon=True).start()
        started = perf_counter()
        work()
        done.set()
        return mean(samples) * (perf_counter() - started) or None

    def gpu_bytes(self) -> int | None:
        memory = psutil.virtual_memory()
        return memory.total - memory.available if self._on_gpu else None

    def _watts(self) -> float:
        return sum(
            int((folder / f"in{at}_input").read_text()) * int((folder / f"curr{at}_input").read_text()) / 1e6
            for folder, at in self._rails
        )


def _rank_of_mode(name: str) -> tuple[bool, bool, int]:
    """A mode's name has its watts, as in MODE_30W. MAXN and MAXN_SUPER have no power limit."""
    watts = re.search(r"(\d+)W", name)
    return "MAXN" in name, "SUPER" in name, int(watts[1]) if watts else 0


class _Nvml(Sensors):
    def __init__(self, gpu: detect.Gpu) -> None:
        pynvml.nvmlInit()
        # An index would not work: NVML orders GPUs differently from CUDA, and ignores CUDA_VISIBLE_DEVICES.
        self._gpu = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    def power_mode(self) -> str | None:
        milliwatts = self._query(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        return f"limited to {milliwatts / 1000:.0f} W" if milliwatts else None

    def power_advice(self) -> str | None:
        enforced = self._query(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        usual = self._query(pynvml.nvmlDeviceGetPowerManagementDefaultLimit)
        if not (enforced and usual and enforced < usual):
            return None
        return f"That is under its usual {usual / 1000:.0f} W. Plug a laptop in, and raise its power profile."

    def joules(self, work: Callable[[], None]) -> float | None:
        before = self._query(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        work()
        after = self._query(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return (after - before) / 1000 or None if before and after else None

    def gpu_bytes(self) -> int | None:
        return self._query(lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used)

    def _query(self, getter: Callable[[object], int]) -> int | None:
        with suppress(pynvml.NVMLError):  # Laptop GPUs do not support many of these queries.
            return getter(self._gpu)
        return None


def find_sensors(on_gpu: bool) -> Sensors:
    if detect.jetpack():
        return _Jetson(on_gpu)
    if on_gpu and (gpu := detect.find_gpu()):
        with suppress(pynvml.NVMLError):
            return _Nvml(gpu)
    return Sensors()


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # getrusage is not used on Linux, because a child process inherits its parent's peak there.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
