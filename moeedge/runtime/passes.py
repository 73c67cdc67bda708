"""Checking a back end as it opens, and remembering its pass. A failure is never remembered."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from moeedge.backends import Backend
from moeedge.errors import MoeEdgeError
from moeedge.model.state import KvType
from moeedge.runtime.self_check import Check, CheckFailed, check_bundle
from moeedge.store.cache import cache_folder, digest, read_cached, write_cached
from moeedge.store.folder import Folder
from moeedge.store.manifest import encode_manifest
from moeedge.store.trace import TRACE, TRACE_TOKENS
from moeedge.version import VERSION

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def open_and_check(
    bundle: Folder,
    open_backend: Callable[[KvType | None], Backend],
    kv_type: KvType | None,
    check: Callable[[Folder, Backend], Result],
) -> tuple[Backend, Result]:
    """Some models' keys need more than INT8. Unless that type was asked for, they get float16."""
    backend = open_backend(kv_type)
    try:
        return backend, check(bundle, backend)
    except CheckFailed as error:
        if kv_type or backend.kv_dtype != "int8":
            raise
        fault = error.fault
    del backend
    gc.collect()  # Memory may not hold two at once.
    backend = open_backend("float16")
    result = check(bundle, backend)
    logger.warning(
        f"This model gets a float16 KV cache, because with INT8 {fault}. "
        "Give --kv-cache float16 to start sooner."
    )
    return backend, result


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
    setting = backend.description, backend.platform, backend.traffic is not None, backend.kv_dtype
    return cache_folder() / "passes" / digest([VERSION, model, setting])
