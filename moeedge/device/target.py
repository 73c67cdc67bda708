"""What a bundle is built for."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from moeedge.errors import MoeEdgeError
from moeedge.model.fields import Count, Frozen, Positive
from moeedge.model.files import read_text

Library = Literal["tensorrt", "tensorrt-rtx"]


class PowerMode(Frozen, frozen=True):
    """A slower setting of a device. What it leaves out is the same as in the fastest."""

    name: str
    multiprocessors: Count | None = None
    clock_mhz: Positive | None = None
    bandwidth_gb_per_s: Positive | None = None


class Target(Frozen, frozen=True):
    name: str = ""
    description: str = ""
    software: str = ""
    engines: Library | None = None  # TensorRT-RTX builds anywhere, and TensorRT only on the device.
    sm: tuple[Annotated[int, msgspec.Meta(ge=70, le=999)], ...] = ()
    memory_gb: Positive | None = None
    usable_gb: Positive | None = None  # The memory that the system leaves free, if that is known.
    bandwidth_gb_per_s: Positive | None = None
    multiprocessors: Count | None = None  # The kernels' grids are chosen to fill them.
    clock_mhz: Positive | None = None  # The GPU's.
    power_modes: tuple[PowerMode, ...] = ()  # The figures above are for the fastest mode.
    detected_by: str | None = None  # A part of the board's or the GPU's name.

    def __post_init__(self) -> None:
        if bool(self.sm) != bool(self.engines):
            raise ValueError("a GPU needs both `sm` and `engines`, and a CPU neither")


def known_targets() -> dict[str, Target]:
    paths = sorted(Path(str(files("moeedge.targets"))).glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: _read(path) for path in paths}


def find_target(name: str) -> Target:
    if name.lower().endswith(".toml"):
        return _read(Path(name))
    known = known_targets()
    if name.lower() not in known:
        raise MoeEdgeError(f"There is no target '{name}'. Give a .toml file, or one of: {', '.join(known)}.")
    return known[name.lower()]


def _read(path: Path) -> Target:
    try:
        table = {key.lower(): value for key, value in msgspec.toml.decode(read_text(path)).items()}
        if not table:  # It would pass for a CPU.
            raise msgspec.ValidationError("it is empty")
        if "engines" in table:
            table["engines"] = str(table["engines"]).lower()
        target = msgspec.convert(table, Target, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        keys = ", ".join(Target.__struct_fields__)
        raise MoeEdgeError(f"{path} is not a valid target: {error}. Its keys may be: {keys}.") from None
    return msgspec.structs.replace(target, name=target.name or path.stem)
