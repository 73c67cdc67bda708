"""A Hugging Face checkpoint, seen through the spec's names."""

from __future__ import annotations

from pathlib import Path

import msgspec
import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.model.adapter import Adapter
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.decoding import Decoded
from moeedge.model.families import find_family
from moeedge.model.families._tensors import EMBEDDING_TENSOR, HEAD_TENSOR, OUTER_SOURCES, TensorPart
from moeedge.model.layout import CheckpointFiles, with_own_adapter
from moeedge.model.names import Weight
from moeedge.model.schemes import read_scheme
from moeedge.model.shards import Shards
from moeedge.model.streaming import HubFiles

# Old checkpoints saved the rotary frequencies, which follow from the config.
_DERIVED = ".rotary_emb.inv_freq"
_OTHER_HEADS = ("v_head.",)  # TRL saves a value head, which generation does not use.


class Checkpoint:
    """Reads weights by the spec's names. Opening it checks that the spec and the tensors match exactly."""

    def __init__(self, files: CheckpointFiles | Path) -> None:
        self.files = files = with_own_adapter(files) if isinstance(files, Path) else files
        self.folder = files.base
        config = read_config(files.base)
        family = find_family(config)
        spec = read_spec(config)
        self.scheme = read_scheme(config)
        self._stream = HubFiles(files.remote) if files.remote else None
        skipped = *_OTHER_HEADS, *(family.skipped(config) if hasattr(family, "skipped") else ())
        self._shards = Shards(files.shards(), skipped, self.scheme, self._stream)
        layers = [family.layer_sources(config, spec, x, self._shards.shapes) for x in range(len(spec.layers))]
        if self._stream:
            used = [[source.parts[0].tensor for source in sources.values()] for sources in layers]
            self._stream.plan(self._shards.locations, used)
        self._sources = OUTER_SOURCES | getattr(family, "OUTER_SOURCES", {})
        self._shapes = dict(self._shards.shapes)
        self._tied_to: dict[str, str] = {}  # It maps a tied table that is not stored to the one that is.
        if spec.tied_head:
            for name, other in ((EMBEDDING_TENSOR, HEAD_TENSOR), (HEAD_TENSOR, EMBEDDING_TENSOR)):
                if name not in self._shapes and other in self._shards.shapes:
                    self._tied_to[name] = other
                    self._shapes[name] = self._shapes[other]
        self._adapter = None
        if files.adapter:
            inputs_first = getattr(family, "EXPERTS_HAVE_INPUTS_FIRST", False)
            self._adapter = Adapter(files.adapter, dict(self._shapes), inputs_first=inputs_first)
            self._shapes |= self._adapter.shapes
            if table := self._adapter.shapes.get(EMBEDDING_TENSOR):  # It may have rows for new tokens.
                spec = msgspec.structs.replace(spec, vocab=table[0])
        unread = {name for name in self._shapes if not name.endswith(_DERIVED)}
        if spec.tied_head and HEAD_TENSOR in unread:
            spec = msgspec.structs.replace(spec, tied_head=self._tables_are_equal())
            unread.remove(HEAD_TENSOR)
        self.spec = spec
        unread -= self._check(spec.outer_weights())
        for index, sources in enumerate(layers):
            self._sources |= sources
            unread -= self._check(spec.layer_weights(index))
        if read_mtp := getattr(family, "read_mtp", None):
            unread = {name for name in unread if not name.startswith("mtp.")}  # No result depends on these.
            if mtp := read_mtp(config, spec, self._shapes):
                self.spec = msgspec.structs.replace(spec, mtp=mtp[0])
                self._sources |= mtp[1]
                self._check(self.spec.layer_weights(len(spec.layers)))
        if self.scheme:  # Older quantisers give every matrix a bias, which is zero if the model has none.
            unread -= {
                name for name in unread if name.endswith(".bias") and not self._shards.read(name).any()
            }
        if unread:
            raise MoeEdgeError(
                f"{self.folder} holds {len(unread)} tensor(s) that would go unused, such as {min(unread)}. "
                "The result would be wrong without them. Check that config.json belongs to these weights."
            )

    def read(self, name: str) -> Tensor:
        parts, multiplier = self._sources[name].parts, self._multiplier(name)
        tensors = [part.convert(self._read_tensor(part.tensor, part.expert)) for part in parts]
        weight = tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
        return weight if multiplier == 1 else weight.mul_(multiplier)

    def read_codes(self, name: str) -> tuple[Decoded, float] | None:
        """Returns a matrix as it is stored, and its multiplier, unless a part of it is not quantised."""
        parts, multiplier = self._sources[name].parts, self._multiplier(name)
        if not all(part.tensor in self._shards.encoded for part in parts):
            return None
        pieces = [map(part.convert, self._shards.decode(part.tensor, part.expert)) for part in parts]
        return Decoded(*(torch.cat(each) for each in zip(*pieces, strict=True))), multiplier

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def _multiplier(self, name: str) -> float:
        _, multiplier, factor = self._sources[name]
        return multiplier * (float(self._read_tensor(factor.tensor, factor.expert)) if factor else 1)

    def _read_tensor(self, name: str, expert: int | None = None) -> Tensor:
        tensor = self._adapter.replacement(name, expert) if self._adapter else None
        if tensor is None:
            tensor = self._shards.read(self._tied_to.get(name, name), expert)
        return self._adapter.merge(name, expert, tensor) if self._adapter else tensor

    def _tables_are_equal(self) -> bool:
        """As in transformers, a head that differs from the embedding is untied, whatever the config says."""
        if self._tied_to and not self._adapter:
            return True
        return torch.equal(self._read_tensor(HEAD_TENSOR), self._read_tensor(EMBEDDING_TENSOR))

    def _check(self, weights: dict[str, Weight]) -> set[str]:
        """Checks the shapes of the tensors that these weights are made of, and returns their names."""
        used = set()
        for name, weight in weights.items():
            parts, _, factor = self._sources[name]
            if factor:
                self._check_part(factor, ())
                used.add(factor.tensor)
            for part in parts:
                self._check_part(part, part.shape or (weight.shape[0] // len(parts), *weight.shape[1:]))
                used.add(part.tensor)
        return used

    def _check_part(self, part: TensorPart, shape: tuple[int, ...]) -> None:
        expected = shape if part.expert is None else (part.stacked, *shape)
        stored = self._shapes.get(part.tensor)
        if stored != expected:
            found = "is missing" if stored is None else f"has shape {list(stored)}, not {list(expected)}"
            raise MoeEdgeError(
                f"The tensor {part.tensor} in {self.folder} {found}. "
                "Check that the download is complete and that config.json belongs to these weights."
            )
