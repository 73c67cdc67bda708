"""The small arrays through which the host and the kernels talk."""

from enum import IntEnum

import numpy as np

# All that changes from one run of the kernels to the next. The tokens follow it.
STATE = np.dtype(
    [
        ("count", np.int32),  # Tokens in this run.
        ("position", np.int32),  # Of the first of them.
        ("context", np.int32),
        ("row", np.int32),  # The token that the head scores.
        ("seed", np.int32),
        ("top_k", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("temperature", np.float32),
        ("penalty", np.float32),
    ]
)
STATE_WORDS = STATE.itemsize // 4

# A bound on the logits is found five bits at a time. The shortlist need not be exact, and stops early.
SHIFTS = (27, 22, 17, 12, 7, 2, 0)
SHORTLIST_SHIFTS = SHIFTS[:4]


class Bound(IntEnum):
    SHORTLIST = 0
    TOP_K = 1
    TOP_P = 2
    PEAK = 3
    NUCLEUS = 4  # The weight that top-p must reach.
