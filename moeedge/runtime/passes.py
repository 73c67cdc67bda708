"""Remembering where a bundle has passed its self-check. A failure is never remembered."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path

from moeedge.backends import Backend
from moeedge.errors import MoeEdgeError
from moeedge.runtime.self_check import Check, check_bundle
from moeedge.store.cache import cache_folder, digest, read_cached, write_cached
from moeedge.store.folder import Folder
from moeedge.store.manifest import encode_manifest
from moeedge.store.trace import TRACE, TRACE_TOKENS
from moeedge.version import VERSION

logger = logging.getLogger(__name__)


def check_unless_passed(bundle: Folder, backend: Backend) -> None:
    """A pass in a short context has seen only part of the trace, and so does not cover a longer one."""
    covered = int(read_cached(_record(bundle, backend)) or 0)
    if covered < min(backend.context, TRACE_TOKENS):
        check_and_remember(bundle, backend)


def check_and_remember(bundle: Folder, backend: Backend) -> Check:
    record = _record(bundle, backend)
    try:
        check = check_bundle(bundle, backend)
    except MoeEdgeError:
        with contextlib.suppress(OSError):
            record.unlink()
        raise
    if check.tokens and TRACE not in bundle.manifest.files:
        logger.warning(
            f"{bundle.path} has no trace, so its self-check is weak. Build it again where torch is installed."
        )
    with contextlib.suppress(OSError):  # Without a cache that can be written, every start checks.
        write_cached(record, b"%d" % backend.context)
    return check


def _record(bundle: Folder, backend: Backend) -> Path:
    model = encode_manifest(bundle.manifest)  # It has the checksum of every file.
    setting = backend.description, backend.platform, backend.pool is not None, backend.kv_dtype
    return cache_folder() / "passes" / digest([VERSION, model, setting])
