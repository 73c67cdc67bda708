"""RoPE's cosines and sines, which every back end shares."""

import numpy as np
from numpy.typing import NDArray

from moeedge.model.mixers import Attention, RopeScaling


def rope_table(mixer: Attention, start: int, stop: int) -> NDArray[np.float32]:
    """Returns [positions, rotary_dim]: cosines, then sines. Channel i is paired with i + rotary_dim / 2."""
    frequencies = mixer.rope_theta ** -(np.arange(0, mixer.rotary_dim, 2) / (mixer.rotary_dim or 1))
    if scaling := mixer.rope_scaling:
        frequencies *= 1 - _interpolation_weights(frequencies, mixer, scaling) * (1 - 1 / scaling.factor)
    angles = np.outer(np.arange(start, stop, dtype=np.float32), frequencies.astype(np.float32))
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    return np.asarray(table * (scaling.gain if scaling else 1), np.float32)


def _interpolation_weights(
    frequencies: NDArray[np.float64], mixer: Attention, scaling: RopeScaling
) -> NDArray[np.float64]:
    """Returns a weight for each frequency: 1 divides it by the scaling factor, and 0 leaves it alone."""
    if scaling.kind == "linear":
        return np.ones_like(frequencies)
    rotations = frequencies * scaling.original_positions / (2 * np.pi)
    if scaling.kind == "llama3":
        return np.interp(rotations, [scaling.slow, scaling.fast], [1, 0])
    # YaRN blends by channel, between those that make `fast` and `slow` rotations in the original context.
    first, last = (
        len(rotations) * np.log(rotations[0] / [scaling.fast, scaling.slow]) / np.log(mixer.rope_theta)
    )
    if scaling.whole_channels:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, mixer.rotary_dim - 1)
    return np.asarray(np.clip((np.arange(len(rotations)) - first) / (last - first or 1e-3), 0, 1))
