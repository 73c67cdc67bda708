"""The sampling settings of a request, on any route."""

from __future__ import annotations

from typing import Any

from moeedge.language_model import Model

# OpenAI's other defaults are also those of `Settings`.
_OPENAI_DEFAULTS = {"temperature": 1.0}


def sampling_keywords(model: Model, **given: Any) -> dict[str, Any]:
    """Takes fields of `Settings`. For one that is None, the model's own default is used, or else OpenAI's."""
    keywords = _OPENAI_DEFAULTS | model.text.sampling | {k: v for k, v in given.items() if v is not None}
    if "seed" in keywords:
        keywords["seed"] %= 1 << 64
    if keywords.get("top_k") == -1:  # vLLM's way to keep all tokens.
        keywords["top_k"] = 0
    return keywords
