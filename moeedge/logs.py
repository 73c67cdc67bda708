"""Sending the "moeedge" logger's messages to stderr, in this process and in its child processes.

Importing moeedge sets up no logging. Only the command line and the benchmark's child processes use this.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")

_logger = logging.getLogger("moeedge")


class _StderrHandler(logging.Handler):
    """Unlike `logging.StreamHandler`, this lets a closed pipe stop the program, as it stops any Unix tool.

    It also looks up `sys.stderr` for each message, so it follows a redirection.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr:
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


_handler = _StderrHandler()


def log_to_stderr(level: int) -> None:
    """Shows each message of this level or above as a plain line. It is safe to call this more than once."""
    _logger.addHandler(_handler)
    _logger.setLevel(level)
    # If another library gave the root logger a handler, every message would otherwise appear twice.
    _logger.propagate = False


def with_current_log_level(work: Callable[[], T]) -> Callable[[], T]:
    """Wraps work for a spawned process, which does not inherit this process's logging settings."""
    return partial(_run_with_log_level, _logger.getEffectiveLevel(), work)


def _run_with_log_level(level: int, work: Callable[[], T]) -> T:
    log_to_stderr(level)
    return work()
