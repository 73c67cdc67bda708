"""What decides a quantised model, so that saved work is found again exactly when it still holds."""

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


def weights_identity(checkpoint: CheckpointFiles) -> str:
    """From the contents of the weights and the settings that are read, and not from names or dates."""
    config = read_config(checkpoint.base)
    read_spec(config)
    checksums = [
        remembered(["checksum", stamp(path)], partial(_checksum, path))
        for path in checkpoint.weight_files()
        if path.is_file()  # One that is missing is refused when the checkpoint is opened.
    ]
    adapter = read_json(checkpoint.adapter / ADAPTER_CONFIG, dict[str, Any]) if checkpoint.adapter else {}
    return digest([config.used(), checksums, {key: value for key, value in adapter.items() if value}])


def text_identity(checkpoint: CheckpointFiles) -> tuple[str, TextSettings]:
    """The tokenizer's digest, and its settings. It is remembered, as importing transformers takes seconds."""

    def read() -> bytes:
        tokenizer, text = read_text_parts(checkpoint)
        return msgspec.json.encode([digest(tokenizer.to_str()), text])

    contents = {name: file_checksum(path) for name, path in checkpoint.text_files().items()}
    return msgspec.json.decode(remembered(["text", contents], read), type=tuple[str, TextSettings])


def _checksum(path: Path) -> bytes:
    if path.stat().st_size > _SLOW_BYTES:
        logger.info(f"Reading {path.name} once, to know it by its contents.")
    return file_checksum(path).encode()
