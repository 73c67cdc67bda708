"""A model's tokenizer, its chat template, the tokens that end an answer, and its sampling defaults."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert, field
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError, TooLong
from moeedge.model.fields import Frozen

TOKENIZER = "tokenizer.json"
# The tokenizer takes 100 bytes for each character, even in a run of spaces that makes few tokens.
MAX_CHARACTERS_PER_TOKEN, _SPARE_CHARACTERS = 16, 1 << 16

# The settings for which a model may give defaults, with the names and ranges of the runtime's `Settings`.
SAMPLING_TYPES: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_k": Annotated[int, Meta(ge=0)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "repetition_penalty": Annotated[float, Meta(ge=0.01, le=100)],
    "presence_penalty": Annotated[float, Meta(ge=-2, le=2)],
}


class TextSettings(Frozen, frozen=True, omit_defaults=True):
    chat_template: str | None
    template_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]
    sampling: dict[str, int | float] = field(default_factory=dict)  # The model's own defaults.

    def __post_init__(self) -> None:
        for name, value in self.sampling.items():
            if name not in SAMPLING_TYPES:
                raise ValueError(
                    f"the sampling setting {name!r:.40} is not one of {', '.join(SAMPLING_TYPES)}"
                )
            try:
                convert(value, SAMPLING_TYPES[name])
            except ValidationError as error:
                raise ValueError(f"{name} cannot be {value}: {error}") from None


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
    longest = MAX_CHARACTERS_PER_TOKEN * count + _SPARE_CHARACTERS
    while True:
        ids: list[int] = tokenizer.encode(text[:length], add_special_tokens=add_special_tokens).ids
        # Cutting the text may change its last tokens, so a margin of them is left unused.
        if length >= len(text) or len(ids) > count + 64:
            return ids[:count]
        if length == longest:
            raise TooLong(
                f"The text is too long: its first {longest:,} characters make only {len(ids):,} tokens. "
                "Shorten it, or remove its long runs of white space."
            )
        length = min(2 * length, longest)
