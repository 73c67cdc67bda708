"""Rotary position angles, shared by every back end."""

import numpy as np
from numpy.typing import NDArray

from moeedge.model.spec import Attention


def rope_table(mixer: Attention, start: int, stop: int) -> NDArray[np.float32]:
    """[positions, head_dim]: cosines, then sines. Channel i turns with channel i + head_dim / 2."""
    frequencies = mixer.rope_theta ** -(np.arange(0, mixer.head_dim, 2) / mixer.head_dim)
    angles = np.outer(np.arange(start, stop, dtype=np.float32), frequencies.astype(np.float32))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
