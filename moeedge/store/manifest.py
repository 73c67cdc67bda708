"""The manifest of a quantised model or a bundle."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, field

from moeedge.device.target import Target
from moeedge.errors import MoeEdgeError
from moeedge.model.fields import Frozen
from moeedge.model.files import parse_json, read_text
from moeedge.model.spec import Spec
from moeedge.model.text import TextSettings
from moeedge.store.head import COARSE_HEAD, rescored_rows
from moeedge.store.layout import Region, WeightEntry, place_weights, stored_weights, weights_file, weights_in
from moeedge.store.weights import WIDTHS, ScaleBits

MANIFEST = "moeedge.json"
VERSION = 2

Kind = Literal["quantised model", "bundle"]
Method = Literal["per-expert-awq", "shared-awq", "rtn"]
TokenCount = Annotated[int, Meta(ge=0, le=1 << 40)]

_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class NewerFormat(MoeEdgeError):
    """A newer moeedge wrote the folder. It is not damaged, and must not be replaced as if it were."""


class Origin(Frozen, frozen=True, omit_defaults=True):
    """The original checkpoint: a Hugging Face name with its revision, or a folder."""

    model: str
    revision: str | None = None
    adapter: str | None = None  # A LoRA adapter that was given separately from the checkpoint.


class MlpReport(Frozen, frozen=True):
    """What calibration saw of one layer's experts."""

    tokens: list[TokenCount]
    super_experts: list[int]
    starved_experts: list[int]


class Recipe(Frozen, frozen=True):
    method: Method | Literal["imported"]
    bits: Annotated[float, Meta(ge=WIDTHS[0], le=WIDTHS[-1])]  # The average width of the matrices.
    calibration_tokens: TokenCount
    mlps: list[MlpReport] = field(name="banks")


class FileEntry(Frozen, frozen=True):
    size: int
    xxh3: str


class _Contents(Frozen, frozen=True, kw_only=True):
    """The fields that the manifests of all format versions have."""

    version: int = VERSION
    kind: Kind
    origin: Origin
    spec: Spec
    text: TextSettings
    recipe: Recipe
    backends: tuple[Literal["cpu", "cuda", "onnxruntime", "tensorrt"], ...] = ()  # The first is the default.
    target: Target = field(default_factory=Target)
    files: dict[str, FileEntry] = field(default_factory=dict)
    checksum: str | None = None  # It covers all the other fields. moeedge 0.1 wrote none.

    def __post_init__(self) -> None:
        for name in self.files:
            if not _RELATIVE_PATH.fullmatch(name):
                raise ValueError(f"the file {name!r:.100} is not a plain path within the folder")
        counted = [len(mlp.tokens) for mlp in self.recipe.mlps]
        experts = [layer.mlp.experts for layer in self.spec.layers]
        if self.recipe.calibration_tokens and counted and counted != experts:
            raise ValueError("the recipe's experts are not the spec's")
        if not all(0 <= token < 1 << 32 for token in self.text.stop_tokens):
            raise ValueError("a stop token is out of range")


class Format1Manifest(_Contents, frozen=True, kw_only=True):
    int8: frozenset[str]  # Every other matrix is INT4.


class Manifest(_Contents, frozen=True, kw_only=True):
    scale_bits: ScaleBits = 8
    rotated: bool = True  # Whether the inputs of every matrix are rotated.
    weights: dict[str, WeightEntry] = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        """False only for an ONNX export of format 1, whose graphs are its only copy of the weights."""
        return weights_file(None) in self.files or self.kind == "quantised model"

    @property
    def default_backends(self) -> list[str]:
        """The back ends to try, in order. A TensorRT bundle runs on ONNX Runtime only on request."""
        return [each for each in self.backends if each != "onnxruntime" or "tensorrt" not in self.backends]

    @property
    def rescored_rows(self) -> int:
        return rescored_rows(self.bits(COARSE_HEAD))

    def bits(self, matrix: str) -> int:
        return self.weights[matrix].bits

    def with_widths(self, widths: Mapping[str, int]) -> Manifest:
        return msgspec.structs.replace(self, weights=place_weights(self.spec, widths, self.scale_bits))

    def regions(self, layer: int | None) -> dict[str, Region]:
        """Returns the weights in one file, in order."""
        weights = weights_in(self.spec, layer)
        return {
            name: Region.of(each, self.bits(name), self.scale_bits, self.rotated)
            for name, each in weights.items()
        }

    def all_regions(self) -> dict[str, Region]:
        weights = stored_weights(self.spec)
        return {
            name: Region.of(each, self.bits(name), self.scale_bits, self.rotated)
            for name, each in weights.items()
        }

    def expert_shares(self) -> list[list[float]]:
        """Returns, for each layer, the share of tokens that reach each expert. A dense layer's list is empty.

        The shares are those of calibration. Without calibration, all routed experts get the same share.
        """
        shares: list[list[float]] = []
        total = self.recipe.calibration_tokens
        for index, layer in enumerate(self.spec.layers):
            mlp = layer.mlp
            if not mlp.router:
                shares.append([])
            elif total and self.recipe.mlps:
                shares.append([tokens / total for tokens in self.recipe.mlps[index].tokens])
            else:
                shares.append([mlp.router.top_k / mlp.routed] * mlp.routed + [1.0] * mlp.router.shared)
        return shares


def encode_manifest(manifest: Manifest) -> bytes:
    fields = msgspec.to_builtins(manifest, order="deterministic")
    return msgspec.json.format(msgspec.json.encode(fields | {"checksum": _checksum(fields)}))


def read_manifest(folder: Path) -> Manifest | Format1Manifest:
    path = folder / MANIFEST
    remedy = "Copy the folder again, or remake it."
    text = read_text(path)
    fields = parse_json(text, dict[str, Any], str(path), remedy)
    if isinstance(version := fields.get("version"), int) and version > VERSION:
        raise NewerFormat(
            f"{folder} has format version {version}, and this moeedge reads {VERSION}. Upgrade moeedge."
        )
    manifest = (
        parse_json(text, Format1Manifest, str(path), remedy)
        if version == 1
        else parse_json(text, Manifest, str(path), remedy)
    )
    if manifest.checksum not in (None, _checksum(fields)):
        raise MoeEdgeError(f"{path} does not match its checksum. {remedy}")
    if manifest.kind == "bundle" and not manifest.backends:
        raise MoeEdgeError(f"{path} names no back end. {remedy}")
    if isinstance(manifest, Manifest) and not _weights_fit(manifest):
        raise MoeEdgeError(f"{path} has a list of weights that does not fit its model. {remedy}")
    return manifest


def _weights_fit(manifest: Manifest) -> bool:
    """The kernels trust the widths and the offsets, so each must be what the layout gives."""
    widths = {name: each.bits if each.bits in WIDTHS else 4 for name, each in manifest.weights.items()}
    expected = place_weights(manifest.spec, widths, manifest.scale_bits)
    found = {name: WeightEntry(each.bits, each.offset, each.size) for name, each in manifest.weights.items()}
    return found == expected


def _checksum(fields: dict[str, Any]) -> str:
    """Hashes the fields' values and not the file's text, so that a change of line endings does no harm."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(fields | {"checksum": None}, order="sorted"))
