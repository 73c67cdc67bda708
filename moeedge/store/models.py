"""The cache's quantised models and bundles."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from moeedge.errors import Interrupted, MoeEdgeError
from moeedge.store.cache import cache_folder, remembered, stamp
from moeedge.store.folder import Folder
from moeedge.store.manifest import MANIFEST, NewerFormat

logger = logging.getLogger(__name__)


def cached_folder(
    subject: str, path: Path, make: Callable[[Path], object], open_folder: Callable[[Path], Folder] = Folder
) -> Folder:
    """Opens the cached folder at `path`. If it is missing or damaged, `make` writes it first.

    A second process that needs the same folder waits for the first. `subject` names the folder in messages.
    """
    if not (found := open_if_intact(path, open_folder)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _waiting_for(FileLock(path.with_name(f".{path.name}.lock")), subject):
            if not (found := open_if_intact(path, open_folder)):
                state = f"The cached {subject} is damaged" if path.exists() else f"There is no {subject} yet"
                logger.info(f"{state}. Making one in {path}")
                shutil.rmtree(path, ignore_errors=True)
                make(path)
                return open_folder(path)
    logger.info(f"Using the {subject} cached in {path}")
    return found


def models_folder() -> Path:
    return cache_folder() / "models"


def _waiting_for(lock: FileLock, subject: str) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(lock.acquire(timeout=0))
    except Timeout:
        logger.info(f"Waiting for another moeedge command, which is making the {subject}.")
        stack.enter_context(lock)
    return stack


def open_if_intact(path: Path, open_folder: Callable[[Path], Folder] = Folder) -> Folder | None:
    """Opens a folder, or returns None if it is missing or damaged.

    The checksums are verified again only if a file has changed since the last check.
    """
    if not (path / MANIFEST).exists():
        return None
    try:
        folder = open_folder(path)
        for name in folder.manifest.files:
            folder.entry(name)
        stamps = [stamp(folder.location / name) for name in folder.manifest.files]
        remembered(["whole", folder.manifest.files, stamps], lambda: _verify_checksums(folder))
    except (NewerFormat, Interrupted):  # A full disk, while the folder is migrated, is no damage either.
        raise
    except MoeEdgeError:
        return None
    return folder


def _verify_checksums(folder: Folder) -> bytes:
    for name in folder.manifest.files:
        folder.verify(name)
    return b"whole"
