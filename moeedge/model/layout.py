"""Which files make up a checkpoint, as transformers and PEFT name them. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from moeedge.errors import MoeEdgeError
from moeedge.model.files import read_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# Any one of these holds a vocabulary.
VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class _Index(Struct):
    weight_map: dict[str, str]


class _Config(Struct):
    transformers_weights: str | None = None


class Remote(NamedTuple):
    name: str
    revision: str


class CheckpointFiles(NamedTuple):
    base: Path
    adapter: Path | None = None
    remote: Remote | None = None  # With this, the shards are read from Hugging Face and are not in `base`.

    @property
    def tokenizer_folder(self) -> Path:
        """Fine-tuning tools save the tokenizer beside the adapter, with any new tokens and template."""
        own = self.adapter and any((self.adapter / name).is_file() for name in VOCABULARY_FILES)
        return self.adapter if self.adapter and own else self.base

    def shards(self) -> list[Path]:
        named = read_json(self.base / CONFIG, _Config).transformers_weights
        first = self._inside(named or (SINGLE if (self.base / SINGLE).exists() else INDEX))
        if self.remote and not named and not first.exists():
            first = self.base / SINGLE
        is_there = first.exists() or (self.remote and first.suffix == ".safetensors")
        if not is_there or not first.name.endswith((".safetensors", ".safetensors.index.json")):
            refuse_gguf(str(self.base), [path.name for path in self.base.iterdir()])
            lacks = f"no safetensors called {named}" if named else f"neither {SINGLE} nor {INDEX}"
            raise MoeEdgeError(
                f"{self.base} has {lacks}. moeedge reads only safetensors: "
                "download those files, or save the model again with transformers."
            )
        if first.suffix == ".safetensors":
            return [first]
        return [self._inside(name) for name in sorted(set(read_json(first, _Index).weight_map.values()))]

    def weight_files(self) -> list[Path]:
        return self.shards() + ([self.adapter / ADAPTER_WEIGHTS] if self.adapter else [])

    def text_files(self) -> dict[str, Path]:
        """Returns, by name, the files that decide the tokenizer, the chat template and the stop tokens."""
        files = {CONFIG: self.base / CONFIG}
        for folder in filter(None, (self.base, self.adapter)):  # The adapter's files come last, and win.
            replaced = folder == self.base != self.tokenizer_folder
            for pattern in (GENERATION_CONFIG, *(() if replaced else TOKENIZER_FILES)):
                files |= {path.relative_to(folder).as_posix(): path for path in sorted(folder.glob(pattern))}
        return files

    def _inside(self, name: str) -> Path:
        if Path(name).name != name:
            raise MoeEdgeError(f"{self.base} names the weights {name!r}, outside its folder. Fix that name.")
        return self.base / name


def refuse_gguf(model: str, names: Iterable[str]) -> None:
    if any(name.lower().endswith(".gguf") for name in names):
        raise MoeEdgeError(
            f"{model} is GGUF, which moeedge does not read. Give the model that it was made from, which its "
            "page names as the base model, or that model's FP8, GPTQ or AWQ release."
        )


def with_own_adapter(folder: Path) -> CheckpointFiles:
    return CheckpointFiles(folder, folder if (folder / ADAPTER_CONFIG).exists() else None)
