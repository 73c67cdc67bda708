"""Reading from Hugging Face, through its own client."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from moeedge.errors import Interrupted, MoeEdgeError
from moeedge.progress import download_bar_class

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_name(model: str) -> bool:
    return not Path(model).exists() and is_valid_name(model)


def is_valid_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def is_download(folder: Path) -> bool:
    """Whether Hugging Face's client wrote this folder, in its cache or with --local-dir."""
    real = folder.resolve()
    in_cache = any(up.name == "snapshots" and up.parent.name.startswith("models--") for up in real.parents)
    return in_cache or any((up / ".cache/huggingface/download").is_dir() for up in (real, real.parent))


def download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Downloads the matching files. Returns the snapshot's folder, which is named after its revision."""
    from huggingface_hub import snapshot_download

    with _downloading(f"'{name}' is not a folder, and it"):
        bar = download_bar_class()
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=bar))


def cached_snapshot(name: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision) if is_valid_name(name) else None
    return Path(config).parent if isinstance(config, str) else None


def file_names(name: str, revision: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _downloading(f"The list of the files of '{name}'"):
        return list_repo_files(name, revision=revision)


def file_size(name: str, file: str, revision: str) -> int:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    with _downloading(f"{file} of '{name}'"):
        url = hf_hub_url(name, file, revision=revision)
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0


def read_range(name: str, file: str, revision: str, start: int, stop: int) -> bytes:
    from huggingface_hub import constants, hf_hub_url, utils

    with _downloading(f"{file} of '{name}'"):
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        url, timeout = hf_hub_url(name, file, revision=revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = utils.http_backoff("GET", url, headers=utils.build_hf_headers() | wanted, timeout=timeout)
        utils.hf_raise_for_status(response)
        if len(response.content) != stop - start:
            raise ValueError("the server does not send parts of files, so give --no-stream")
        return response.content


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _downloading(subject: str) -> Iterator[None]:
    try:
        yield
    except MoeEdgeError:
        raise
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise Interrupted(
            f"{subject} could not be downloaded from Hugging Face ({first_line(error)}). "
            "Check the name and the network; for a gated or private model, run `hf auth login`."
        ) from None
