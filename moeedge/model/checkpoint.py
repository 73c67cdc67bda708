"""A Hugging Face checkpoint, seen through the spec's names."""

from __future__ import annotations

from pathlib import Path

import msgspec
import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.families import find_family
from moeedge.model.families._tensors import HEAD_TENSOR, OUTER_SOURCES, Part
from moeedge.model.shards import Shards
from moeedge.model.spec import EMBEDDING, Weight

# Old checkpoints saved the rotary frequencies, which follow from the config.
_DERIVED = ".rotary_emb.inv_freq"


class Checkpoint:
    """Opening one proves that the spec's weights and the stored tensors match exactly."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = read_config(folder)
        family, spec = find_family(config), read_spec(config)
        self._shards = Shards(folder, getattr(family, "SKIPPED", ()))
        unread = {name for name in self._shards.shapes if not name.endswith(_DERIVED)}
        self._sources = OUTER_SOURCES | getattr(family, "OUTER_SOURCES", {})
        if spec.tied_head and HEAD_TENSOR in unread:
            # Like transformers, trust a stored head that differs from the embedding over the config.
            tied = torch.equal(self._shards.read(HEAD_TENSOR), self.read(EMBEDDING))
            spec = msgspec.structs.replace(spec, tied_head=tied)
            unread.remove(HEAD_TENSOR)
        self.spec = spec
        unread -= self._check(spec.outer_weights())
        for index in range(len(spec.layers)):
            self._sources |= family.layer_sources(config, spec, index, self._shards.shapes)
            unread -= self._check(spec.layer_weights(index))
        if unread:
            raise MoeEdgeError(
                f"{folder} holds {len(unread)} tensor(s) that moeedge would not use, such as {min(unread)}. "
                "The result would be wrong without them. Check that config.json belongs to these weights."
            )

    def read(self, name: str) -> Tensor:
        parts, multiplier = self._sources[name]
        tensors = [part.convert(self._shards.read(part.tensor, part.expert)) for part in parts]
        weight = tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
        return weight if multiplier == 1 else weight.mul_(multiplier)

    def _check(self, weights: dict[str, Weight]) -> set[str]:
        """The tensors that these weights are made of."""
        used = set()
        for name, weight in weights.items():
            parts = self._sources[name].parts
            for part in parts:
                self._check_part(part, part.shape or (weight.shape[0] // len(parts), *weight.shape[1:]))
                used.add(part.tensor)
        return used

    def _check_part(self, part: Part, shape: tuple[int, ...]) -> None:
        expected = shape if part.expert is None else (part.stacked, *shape)
        stored = self._shards.shapes.get(part.tensor)
        if stored != expected:
            found = "is missing" if stored is None else f"has shape {list(stored)}, not {list(expected)}"
            raise MoeEdgeError(
                f"The tensor {part.tensor} in {self.folder} {found}. "
                "Check that the download is whole and that config.json belongs to these weights."
            )
