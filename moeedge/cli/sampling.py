"""The sampling options, whose defaults come from the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from moeedge.model.text import SAMPLING_TYPES


def describe_sampling(defaults: Mapping[str, float], given: Mapping[str, Any] | None = None) -> str:
    """Names the model's `defaults` that `given` leaves in force. Returns no text if there are none."""
    used = [name for name in SAMPLING_TYPES if name in defaults and name not in (given or {})]
    listed = ", ".join(f"{name} {defaults[name]:g}" for name in used)
    return listed and f"Sampling defaults from the model: {listed}."
