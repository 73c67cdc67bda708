"""All layers' states in three tensors, so that a sequence is three pointers to the kernels."""

from __future__ import annotations

import math

from moeedge.backends.cpu.batch import CHUNK, TENSORS
from moeedge.backends.cpu.kernels.kv_cache import SCALE_BYTES
from moeedge.model.mixers import Attention
from moeedge.model.names import LayerNames, StateSpec
from moeedge.model.spec import Spec
from moeedge.model.state import PAGE, SNAPSHOTS, KvType, States
from moeedge.store.planes import PANEL
from moeedge.store.weights import GROUP, round_up

DEFAULT_KV_TYPE: KvType = "int8"
_WIDEST_STRIP = 64  # The scan's kernel pads its channels to this at most.


class PackedState:
    def __init__(self, spec: Spec, kv_type: KvType, context: int, *, with_mtp: bool = False) -> None:
        self.has_mtp = with_mtp
        self.kv_layouts: dict[int, dict[str, int]] = {}  # By layer, the fields of its `KvLayout`.
        self.offsets: dict[str, int] = {}  # Those of the recurrent states, in floats.
        sizes = dict.fromkeys(TENSORS, 0)
        for index, layer in enumerate(spec.all_layers if with_mtp else spec.layers):
            if isinstance(layer.mixer, Attention):
                self.kv_layouts[index] = _place_kv_cache(layer.mixer, kv_type, context, sizes)
                continue
            for name, state in layer.mixer.states(LayerNames(index)).items():
                self.offsets[name] = sizes["recurrent"]
                sizes["recurrent"] += math.prod(state.shape[:-1]) * round_up(state.shape[-1], _WIDEST_STRIP)
        for layout in self.kv_layouts.values():
            layout.setdefault("page_stride", sizes["kv_cache"])
        packed = {
            "kv_cache": StateSpec((1, sizes["kv_cache"] // PAGE), "uint8", per_position=True),
            "windows": StateSpec((sizes["windows"],), "uint8", window=CHUNK),
            "recurrent": StateSpec((sizes["recurrent"],)),
        }
        self.states: States = {name: state for name, state in packed.items() if sizes[name]}


def _place_kv_cache(mixer: Attention, kv_type: KvType, context: int, sizes: dict[str, int]) -> dict[str, int]:
    """Adds the layer's bytes to those of a page, or to those of the windows."""
    is_int8 = kv_type == "int8"
    head_dim = mixer.head_dim + (mixer.latent.rank if mixer.latent else 0)  # The latent is in the keys too.
    value_dim = round_up(mixer.value_dim, GROUP if is_int8 else PANEL)
    key_dim, element_bytes = (round_up(head_dim, GROUP), 1) if is_int8 else (head_dim, 2)
    page_bytes = PAGE * mixer.kv_heads * ((key_dim + value_dim) * element_bytes + SCALE_BYTES * is_int8)
    # A ring holds a chunk and its first token's window. It needs snapshots, so only a small one saves memory.
    ring_pages = -(-((mixer.window or context) + CHUNK) // PAGE) + 1
    if (1 + SNAPSHOTS) * ring_pages * PAGE > context // 2:
        ring_pages = 0
    tensor = "windows" if ring_pages else "kv_cache"
    layout = {
        "offset": sizes[tensor],
        "ring_pages": ring_pages,
        "element_bytes": element_bytes,
        "kv_heads": mixer.kv_heads,
        "gqa_group": mixer.gqa_group,
        "head_dim": head_dim,
        "value_head_dim": mixer.value_dim,
        "key_dim": key_dim,
        "value_dim": value_dim,
    }
    sizes[tensor] += page_bytes * (ring_pages or 1)
    return layout | ({"page_stride": page_bytes} if ring_pages else {})
