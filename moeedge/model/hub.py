"""Finding a checkpoint by its Hugging Face name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from moeedge.errors import MoeEdgeError
from moeedge.progress import download_bar_class

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_name(model: str) -> bool:
    return not Path(model).exists() and _NAME.fullmatch(model) is not None


def download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Downloads the matching files. Returns the snapshot's folder, which is named after its revision."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), tqdm_class=download_bar_class()
        )
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise MoeEdgeError(
            f"'{name}' is not a folder, and it could not be downloaded from Hugging Face ({reason}). "
            "Check the name and the network; for a gated model, run `hf auth login`."
        ) from None
    return Path(folder)
