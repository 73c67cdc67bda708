"""The manifest of a quantised model or a bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from moeedge.device.target import Target
from moeedge.errors import MoeEdgeError
from moeedge.model.files import read_json
from moeedge.model.spec import Frozen, Spec
from moeedge.model.text import TextSettings

MANIFEST = "moeedge.json"
VERSION = 1

Kind = Literal["quantised model", "bundle"]
Method = Literal["per-expert-awq", "shared-awq", "rtn"]


class Origin(Frozen, frozen=True):
    """The original checkpoint: a Hugging Face name with its revision, or a folder."""

    model: str
    revision: str | None = None


class BankReport(Frozen, frozen=True):
    """What calibration saw of one layer's experts."""

    tokens: list[int]
    super_experts: list[int]
    starved_experts: list[int]


class Recipe(Frozen, frozen=True):
    method: Method
    bits: Literal[4, 8]
    calibration_tokens: int
    banks: list[BankReport]


class FileEntry(Frozen, frozen=True):
    size: int
    xxh3: str


class Manifest(Frozen, frozen=True, kw_only=True):
    version: int = VERSION
    kind: Kind
    origin: Origin
    spec: Spec
    text: TextSettings
    recipe: Recipe
    int8: frozenset[str]  # Every other matrix is INT4.
    backends: tuple[str, ...] = ()  # The first is the default.
    target: Target = field(default_factory=Target)
    files: dict[str, FileEntry] = field(default_factory=dict)

    def bits(self, matrix: str) -> int:
        return 8 if matrix in self.int8 else 4


class _Versioned(Struct):
    version: int


def read_manifest(folder: Path) -> Manifest:
    version = read_json(folder / MANIFEST, _Versioned).version
    if version != VERSION:
        raise MoeEdgeError(
            f"{folder} has format version {version}, and this moeedge reads {VERSION}. Upgrade moeedge."
        )
    return read_json(folder / MANIFEST, Manifest)
