"""Rotary position angles, shared by every back end."""

import numpy as np
from numpy.typing import NDArray

from moeedge.model.spec import Attention, RopeScaling


def rope_table(mixer: Attention, start: int, stop: int) -> NDArray[np.float32]:
    """[positions, rotary_dim]: cosines, then sines. Channel i turns with channel i + rotary_dim / 2."""
    frequencies = mixer.rope_theta ** -(np.arange(0, mixer.rotary_dim, 2) / mixer.rotary_dim)
    if scaling := mixer.rope_scaling:
        frequencies *= 1 - _slowed_share(frequencies, mixer, scaling) * (1 - 1 / scaling.factor)
    angles = np.outer(np.arange(start, stop, dtype=np.float32), frequencies.astype(np.float32))
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    return np.asarray(table * (scaling.gain if scaling else 1), np.float32)


def _slowed_share(
    frequencies: NDArray[np.float64], mixer: Attention, scaling: RopeScaling
) -> NDArray[np.float64]:
    if scaling.kind == "linear":
        return np.ones_like(frequencies)
    turns = frequencies * scaling.original_positions / (2 * np.pi)
    if scaling.kind == "llama3":
        return np.interp(turns, [scaling.slow, scaling.fast], [1, 0])
    # YaRN blends by channel, between those that turn `fast` and `slow` times.
    first, last = len(turns) * np.log(turns[0] / [scaling.fast, scaling.slow]) / np.log(mixer.rope_theta)
    if scaling.whole_channels:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, mixer.rotary_dim - 1)
    return np.asarray(np.clip((np.arange(len(turns)) - first) / (last - first or 1e-3), 0, 1))
