"""What the quantiser measured. A model runs without it, and one from moeedge 0.1 has none."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from moeedge.store.folder import Folder

RECORD = "calibration.json"

# Calibration tokens: with fewer, an expert also runs on some of its layer's, or rests on little else.
TOPPED_UP_BELOW, STARVED_BELOW = 512, 32


class MatrixRecord(Struct):
    error: float  # The RMS of its outputs' error, over that of its outputs.
    sensitivity: float | None  # The KL that it was expected to add in INT4.


class CalibrationRecord(Struct):
    sources: list[tuple[str, int]]  # Each calibration file's name, without its folder, and its tokens.
    matrices: dict[str, MatrixRecord]


def read_record(folder: Folder) -> CalibrationRecord | None:
    return (
        msgspec.json.decode(folder.read(RECORD), type=CalibrationRecord)
        if RECORD in folder.manifest.files
        else None
    )
