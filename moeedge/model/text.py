"""What a checkpoint says about text: its chat template and the tokens that end an answer."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.files import read_json, read_text
from moeedge.model.spec import Frozen

T = TypeVar("T")

TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"
_TEMPLATE = "chat_template.jinja"
TEXT_FILES = (TOKENIZER, _TOKENIZER_CONFIG, _GENERATION_CONFIG, _TEMPLATE)


class TextSettings(Frozen, frozen=True):
    chat_template: str | None
    template_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]


class _AddedToken(Struct):
    content: str


class _NamedTemplate(Struct):
    name: str
    template: str


class _TokenizerConfig(Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None


class _StopConfig(Struct):
    eos_token_id: int | list[int] | None = None
    text_config: _StopConfig | None = None


def parse_tokenizer(text: str, where: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise MoeEdgeError(f"{where} is not a valid tokenizer: {error}. Download the model again.") from None
    # Fine-tuning often leaves these on, and they would cut or pad prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_tokenizer(folder: Path) -> Tokenizer:
    return parse_tokenizer(read_text(folder / TOKENIZER), folder / TOKENIZER)


def encode_start(
    tokenizer: Tokenizer, text: str, count: int, *, add_special_tokens: bool = True
) -> list[int]:
    """The first `count` tokens, in time and memory that follow `count` and not the text."""
    length = 4 * count + 1024
    while True:
        ids: list[int] = tokenizer.encode(text[:length], add_special_tokens=add_special_tokens).ids
        # The margin keeps clear of the tokens that the cut may have changed.
        if length >= len(text) or len(ids) > count + 64:
            return ids[:count]
        length *= 2


def read_text_settings(folder: Path, tokenizer: Tokenizer) -> TextSettings:
    config = _read_optional(folder / _TOKENIZER_CONFIG, _TokenizerConfig)
    template = read_text(folder / _TEMPLATE) if (folder / _TEMPLATE).exists() else config.chat_template
    if isinstance(template, list):
        template = next((named.template for named in template if named.name == "default"), None)
    tokens = {
        key: token if isinstance(token, str) else token.content
        for key in ("bos_token", "eos_token", "pad_token", "unk_token")
        if (token := getattr(config, key))
    }
    # Checkpoints often list the end of a turn in only one of these three places.
    stops = {tokenizer.token_to_id(tokens.get("eos_token", ""))}
    for name in (_GENERATION_CONFIG, "config.json"):
        found = _read_optional(folder / name, _StopConfig)
        ids = (found.text_config or found).eos_token_id
        stops.update(ids if isinstance(ids, list) else [ids])
    return TextSettings(template, tokens, tuple(sorted(stop for stop in stops if stop is not None)))


def _read_optional(path: Path, kind: type[T]) -> T:
    return read_json(path, kind) if path.exists() else kind()
