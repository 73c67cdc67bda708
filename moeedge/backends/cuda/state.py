"""The small arrays through which the host and the kernels talk."""

from enum import IntEnum

import numpy as np

from moeedge.backends.experts.mailbox import MOST_TOKENS

# The most that one step may have: tokens, segments, tokens that are decoded or drafted, and rows of logits.
CHUNK, MOST_SEGMENTS, MOST_DECODED, MOST_SCORED = MOST_TOKENS, 32, 32, 32
LONGEST_DRAFT = 8  # Up to this many tokens of an answer, with its draft, are run as single tokens are.

SEGMENT = np.dtype([(name, np.int32) for name in ("first_row", "length", "position", "capacity")])
TOKEN = np.dtype([("id", np.int32), ("segment", np.int32)])
DRAW = np.dtype(
    [("row", np.int32), ("seed", np.int32)]
    + [(name, np.float32) for name in ("top_k", "top_p", "min_p", "temperature", "penalty", "unused")]
)
# Besides the sequences' addresses, this is all that changes from one step to the next.
STEP = np.dtype(
    [
        ("tokens", np.int32),
        ("decoded", np.int32),  # The rows of decoded tokens and their drafts. They come before the prompts.
        ("first_prompt", np.int32),  # Its place among the segments.
        ("segments", np.int32),
        ("scored", np.int32),
        ("unused", np.int32, 3),
        ("segment_table", SEGMENT, MOST_SEGMENTS),
        ("draws", DRAW, MOST_SCORED),  # There is one for each row that the head scores.
        ("token_table", TOKEN, CHUNK),
    ]
)

# A tile is the tokens that one tensor core instruction takes. inputs.py describes its record for each group.
TILE, RECORD_WORDS = 8, 160
STATE_UNIT = 64  # A place in the recurrent state counts units of this many floats, so it is aligned.
DELTA_CHUNK = 16  # The tokens of a prompt that DeltaNet takes at once.
BLOCK_ROWS = 64  # The rows of a matrix that one warp takes.

# A bound on the logits is found five bits at a time.
SHIFTS = (27, 22, 17, 12, 7, 2, 0)
CLASS_BLOCK = 32  # The classes of tokens in a program of `shortlist`.


class Bound(IntEnum):
    SHORTLIST = 0
    TOP_K = 1
    TOP_P = 2
    PEAK = 3
    NUCLEUS = 4  # The sum of odds that top-p must reach.
