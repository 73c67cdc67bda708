"""Progress bars for long steps."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)


def progress_bar(
    items: Iterable[Any] = (),
    description: str = "",
    total: int | None = None,
    *,
    unit: str,
    initial: int = 0,
    hidden: bool = False,
) -> tqdm[Any]:
    """A bar needs INFO messages to be on. If stderr is not a terminal, one line is logged in its place."""
    shown = logger.isEnabledFor(logging.INFO) and not hidden
    bar = tqdm(items, description, total, unit=unit, initial=initial, disable=None if shown else True)
    if shown and bar.disable:
        logger.info(f"{description}.")
    return bar
