"""The structure of every model, once.

It branches on the spec and never on a tensor, so a back end may run it directly or record it.
"""

from __future__ import annotations

from moeedge.model.mixers import Attention, Convolution, DeltaNet, NoMixer
from moeedge.model.names import FINAL_NORM, LayerNames
from moeedge.model.operations import MtpOperations, Operations, Routing, Rows
from moeedge.model.spec import Spec


def _attend(ops: Operations[Rows, Routing], mixer: Attention, names: LayerNames, x: dict[str, Rows]) -> Rows:
    if mixer.latent and (rank := mixer.latent.query_rank):
        queries = list(mixer.queries(names, rank))
        x |= zip(queries, ops.linear(x[names.query_down], names.query_norm, queries), strict=True)
    query, key, value = x[names.query], x[names.key], x[names.value]
    if mixer.row_norm:
        query, key = ops.normalise(query, names.query_norm), ops.normalise(key, names.key_norm)
    if mixer.value_norm:
        value = ops.normalise(value, names.value_norm)
    if mixer.latent:
        latent = ops.per_head(x[names.query_content], names.key_ups(mixer.heads))
        return ops.per_head(ops.attend(query, key, value, mixer, names, latent), names.value_ups(mixer.heads))
    mixed = ops.attend(query, key, value, mixer, names, None)
    return ops.gate(mixed, x[names.gate], "sigmoid") if mixer.gated else mixed


def run_mixer(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    layer, names = spec.all_layers[index], LayerNames(index)
    if isinstance(mixer := layer.mixer, NoMixer):
        return x
    matrices = list(mixer.inputs(names, spec.hidden))
    inputs = ops.linear(x, names.mixer_norm, matrices)
    if isinstance(mixer, Attention):
        mixed = _attend(ops, mixer, names, dict(zip(matrices, inputs, strict=True)))
    elif isinstance(mixer, Convolution):
        key, gate, value = inputs
        mixed = ops.gate(ops.convolve(ops.gate(value, key, "linear"), mixer, names, "linear"), gate, "linear")
    else:
        qkv, gate, rates = inputs
        mixed = ops.scan(ops.convolve(qkv, mixer, names, "silu"), rates, mixer, names)
        if isinstance(mixer, DeltaNet):
            mixed = ops.gate(ops.normalise(mixed, names.output_norm), gate, "silu")
        else:
            mixed = ops.normalise(ops.gate(mixed, gate, "silu"), names.output_norm, mixer.key_heads)
    if layer.post_norms:
        return ops.add_normalised(x, [ops.add_linear(None, mixed, names.output)], names.post_mixer_norm, None)
    return ops.add_linear(x, mixed, names.output)


def run_mlp(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    layer, names = spec.all_layers[index], LayerNames(index)
    routing = ops.route(x, layer.mlp, names) if layer.mlp.router else None
    if not layer.post_norms:
        return ops.add_experts(x, x, routing, layer.mlp, names) if layer.mlp.experts else x
    branches = [ops.add_experts(None, x, routing, layer.mlp, names)]
    if layer.dense:
        sparse = ops.normalise(branches[0], names.branch_norm)
        dense = ops.add_experts(None, x, None, layer.dense, names.dense)
        branches = [sparse, ops.normalise(dense, names.dense.branch_norm)]
    return ops.add_normalised(x, branches, names.post_mlp_norm, names.layer_scale)


def run_layer(ops: Operations[Rows, Routing], spec: Spec, index: int, x: Rows) -> Rows:
    return run_mlp(ops, spec, index, run_mixer(ops, spec, index, x))


def run_body(ops: Operations[Rows, Routing], spec: Spec) -> Rows:
    """Runs everything before `logits`, which callers ask for only where they need it."""
    x = ops.embed()
    for index in range(len(spec.layers)):
        x = run_layer(ops, spec, index, x)
    return x


def run_mtp(ops: MtpOperations[Rows, Routing], spec: Spec, hidden: Rows) -> Rows:
    """Takes the result of `run_body`, when the current tokens are those that follow its rows.

    The `logits` of what it returns are a guess at the tokens after those.
    """
    names = LayerNames(len(spec.layers))
    hidden = ops.normalise(ops.normalise(hidden, FINAL_NORM), names.hidden_norm)
    embedded = ops.normalise(ops.embed_apart("next tokens", 1.0), names.embedding_norm)
    x = ops.add_linear(ops.embed_apart("mtp residual", 0.0), hidden, names.from_hidden)
    x = run_layer(ops, spec, names.index, ops.add_linear(x, embedded, names.from_embedding))
    return ops.normalise(x, names.head_norm)
