"""Sharing a model's experts between the processes that torchrun starts.

Rank 0 runs the model. After each router it sends the tokens' rows to the ranks that hold the chosen experts.
"""

import os


def launched_rank() -> int | None:
    """Returns this process's rank, or None unless torchrun has started several."""
    is_shared = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    return int(os.environ["RANK"]) if is_shared else None
