"""What a caller may ask of the runtime."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from moeedge.arguments import as_list
from moeedge.errors import MoeEdgeError

BUNDLE_BACKENDS = ("cpu", "cuda", "onnxruntime", "tensorrt")
BACKENDS = (*BUNDLE_BACKENDS, "reference")

MAX_THREADS = 256
MAX_SEQUENCES = 48
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True)
class Settings:
    max_tokens: int = 1024
    temperature: float = 0.0  # 0 always takes the likeliest token.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None  # How many of the likeliest tokens to list beside each chosen one.
    prompt_logprobs: int | None = None  # The same, for each token of the prompt but the first.
    json_schema: Mapping[str, Any] | type | None = None  # It may be a Pydantic class.
    speculate: bool = True  # Whether drafts may be used. They change only the speed.

    def __post_init__(self) -> None:
        check_range("max_tokens", self.max_tokens, Integral, 0)
        check_range("temperature", self.temperature, Real, 0, 100)
        check_range("top_k", self.top_k, Integral, 0)
        check_range("top_p", self.top_p, Real, 0, 1)
        check_range("min_p", self.min_p, Real, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, Real, 0.01, 100)
        check_range("seed", 0 if self.seed is None else self.seed, Integral, 0)
        check_range("presence_penalty", self.presence_penalty, Real, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, Real, -2, 2)
        check_range("logprobs", self.logprobs or 0, Integral, 0, 20)
        check_range("prompt_logprobs", self.prompt_logprobs or 0, Integral, 0, 20)
        if not isinstance(self.logit_bias, Mapping | None):
            raise MoeEdgeError("logit_bias must be a dict from token ids to what is added to their logits.")
        for bias in (self.logit_bias or {}).values():
            check_range("logit_bias", bias, Real, -100, 100)
        usable = (isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops)
        if len(self.stops) > MAX_STOPS or not all(usable):
            raise MoeEdgeError(
                f"Give at most {MAX_STOPS} stop strings, each of 1 to {MAX_STOP_LENGTH} characters."
            )

    @property
    def stops(self) -> Sequence[str]:
        return () if self.stop is None else as_list(self.stop)


def check_range(name: str, value: Any, kind: type, lowest: float, highest: float = math.inf) -> None:
    if not (isinstance(value, kind) and lowest <= value <= highest):  # type: ignore[operator]
        number = "a whole number" if kind is Integral else "a number"
        limits = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise MoeEdgeError(f"{name} must be {number} {limits}, not {value!r}.")


def parse_size(size: str | int) -> int:
    """Returns bytes. Text must have a full unit, as a bare number or letter could mean several things."""
    if isinstance(size, Integral) and size >= 0:
        return int(size)
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b", str(size).strip().lower())
    if not found:
        raise MoeEdgeError(f"{size!r} is not a size. Write it with its unit, such as 822MB or 4GiB.")
    unit: int = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return round(float(found[1]) * unit)
