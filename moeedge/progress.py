"""Progress bars for long steps. They appear only if stderr is a terminal and INFO messages are on."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Importing it takes 20 ms, which starting a model should not pay.
    from tqdm import tqdm

logger = logging.getLogger(__name__)


def _bars_are_on() -> bool:
    return logger.isEnabledFor(logging.INFO) and sys.stderr is not None and sys.stderr.isatty()


def progress_bar(
    items: Iterable[Any] = (),
    description: str = "",
    total: int | None = None,
    *,
    unit: str,
    initial: int = 0,
    hidden: bool = False,
) -> tqdm[Any]:
    """Returns a bar over `items`. If no bar can appear, the description is logged once in its place."""
    from tqdm import tqdm

    drawn = _bars_are_on() and not hidden
    if not drawn and not hidden:
        logger.info(f"{description}.")
    return tqdm(items, description, total, unit=unit, initial=initial, disable=not drawn)


def download_bar_class() -> type[Any] | None:
    """Returns the `tqdm_class` for huggingface_hub, whose own bars would also go to redirected output."""
    from tqdm import tqdm

    class HiddenBar(tqdm):  # type: ignore[type-arg]  # tqdm is generic only in its type stubs.
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    return None if _bars_are_on() else HiddenBar
