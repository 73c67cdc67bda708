"""The memory that the CPU back end takes besides its weights, known before any of it is taken."""

from __future__ import annotations

import math

from moeedge.backends.cpu.batch import CHUNK, HEAD_CHUNK
from moeedge.backends.cpu.kernels.attention import TILES_PER_THREAD
from moeedge.backends.cpu.kernels.inputs import InputGroup
from moeedge.backends.cpu.kernels.page_attention import HEADER
from moeedge.backends.cpu.kernels.unpack import UNPACKED_BYTES
from moeedge.backends.experts.budget import MemoryNeeds
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import parts_shape
from moeedge.backends.experts.policy import Sizes
from moeedge.model.mixers import Attention
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec
from moeedge.model.state import PAGE, States
from moeedge.store.layout import is_matrix
from moeedge.store.weights import GROUP, round_up

_WIDEST_TILE = 12
_PADDING = 4 * GROUP
_BYTES_PER_MATRIX = 1024  # The Python objects that describe a matrix take about this much.


def cpu_needs(files: LayerFiles, states: States, taken: int, threads: int) -> MemoryNeeds:
    spec = files.manifest.spec
    working = buffer_bytes(spec) + _BYTES_PER_MATRIX * len(files.manifest.weights)
    working += threads * UNPACKED_BYTES
    cos_sin = sum(4 * mixer.rotary_dim for mixer in set(spec.attentions))
    floats = sum({HEADER + round_up(mixer.value_dim, GROUP) for mixer in spec.attentions})
    shared_parts = -(-4 * floats * _WIDEST_TILE * TILES_PER_THREAD * threads // PAGE)
    needs = files.needs(taken + working, states, cos_sin + shared_parts)
    return needs._replace(lazy_cache=True, paging=4 * math.prod(parts_shape(spec)))


def worker_needs(files: LayerFiles, sizes: Sizes, taken: int, threads: int) -> MemoryNeeds:
    """For the experts alone. The mailbox and a rank's messages take under three times the parts."""
    spec = files.manifest.spec
    working = _expert_input_bytes(spec) + 10 * math.prod(parts_shape(spec))
    working += _BYTES_PER_MATRIX * len(files.manifest.weights) + threads * UNPACKED_BYTES
    return MemoryNeeds(taken + working, 0, sizes)


def _expert_input_bytes(spec: Spec) -> int:
    inputs = 0
    for mlp in {mlp for layer in spec.layers for mlp in (layer.mlp, layer.dense) if mlp}:
        slots = CHUNK * mlp.active + _WIDEST_TILE * mlp.experts
        inputs += slots * (round_up(spec.hidden, GROUP) + mlp.width + 2 * GROUP)
    return inputs * InputGroup.SLOT_BYTES // GROUP


def buffer_bytes(spec: Spec) -> int:
    """Returns an upper bound on the recorder's buffers. Layers that are alike share theirs."""
    rows = CHUNK + _WIDEST_TILE
    hidden = round_up(spec.hidden, GROUP)
    names = LayerNames(0)
    branches = 2 * any(layer.post_norms for layer in spec.layers)
    floats, inputs = (2 + branches) * (hidden + _PADDING), hidden
    for mixer in {layer.mixer for layer in spec.layers}:
        weights = mixer.inputs(names, hidden) | mixer.others(names, hidden)
        for name, weight in weights.items():
            if is_matrix(weight):
                floats += weight.shape[name == names.output] + _PADDING
                inputs += weight.shape[1] + GROUP
        if isinstance(mixer, Attention) and mixer.latent:  # Its joined queries and keys, and its result.
            floats += (2 * mixer.heads + 1) * (mixer.head_dim + mixer.value_dim)
    inputs *= rows + _WIDEST_TILE
    choices = 8 * CHUNK * sum(layer.mlp.active for layer in spec.layers)
    logits = 4 * HEAD_CHUNK * (spec.vocab + 4096)
    return (
        4 * rows * floats
        + inputs * InputGroup.SLOT_BYTES // GROUP
        + _expert_input_bytes(spec)
        + choices
        + logits
    )
