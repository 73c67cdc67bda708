"""How large a sequence's state is: its KV cache, and what its recurrent layers carry from token to token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from moeedge.model.names import LayerNames, StateSpec
from moeedge.model.spec import Spec

States = Mapping[str, StateSpec]
KvType = Literal["int8", "float16"]

# A KV cache is sized and copied in whole pages of this many positions.
PAGE = 256
# A recurrent state cannot be rewound, so each sequence keeps this many copies to go back to.
SNAPSHOTS = 3


def model_states(spec: Spec, kv_dtype: str = "float16", *, with_mtp: bool = False) -> States:
    """Returns every tensor that the mixers declare, by name and in the order of the layers."""
    return {
        name: state._replace(dtype=kv_dtype) if state.per_position else state
        for index, layer in enumerate(spec.all_layers if with_mtp else spec.layers)
        for name, state in layer.mixer.states(LayerNames(index)).items()
    }


def bytes_per_position(states: States) -> int:
    return sum(state.nbytes for state in states.values() if state.per_position)


def recurrent_bytes(states: States) -> int:
    return sum(state.nbytes for state in states.values() if not state.per_position)


def sequence_bytes(states: States, positions: int) -> int:
    """Returns the memory that a sequence holds, with its snapshots and the copy from before a draft."""
    before_draft = recurrent_bytes({name: state for name, state in states.items() if not state.window})
    return positions * bytes_per_position(states) + (1 + SNAPSHOTS) * recurrent_bytes(states) + before_draft


def bytes_read(states: States, position: int) -> int:
    """Returns how much of the state a token at this position reads."""
    kv_cache = (state for state in states.values() if state.per_position)
    attended = sum(min(position, state.window or position) * state.nbytes for state in kv_cache)
    return attended + recurrent_bytes(states)
