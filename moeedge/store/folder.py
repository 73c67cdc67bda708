"""Reading a folder that moeedge wrote. Every byte is checked against the manifest."""

from __future__ import annotations

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.names import bias_of, layer_of
from moeedge.model.text import TOKENIZER, parse_tokenizer
from moeedge.store.cache import file_checksum
from moeedge.store.layout import weights_file
from moeedge.store.manifest import FileEntry, Manifest, read_manifest
from moeedge.store.packing import ReadStored, unfolding, unpack_weight

SELF_CHECK = "self-check.safetensors"

# A block of this size is still in the core's cache when it is hashed.
_READ_BYTES = 1 << 18


class Folder:
    def __init__(self, path: Path, manifest: Manifest | None = None, location: Path | None = None) -> None:
        """`location` is where the files are, if they are a migrated copy of those at `path`."""
        self.path = path  # Messages show the path as it was given.
        self._shown = location or path
        self.location = self._shown.absolute()  # Reads use this one, which stays valid after a `chdir`.
        found = manifest or read_manifest(self._shown)
        assert isinstance(found, Manifest), "`open_folder` migrates a folder of an older format"
        self.manifest = found

    def with_manifest(self, manifest: Manifest) -> Folder:
        changed = copy.copy(self)
        changed.manifest = manifest
        return changed

    def size(self) -> int:
        return sum(entry.size for entry in self.manifest.files.values())

    def entry(self, name: str, expected_size: int | None = None) -> FileEntry:
        """Returns a file's entry in the manifest, after checking that the file exists and has that size."""
        entry = self.manifest.files.get(name)
        path = self.location / name
        if entry is None or not path.is_file():
            raise self.damaged(name, "is missing")
        if (size := path.stat().st_size) != entry.size:
            raise self.damaged(name, f"has {size} bytes, not {entry.size}")
        if expected_size not in (None, size):
            raise self.damaged(name, "does not fit the model that the manifest describes")
        return entry

    def read_into(self, name: str, buffer: NDArray[np.uint8]) -> None:
        entry = self.entry(name, len(buffer))
        digest = xxhash.xxh3_64()
        with (self.location / name).open("rb", buffering=0) as file:
            rest = buffer.data
            while count := file.readinto(rest[:_READ_BYTES]):
                digest.update(rest[:count])
                rest = rest[count:]
        if digest.hexdigest() != entry.xxh3:
            raise self.damaged(name, "does not match its checksum")

    def read(self, name: str) -> bytes:
        buffer = np.empty(self.entry(name).size, np.uint8)
        self.read_into(name, buffer)
        return buffer.tobytes()

    def read_tensors(self, name: str) -> dict[str, NDArray[Any]]:
        return safetensors.numpy.load(self.read(name))

    def read_tokenizer(self) -> Tokenizer:
        return parse_tokenizer(self.read(TOKENIZER).decode(), self.path / TOKENIZER)

    def verify(self, name: str) -> None:
        if self.entry(name).xxh3 != file_checksum(self.location / name):
            raise self.damaged(name, "does not match its checksum")

    def read_weight(self, name: str) -> NDArray[np.uint8]:
        entry, file = self.manifest.weights[name], weights_file(layer_of(name))
        self.entry(file)
        data = np.fromfile(self.location / file, np.uint8, entry.size, offset=entry.offset)
        if xxhash.xxh3_64_hexdigest(data.data) != entry.xxh3:
            raise self.damaged(file, f"does not match its checksum, in {name}")
        return data

    def require_weights(self) -> None:
        if not self.manifest.has_weights:
            raise MoeEdgeError(
                f"{self.path} holds its weights only as graphs. Give the quantised model that it came from."
            )

    def weight_reader(self) -> ReadStored:
        """Returns a function that reads the weights by name. It holds one of them at a time."""
        self.require_weights()
        regions = self.manifest.all_regions()
        owners = {bias_of(name): name for name, region in regions.items() if region.weight.biased}
        unpack = lru_cache(maxsize=1)(lambda name: unpack_weight(name, regions[name], self.read_weight(name)))
        return unfolding(self.manifest.spec, lambda name: unpack(owners.get(name, name))[name])

    def damaged(self, name: str, fault: str) -> MoeEdgeError:
        kind = self.manifest.kind
        return MoeEdgeError(f"{self._shown / name} {fault}. Copy the {kind} again, or remake it.")
