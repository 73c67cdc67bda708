"""Digests of a checkpoint's contents. They are the keys for cached models and for saved work."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from moeedge.model.architecture import read_config, read_spec
from moeedge.model.files import read_json
from moeedge.model.layout import ADAPTER_CONFIG, CheckpointFiles
from moeedge.model.text import TextSettings
from moeedge.model.tokenizer_reader import read_text_parts
from moeedge.store.cache import digest, file_checksum, remembered, stamp

logger = logging.getLogger(__name__)

_SLOW_BYTES = 1 << 30
# Raise this when the same files give other `TextSettings`. They are then read again, and no model is remade.
_TEXT_VERSION = 2


def weights_identity(checkpoint: CheckpointFiles) -> str:
    """Returns a digest of the weights and the config values in use. Paths and dates do not count."""
    config = read_config(checkpoint.base)
    read_spec(config)  # This marks the keys that `config.used()` returns.
    local = checkpoint.weight_files()[len(checkpoint.shards()) if checkpoint.remote else 0 :]
    checksums: list[object] = [
        remembered(["checksum", stamp(path)], partial(_checksum, path))
        for path in local
        if path.is_file()  # A missing file is refused when the checkpoint is opened.
    ]
    checksums += checkpoint.remote or ()
    adapter = read_json(checkpoint.adapter / ADAPTER_CONFIG, dict[str, Any]) if checkpoint.adapter else {}
    return digest([config.used(), checksums, {key: value for key, value in adapter.items() if value}])


def text_identity(checkpoint: CheckpointFiles) -> tuple[str, TextSettings]:
    """Returns the tokenizer's digest and settings. They are cached, since transformers is slow to import."""

    def read() -> bytes:
        tokenizer, text = read_text_parts(checkpoint)
        return msgspec.json.encode([digest(tokenizer.to_str()), text])

    contents = {name: file_checksum(path) for name, path in checkpoint.text_files().items()}
    stored = remembered(["text", _TEXT_VERSION, contents], read)
    return msgspec.json.decode(stored, type=tuple[str, TextSettings])


def _checksum(path: Path) -> bytes:
    if path.stat().st_size > _SLOW_BYTES:
        logger.info(f"Reading {path.name} once, to compute its checksum.")
    return file_checksum(path).encode()
