"""`moeedge.push`"""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from moeedge.arguments import AnyPath, as_path
from moeedge.errors import MoeEdgeError, explaining_os_errors
from moeedge.measure.summary import CARD_MARK, model_card, shareable
from moeedge.model import hub
from moeedge.sources import open_stored
from moeedge.store.manifest import MANIFEST, encode_manifest, read_manifest

_CARD = "README.md"


class Pushed(Struct):
    """The result of `push`."""

    name: str
    url: str
    revision: str
    private: bool
    bytes: int


@explaining_os_errors()
def push(model: AnyPath, name: str, *, public: bool = False) -> Pushed:
    """Publishes a quantised model or a bundle on Hugging Face, in one commit, with a model card.

    Args:
        model: The folder of a quantised model or a bundle.
        name: The repository, as owner/model. It must be new, empty, or the result of an earlier `push`.
        public: Whether anyone may download it. Without this, a repository that is public is refused.

    Raises:
        MoeEdgeError: If a file is damaged, the repository holds something else, or the upload fails.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    path = as_path("model", model)
    if not hub.is_valid_name(as_path("name", name)):
        raise MoeEdgeError(f"'{name}' is not a repository's name. Write it as owner/model.")
    if not (folder := open_stored(path)):
        raise MoeEdgeError(f"{path} is neither a quantised model nor a bundle. Run `moeedge quantize` first.")
    manifest = replace(folder.manifest, origin=shareable(folder.manifest.origin))
    for file in manifest.files:
        folder.verify(file)
    contents: dict[str, Path | bytes] = {file: folder.location / file for file in manifest.files}
    contents[MANIFEST] = encode_manifest(manifest)
    api = HfApi()
    try:
        url = api.create_repo(name, private=not public, exist_ok=True)
        info = api.model_info(name)
        if not info.private and not public:
            raise MoeEdgeError(
                f"'{name}' exists and is public. Give --public to publish there, or another name."
            )
        present = {each.rfilename for each in info.siblings or ()}
        earlier, has_own_card = _earlier_push(name, present, info.sha)
        if not has_own_card:
            contents[_CARD] = model_card(manifest, name).encode()
        added = [CommitOperationAdd(file, content) for file, content in contents.items()]
        removed = [CommitOperationDelete(file) for file in sorted(earlier & present - contents.keys())]
        message = f"Add a {manifest.kind} of {manifest.origin.model}"
        commit = api.create_commit(name, [*added, *removed], commit_message=message, parent_commit=info.sha)
        if public and info.private:
            api.update_repo_settings(name, private=False)
    except MoeEdgeError:
        raise
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise MoeEdgeError(
            f"'{name}' could not be pushed to Hugging Face ({hub.first_line(error)}). "
            "Check the network, and run `hf auth login` with a token that may write there."
        ) from None
    return Pushed(name, str(url), commit.oid, not public, folder.size())


def _earlier_push(name: str, present: set[str], revision: str | None) -> tuple[set[str], bool]:
    """Returns the files that an earlier push left, and whether someone has written their own card."""
    if MANIFEST not in present and (others := present - {".gitattributes", _CARD}):
        raise MoeEdgeError(f"'{name}' holds other files, such as {min(others)}. Choose another name.")
    folder = hub.download(name, [MANIFEST, _CARD], revision) if present & {MANIFEST, _CARD} else Path()
    files = set(read_manifest(folder).files) if MANIFEST in present else set()
    return files, _CARD in present and CARD_MARK.encode() not in (folder / _CARD).read_bytes()
