"""What users are told: errors that they can fix, and notes on what is happening."""

import sys
from importlib.util import find_spec


class MoeEdgeError(Exception):
    """Something the user can fix. The message names the cause and the remedy."""


def require_torch(task: str) -> None:
    if find_spec("torch") is None:
        raise MoeEdgeError(
            f"{task} needs the 'convert' extra. In the moeedge checkout, run: pip install '.[convert]'"
        )


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
