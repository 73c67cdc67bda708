"""`moeedge.ship`"""

from __future__ import annotations

import logging
import platform as this_platform
import re
import tempfile
from importlib import resources
from pathlib import Path

from moeedge import stages
from moeedge.api.outputs import Written, output_path
from moeedge.arguments import AnyPath, as_path, one_of, short_name
from moeedge.device.target import Target, find_target
from moeedge.errors import MoeEdgeError, explaining_os_errors
from moeedge.published import every_backend
from moeedge.shipping.wheels import Platform, add_wheels
from moeedge.sources import open_stored
from moeedge.store.folder import Folder
from moeedge.store.output import new_output

logger = logging.getLogger(__name__)

_SCRIPTS = {"install.sh": "install.sh", "moeedge": "moeedge.sh", "moeedge.service.in": "moeedge.service.in"}


class Shipment(Written):
    """The result of `ship`."""

    target: str
    python: str
    machine: str
    wheels: int


@explaining_os_errors()
def ship(
    model: AnyPath,
    out: AnyPath | None = None,
    *,
    target: AnyPath | None = None,
    python: str | None = None,
    machine: str | None = None,
    trust_kernels: bool = False,
) -> Shipment:
    """Makes a folder that installs and runs on a Linux device with no network. This needs the `ship` extra.

    Args:
        model: A bundle, or with `target` anything that `build` takes.
        out: The folder to write, which must be new or empty. The default is NAME-ship.
        target: The device to build for. The default is to take the bundle as it is.
        python: The device's Python, such as "3.12". The default is 3.10 for an Orin, and else 3.12.
        machine: "aarch64" or "x86_64". The default follows the target, and for a CPU it is this machine's.
        trust_kernels: Whether the machine code in a downloaded bundle may be taken over.

    Raises:
        MoeEdgeError: If an argument is wrong, or a package cannot be found for that device.
    """
    name = as_path("model", model)
    path = output_path(out, name, "ship")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise MoeEdgeError(f"{path} exists. Remove it, or choose another -o.")
    source = open_stored(name, every_backend if trust_kernels else None)
    if target is not None:
        device = find_target(as_path("target", target))
        backends: tuple[str, ...] = ("cuda",) if device.sm else ("cpu",)
    elif source and source.manifest.kind == "bundle":
        device, backends = source.manifest.target, source.manifest.backends
    else:
        raise MoeEdgeError(f"{name} is not built for a device. Name one, such as --target orin.")
    platform = _platform(device, python, machine)

    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        # It is staged inside the folder, which may be a mount point, such as a USB drive.
        with tempfile.TemporaryDirectory(dir=path, prefix=".partial") as work:
            staged = Path(work)
            logger.info(f"Getting the packages for Python {platform.python} on {platform.machine}.")
            add_wheels(staged / "wheels", platform, _extras(device, backends))
            if source and target is None:
                _copy_bundle(source, staged / "model")
            else:
                stages.build(source or stages.as_quantised(name), staged / "model", device, backends)
            _write_scripts(staged, platform, short_name(name))
            for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == "install.sh"):
                entry.rename(path / entry.name)
    finally:
        if is_new and not any(path.iterdir()):
            path.rmdir()
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return Shipment(str(path), size, device.name, *platform, len(list((path / "wheels").iterdir())))


def _platform(device: Target, python: str | None, machine: str | None) -> Platform:
    usual = {"tensorrt": "aarch64", "tensorrt-rtx": "x86_64", None: this_platform.machine()}[device.engines]
    python = python or ("3.10" if 87 in device.sm else "3.12")
    if not isinstance(python, str) or not re.fullmatch(r"3\.[1-9]\d", python):
        raise MoeEdgeError(f"--python must be a version from 3.10 on, such as 3.12, and not {python!r:.40}.")
    return Platform(python, one_of("machine", machine or usual, ("aarch64", "x86_64")))


def _extras(device: Target, backends: tuple[str, ...]) -> list[str]:
    extras = ["serve", *["cuda"] * ("cuda" in backends)]
    if "tensorrt" in backends and device.engines:
        return [*extras, device.engines]
    return extras + ["onnxruntime"] * ("onnxruntime" in backends)


def _copy_bundle(source: Folder, out: Path) -> None:
    with new_output(out, "bundle") as output:
        for file in source.manifest.files:
            output.link(source, file)
        output.finish(source.manifest)


def _write_scripts(folder: Path, platform: Platform, name: str) -> None:
    values = {
        "PYTHON": platform.python,
        "MACHINE": platform.machine,
        "NAME": re.sub(r"[^\w.-]|^-", "_", name),
    }
    for file, template in _SCRIPTS.items():
        text = resources.files("moeedge.shipping").joinpath(template).read_text("utf-8")
        for key, value in values.items():
            text = text.replace(f"@{key}@", value)
        (folder / file).write_bytes(text.encode())
        (folder / file).chmod(0o755 if text.startswith("#!") else 0o644)
