"""What the user asks of the quantiser."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from moeedge.errors import MoeEdgeError
from moeedge.model.schemes import Scheme
from moeedge.store.manifest import Method
from moeedge.store.weights import WIDTHS

# A little over 4, so that the most sensitive matrices can be wider without many others being narrower.
DEFAULT_BITS = 4.2
# For a checkpoint of 4 bits that must be rounded again. At 4, its error would nearly double.
_SECOND_ROUNDING_BITS = 5.0
# At 2 bits, attention's error would outgrow its estimate.
LEAST_TRUNK_BITS = 3

Effort = Literal["normal", "high"]


@dataclass(frozen=True)
class QuantSettings:
    method: Method = "per-expert-awq"
    bits: float | None = None  # The average width of the matrices.
    calibration: tuple[Path, ...] = ()  # Files and folders. If there are none, the default text is used.
    max_size: int | None = None
    max_read: int | None = None
    effort: Effort = "normal"
    expert_tokens: int | None = None  # The calibration tokens for an average expert. None follows `effort`.

    def __post_init__(self) -> None:
        if self.method != "rtn":
            return
        if self.calibration or self.expert_tokens or self.effort != "normal":
            option = (
                "--calibration"
                if self.calibration
                else "--expert-tokens"
                if self.expert_tokens
                else "--effort"
            )
            raise MoeEdgeError(f"--rtn does not calibrate. Leave out either --rtn or {option}.")
        if self.limited or self.average_bits not in WIDTHS:
            raise MoeEdgeError(
                "--max-size, --max-read and an average of --bits choose each matrix's width by "
                f"calibration. Leave out --rtn, or give it one of {', '.join(map(str, WIDTHS))} bits."
            )

    def keeps_codes(self, scheme: Scheme | None) -> bool:
        """Whether a checkpoint's own codes are imported. Any setting asks for a new rounding."""
        return bool(scheme and scheme.keeps_codes) and self == QuantSettings()

    def for_source(self, scheme: Scheme | None) -> QuantSettings:
        if (
            scheme
            and scheme.bits == 4
            and self.bits is None
            and not self.limited
            and not self.keeps_codes(scheme)
        ):
            return replace(self, bits=_SECOND_ROUNDING_BITS)
        return self

    @property
    def limited(self) -> bool:
        return self.max_size is not None or self.max_read is not None

    @property
    def average_bits(self) -> float:
        """The most bits that the matrices may have on average."""
        if self.bits is not None:
            return self.bits
        return 4 if self.method == "rtn" else WIDTHS[-1] if self.limited else DEFAULT_BITS

    @property
    def text_factor(self) -> int:
        """How many times the usual amount of text is sampled and surveyed."""
        return 2 if self.effort == "high" else 1

    @property
    def survey_tokens(self) -> int:
        return 8192 * self.text_factor
