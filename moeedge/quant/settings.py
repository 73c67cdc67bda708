"""What the user asks of the quantiser."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from moeedge.errors import MoeEdgeError
from moeedge.store.manifest import Method


@dataclass(frozen=True)
class QuantSettings:
    method: Method = "per-expert-awq"
    bits: Literal[4, 8] = 4
    calibration: tuple[Path, ...] = ()  # Files and folders. If there are none, the default text is used.
    max_size: int | None = None
    max_read: int | None = None

    def __post_init__(self) -> None:
        if self.method == "rtn" and self.calibration:
            raise MoeEdgeError("--rtn does not calibrate. Leave out either --rtn or --calibration.")
        if self.limited and (self.method == "rtn" or self.bits == 8):
            option = "--rtn" if self.method == "rtn" else "--bits 8"
            raise MoeEdgeError(
                f"--max-size and --max-read choose each matrix's width by calibration. Leave out {option}."
            )

    @property
    def limited(self) -> bool:
        return self.max_size is not None or self.max_read is not None

    @property
    def survey_tokens(self) -> int:
        """A limit often leaves many close choices between matrices, and these need more tokens to decide."""
        return 8192 if self.limited else 4096
