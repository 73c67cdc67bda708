"""What the quantiser measured. A model runs without this record, and moeedge 0.1 wrote none."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from moeedge.store.folder import Folder

RECORD = "calibration.json"

# An expert with fewer calibration tokens than this also runs on some of its layer's other tokens.
TOPPED_UP_BELOW = 512
# An expert with fewer calibration tokens than this is reported as starved.
STARVED_BELOW = 32


class MatrixRecord(Struct):
    error: float  # The RMS of the outputs' error, divided by the RMS of the outputs.
    sensitivity: float | None  # The KL that the matrix was expected to add in INT4.


class CalibrationRecord(Struct):
    sources: list[tuple[str, int]]  # Each calibration file's name, without its folder, and its token count.
    matrices: dict[str, MatrixRecord]


def read_record(folder: Folder) -> CalibrationRecord | None:
    return (
        msgspec.json.decode(folder.read(RECORD), type=CalibrationRecord)
        if RECORD in folder.manifest.files
        else None
    )
