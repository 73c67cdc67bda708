"""The small arrays through which the host and the kernels talk."""

from enum import IntEnum

import numpy as np

# This is all that changes from one run of the kernels to the next. The token ids follow it.
STATE = np.dtype(
    [
        ("count", np.int32),  # The number of tokens in this run.
        ("position", np.int32),  # The position of the first token.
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

# A bound on the logits is found five bits at a time.
SHIFTS = (27, 22, 17, 12, 7, 2, 0)
CLASS_BLOCK = 32  # The classes of tokens in a program of `shortlist`.


class Bound(IntEnum):
    SHORTLIST = 0
    TOP_K = 1
    TOP_P = 2
    PEAK = 3
    NUCLEUS = 4  # The sum of odds that top-p must reach.
