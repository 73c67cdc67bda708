"""Wheels of moeedge and of all that it needs, for another Python on another machine."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata, resources
from pathlib import Path
from typing import NamedTuple

from moeedge.errors import MoeEdgeError, import_extra
from moeedge.version import VERSION

_GLIBC = 35  # That of Ubuntu 22.04, which JetPack 6 has.
_PACKAGES = "moeedge", "moeedge.calibration", "moeedge.targets"  # In a checkout, each has its own folder.


class Platform(NamedTuple):
    python: str
    machine: str


def add_wheels(folder: Path, platform: Platform, extras: Sequence[str]) -> None:
    """uv chooses the versions, because pip would judge each requirement's marker by this machine."""
    for module in ("pip", "uv", "wheel"):
        import_extra(module, "ship", "Shipping")
    folder.mkdir()
    wanted = f"moeedge[{','.join(extras)}] @ {write_own_wheel(folder).absolute().as_uri()}"
    pinned = _run(
        ["uv", "pip", "compile", "-", "--no-emit-package=moeedge", "--no-header", "--no-annotate"],
        f"--python={sys.executable}",
        f"--python-version={platform.python}",
        f"--python-platform={platform.machine}-manylinux_2_{_GLIBC}",
        "--only-binary=:all:",
        given=wanted,
    )
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _GLIBC + 1))]
    _run(
        ["pip", "download", "--no-deps", "--only-binary=:all:", f"--dest={folder}", "pip"],
        f"--python-version={platform.python}",
        *(f"--platform={tag}_{platform.machine}" for tag in tags),
        *pinned.split(),
    )


def write_own_wheel(folder: Path) -> Path:
    """It is made from the installed files, so no source tree is needed."""
    from wheel.wheelfile import WheelFile

    path, info = folder / f"moeedge-{VERSION}-py3-none-any.whl", f"moeedge-{VERSION}.dist-info"
    installed = next(each for each in metadata.distributions(name="moeedge") if each.read_text("METADATA"))
    description = re.sub(
        r"(?m)^Version: .*", f"Version: {VERSION}", installed.read_text("METADATA") or "", count=1
    )
    files: dict[str, Path] = {}
    for package in _PACKAGES:
        root = Path(str(resources.files(package)))
        found = (each for each in root.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
        files |= {Path(*package.split("."), each.relative_to(root)).as_posix(): each for each in found}
    with WheelFile(path, "w") as wheel:
        for name, file in sorted(files.items()):
            wheel.write(str(file), name)
        wheel.writestr(f"{info}/METADATA", description)
        wheel.writestr(f"{info}/licenses/LICENSE", installed.read_text("licenses/LICENSE") or "")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return path


def _run(command: list[str], *options: str, given: str = "") -> str:
    done = subprocess.run(
        [sys.executable, "-m", *command, *options], input=given, capture_output=True, text=True
    )
    if done.returncode:
        raise MoeEdgeError(
            f"{command[0]} could not get the device's packages:\n{done.stderr.strip()[-1500:]}\n"
            "Check the network, --python and --machine."
        )
    return done.stdout
