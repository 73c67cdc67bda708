"""Opening a folder of any format version. One of format 1 is converted in the cache, and never changed."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from moeedge.errors import Interrupted
from moeedge.progress import progress_bar
from moeedge.store import format1
from moeedge.store.cache import digest
from moeedge.store.folder import Folder
from moeedge.store.layout import WEIGHTS, WeightEntry, file_layers, stored_matrices, weights_file
from moeedge.store.manifest import VERSION, Format1Manifest, Manifest, read_manifest
from moeedge.store.models import cached_folder, models_folder
from moeedge.store.output import new_output, with_checksums

# A GPU bundle's compiled kernels are kept, because its device may have no compiler. They read the bundle's
# old files of weights, so those are kept too. This file says where each weight lies in them.
CUDA_WEIGHTS = "cuda/weights.json"


def open_folder(path: Path) -> Folder:
    manifest = read_manifest(path)
    if isinstance(manifest, Manifest):
        return Folder(path, manifest)
    old = Folder(path, _converted(manifest))
    entry = models_folder() / "migrated" / _key(manifest)
    try:
        found = cached_folder(f"format {VERSION} copy of {path}", entry, partial(_migrate, old))
    except OSError as error:
        raise Interrupted(
            f"{path} has format 1, and cannot be converted in {entry.parent}: {error.strerror}. "
            "Set MOEEDGE_CACHE to a folder that can be written and has room."
        ) from None
    return Folder(
        path, replace(old.manifest, files=found.manifest.files, weights=found.manifest.weights), entry
    )


def current_manifest(path: Path) -> Manifest:
    """For a folder of format 1, this describes the weights as they would be converted."""
    manifest = read_manifest(path)
    return manifest if isinstance(manifest, Manifest) else _converted(manifest)


def _converted(manifest: Format1Manifest) -> Manifest:
    fields = {
        name: value for name, value in asdict(manifest).items() if name not in ("version", "int8", "checksum")
    }
    widths = {name: 8 if name in manifest.int8 else 4 for name in stored_matrices(manifest.spec)}
    return Manifest(**fields, scale_bits=16).with_widths(widths)


def _key(manifest: Format1Manifest) -> str:
    """The text settings are left out, so that editing them needs no new copy."""
    return digest([manifest.kind, manifest.spec, sorted(manifest.int8), sorted(manifest.files.items())])


def _migrate(old: Folder, out: Path) -> None:
    manifest = old.manifest
    with new_output(out, manifest.kind) as output:
        if read := format1.weight_reader(old):
            output.require_disk_space(sum(entry.size for entry in manifest.weights.values()))
            for layer in progress_bar(file_layers(manifest.spec), "Converting", unit="file"):
                output.pack_weights(manifest, layer, read)
        for name in manifest.files:
            if not name.startswith((f"{WEIGHTS}/", "cpu/")):
                output.link(old, name)
        if "cuda" in manifest.backends:
            output.write(CUDA_WEIGHTS, msgspec.json.encode(_cuda_entries(old)))
        output.finish(manifest)


def _cuda_entries(old: Folder) -> dict[str, WeightEntry]:
    entries: dict[str, WeightEntry] = {}
    for layer in file_layers(old.manifest.spec):
        data = np.frombuffer(old.read(weights_file(layer, "cuda")), np.uint8)
        entries |= with_checksums(format1.place_bundle_file("cuda", old.manifest.regions(layer)), data)
    return entries
