"""A model's tokenizer, its chat template and the tokens that end an answer."""

from __future__ import annotations

from pathlib import Path

from msgspec import field
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.spec import Frozen

TOKENIZER = "tokenizer.json"


class TextSettings(Frozen, frozen=True, omit_defaults=True):
    chat_template: str | None
    template_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]
    # The model's own defaults, by their names in `Settings`.
    sampling: dict[str, int | float] = field(default_factory=dict)


def parse_tokenizer(text: str, where: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise MoeEdgeError(f"{where} is not a valid tokenizer: {error}. Download the model again.") from None
    # Fine-tuning often leaves these on, and they would silently cut or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode_start(
    tokenizer: Tokenizer, text: str, count: int, *, add_special_tokens: bool = True
) -> list[int]:
    """Returns the first `count` tokens. Time and memory depend on `count`, not on the text's length."""
    length = 4 * count + 1024
    while True:
        ids: list[int] = tokenizer.encode(text[:length], add_special_tokens=add_special_tokens).ids
        # Cutting the text may change its last tokens, so a margin of them is left unused.
        if length >= len(text) or len(ids) > count + 64:
            return ids[:count]
        length *= 2
