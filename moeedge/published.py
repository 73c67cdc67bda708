"""Quantised models and bundles from Hugging Face. Their machine code is left out unless it is trusted."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from moeedge.device import detect
from moeedge.device.target import Target
from moeedge.errors import MoeEdgeError
from moeedge.model import hub
from moeedge.model.layout import ADAPTER_CONFIG, CONFIG
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, Manifest, read_manifest
from moeedge.store.migration import open_folder

# The folders that only one back end reads. ONNX graphs count too, because they decide what a library runs.
_FOLDERS = {"cuda": ("cuda/",), "onnxruntime": ("onnx/",), "tensorrt": ("onnx/", "tensorrt/")}
_CODE = "cuda/", "onnx/", "tensorrt/"


class Downloaded(Folder):
    name: str | None = None  # Its name on Hugging Face, if it was asked for by that.
    has_unused_kernels = False

    def damaged(self, name: str, fault: str) -> MoeEdgeError:
        if not self.name:
            return super().damaged(name, fault)
        return MoeEdgeError(
            f"{name} of '{self.name}' {fault}. Run `moeedge cache {self.name} --remove`, and try again. "
            "If that does not help, the published file is damaged."
        )


def fetch_manifest(name: str) -> Path | None:
    """Returns the folder of the manifest, or None if the name is that of a checkpoint."""
    folder = hub.download(name, [MANIFEST, CONFIG, ADAPTER_CONFIG])
    return folder if (folder / MANIFEST).exists() else None


def fetch(name: str, folder: Path, trusted: Callable[[Manifest], list[str]] | None) -> Downloaded:
    """Fetches the weights, and what the back ends that `trusted` returns need. `folder` has the manifest."""
    manifest = read_manifest(folder)
    if not isinstance(manifest, Manifest):  # A folder of format 1 is converted as a whole.
        hub.download(name, list(manifest.files), folder.name)
    found = open_download(folder, trusted)
    hub.download(name, list(found.manifest.files), folder.name)
    found.name = name
    return found


def open_download(folder: Path, trusted: Callable[[Manifest], list[str]] | None) -> Downloaded:
    """Without `trusted`, a bundle opens as the quantised model that it was built from."""
    whole = open_folder(folder)
    manifest = whole.manifest
    backends = [each for each in trusted(manifest) if each in manifest.backends] if trusted else []
    kept = tuple(prefix for backend in backends for prefix in _FOLDERS.get(backend, ()))
    files = {
        name: each
        for name, each in manifest.files.items()
        if name.startswith(kept) or not name.startswith(_CODE)
    }
    if kept:
        manifest = replace(manifest, files=files, backends=tuple(backends))
    elif not manifest.has_weights:
        raise MoeEdgeError(
            f"{folder} holds its weights only as graphs. If you trust them, give --trust-kernels."
        )
    else:
        manifest = replace(manifest, files=files, kind="quantised model", backends=(), target=Target())
    found = Downloaded(folder, manifest, whole.location)
    found.has_unused_kernels = not trusted and "cuda" in whole.manifest.backends
    return found


def for_this_machine(backend: str | None) -> Callable[[Manifest], list[str]]:
    """Chooses the one back end that `run` would start on."""

    def choose(manifest: Manifest) -> list[str]:
        if backend:
            return [backend]
        gpu = detect.find_gpu()
        return manifest.default_backends[:1] if gpu and gpu.sm in manifest.target.sm else []

    return choose


def every_backend(manifest: Manifest) -> list[str]:
    return list(manifest.backends)
