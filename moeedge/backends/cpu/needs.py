"""The memory that the CPU back end takes besides its weights, known before any of it is taken."""

from __future__ import annotations

from moeedge.backends import SAVED_STATES
from moeedge.backends.cpu.kernels.inputs import InputGroup
from moeedge.backends.cpu.layout import HALF_PANEL
from moeedge.backends.cpu.pasts import CHUNK, HEAD_CHUNK
from moeedge.backends.experts.budget import MemoryNeeds
from moeedge.backends.experts.files import LayerFiles
from moeedge.model.spec import LayerNames, Spec
from moeedge.store.weights import GROUP, round_up

_WIDEST_TILE = 12
_PADDING = 4 * GROUP
_BYTES_PER_MATRIX = 1024  # Of the Python objects that describe it.


def cpu_needs(split: LayerFiles, taken: int, threads: int) -> MemoryNeeds:
    spec = split.manifest.spec
    described = _BYTES_PER_MATRIX * sum(map(len, split.regions.values()))
    states = 4 * spec.state_values * (1 + SAVED_STATES)
    needs = split.needs(taken + buffer_bytes(spec) + described + states, lazy_cache=True)
    padding = sum(2 * each.kv_heads * (-each.head_dim % HALF_PANEL) for each in spec.attentions)
    angles, scores = (
        sum(4 * each.rotary_dim for each in set(spec.attentions)),
        4 * (_WIDEST_TILE + 1) * threads,
    )
    return needs._replace(per_position=needs.per_position + padding + angles + scores)


def buffer_bytes(spec: Spec) -> int:
    """No less than the recorder's buffers take. Layers that are alike share theirs."""
    rows, hidden, names = CHUNK + _WIDEST_TILE, round_up(spec.hidden, GROUP), LayerNames(0)
    floats, inputs = 2 * (hidden + _PADDING), hidden
    for mixer in {layer.mixer for layer in spec.layers}:
        projected = mixer.inputs(names, hidden).values()
        mixed = mixer.others(names, hidden)[names.output].shape[1] + _PADDING
        floats += mixed + sum(weight.shape[0] + _PADDING for weight in projected)
        inputs += mixed + len(projected) * hidden
    inputs *= rows + _WIDEST_TILE
    for mlp in {layer.mlp for layer in spec.layers}:
        slots = CHUNK * mlp.active + _WIDEST_TILE * mlp.experts
        inputs += slots * (hidden + mlp.width + 2 * GROUP)
    choices = 8 * CHUNK * sum(layer.mlp.active for layer in spec.layers)
    logits = 4 * HEAD_CHUNK * (spec.vocab + 4096)
    return 4 * rows * floats + inputs * InputGroup.SLOT_BYTES // GROUP + choices + logits
