"""What quantising a model takes, from its config alone. It needs no torch."""

from __future__ import annotations

import math

from msgspec.structs import replace

from moeedge.model.names import Weight
from moeedge.model.schemes import Scheme
from moeedge.model.spec import Spec
from moeedge.model.text import TextSettings
from moeedge.quant.corpus import MAX_TOKENS
from moeedge.quant.settings import QuantSettings
from moeedge.store.layout import is_matrix
from moeedge.store.manifest import Manifest, Origin, Recipe
from moeedge.store.sizes import even_widths, model_size

# By default, an average expert gets this many tokens. A small expert needs only 8 for each of its inputs.
EXPERT_TOKENS, _TOKENS_PER_INPUT = 8192, 8
MOST_TOKENS = 1 << 17  # The default stops here, because time grows with the tokens of all experts together.
_DEFAULT_TEXT_TOKENS = 18_000
# One core's seconds for each weight, and for each active weight times each token. docs/performance.md has the
# runs that they were fitted to.
_IMPORTING, _ROUNDING, _CALIBRATING = 15e-9, 300e-9, 45e-12


def missing_tokens(spec: Spec, settings: QuantSettings, given: int) -> int:
    """Returns how many tokens to add to those that were given."""
    routed = [layer.mlp for layer in spec.layers if layer.mlp.router]
    if not routed or settings.method == "rtn":
        return 0
    sparsity = max(mlp.routed / mlp.top_k for mlp in routed)
    if settings.expert_tokens is None:
        usual = min(EXPERT_TOKENS, _TOKENS_PER_INPUT * spec.hidden) * sparsity
        wanted = min(usual, MOST_TOKENS) * settings.text_factor
    else:
        wanted = min(settings.expert_tokens * sparsity, MAX_TOKENS)
    return max(0, math.ceil(wanted) - given)


def notes_size(spec: Spec, settings: QuantSettings, tokens: int) -> int:
    """Returns the bytes of saved work: each layer's input in the survey, and the state of each pass.

    A state counts twice, because the old file and the new one both exist while it is saved.
    """
    rows = min(tokens, settings.survey_tokens) * (len(spec.layers) + 3) + 2 * tokens
    heads = sum((m.heads + m.kv_heads) * m.head_dim**2 for m in spec.attentions)
    return 4 * (rows * spec.hidden + 2 * heads)


def expected_manifest(spec: Spec, scheme: Scheme | None, settings: QuantSettings) -> Manifest:
    """Returns a manifest with about the size of what the quantiser would make."""
    imports = scheme and settings.keeps_codes(scheme)
    bits = scheme.width if scheme and imports else settings.for_source(scheme).average_bits
    recipe, text = Recipe("imported" if imports else settings.method, bits, 0, []), TextSettings(None, {}, ())
    manifest = Manifest(kind="quantised model", origin=Origin(""), spec=spec, text=text, recipe=recipe)
    return replace(manifest, scale_bits=16 if imports else 8).with_widths(even_widths(spec, bits))


def checkpoint_bytes(spec: Spec, scheme: Scheme | None, layer: int | None = None) -> int:
    """Returns the size of one layer, or of the whole. It takes unquantised weights to be BF16."""

    def size(weight: Weight) -> float:
        is_packed = scheme and is_matrix(weight) and (scheme.method != "mxfp4" or weight.share < 1)
        return math.prod(weight.shape) * (scheme.bits + 0.2 if scheme and is_packed else 16) / 8

    return int(sum(map(size, (spec.weights() if layer is None else spec.layer_weights(layer)).values())))


def quantiser_disk(spec: Spec, scheme: Scheme | None, settings: QuantSettings) -> int:
    """Returns the most disk that the output and the saved work take."""
    output = model_size(expected_manifest(spec, scheme, settings), 0)
    output = min(output, settings.max_size or output)
    return output + notes_size(spec, settings, _tokens(spec, scheme, settings))


def streaming_disk(spec: Spec, scheme: Scheme | None) -> int:
    """Returns the most that streaming holds of the checkpoint."""
    layers = [checkpoint_bytes(spec, scheme, index) for index in range(len(spec.layers))]
    return checkpoint_bytes(spec, scheme) - sum(layers) + 2 * max(layers)


def core_seconds(spec: Spec, scheme: Scheme | None, settings: QuantSettings) -> float:
    weights = [(math.prod(each.shape), each.share) for each in spec.weights().values() if is_matrix(each)]
    total, active = sum(count for count, _ in weights), sum(count * share for count, share in weights)
    tokens = _tokens(spec, scheme, settings)
    return total * (_ROUNDING if tokens else _IMPORTING) + active * tokens * _CALIBRATING


def _tokens(spec: Spec, scheme: Scheme | None, settings: QuantSettings) -> int:
    if settings.keeps_codes(scheme) or settings.method == "rtn":
        return 0
    return _DEFAULT_TEXT_TOKENS + missing_tokens(spec, settings, _DEFAULT_TEXT_TOKENS)
