"""Reading a folder that moeedge wrote. Every byte is checked against the manifest."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.spec import layer_of
from moeedge.model.text import TOKENIZER, parse_tokenizer
from moeedge.store.manifest import FileEntry, Manifest, read_manifest
from moeedge.store.weights import Stored, from_tensors

SELF_CHECK = "self-check.safetensors"

# A block of this size is still in the core's cache when it is hashed.
_READ_BYTES = 1 << 18


def part_name(layer: int | None) -> str:
    """Weights are stored one file per layer, and one for the embedding and the head."""
    return "outer" if layer is None else f"layer-{layer:03}"


def weights_file(layer: int | None) -> str:
    return f"weights/{part_name(layer)}.safetensors"


class Folder:
    def __init__(self, path: Path, manifest: Manifest | None = None) -> None:
        self.path = path  # Messages show the path as it was given.
        self.location = path.absolute()  # Reads use this one, which stays valid after a `chdir`.
        self.manifest = manifest or read_manifest(path)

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

    def weight_reader(self) -> Callable[[str], Stored]:
        """Returns a function that reads a quantised model's weights by name. It holds one file at a time."""
        tensors_in = lru_cache(maxsize=1)(self.read_tensors)

        def read(name: str) -> Stored:
            file = weights_file(layer_of(name))
            try:
                return from_tensors(tensors_in(file), name)
            except KeyError:
                raise self.damaged(file, f"lacks {name}") from None

        return read

    def damaged(self, name: str, fault: str) -> MoeEdgeError:
        return MoeEdgeError(f"{self.path / name} {fault}. Copy the {self.manifest.kind} again, or remake it.")
