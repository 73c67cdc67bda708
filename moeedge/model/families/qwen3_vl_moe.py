"""The text model of Qwen3-VL MoE. For text, its three axes of positions are all the same."""

from msgspec.structs import replace

from moeedge.model.config import Config
from moeedge.model.families._settings import assemble, read_attention, read_qwen_mlps, read_sparse_mlp
from moeedge.model.families._tensors import Shapes, Source, Sources, usual_sources
from moeedge.model.spec import Spec


def skipped(config: Config) -> tuple[str, ...]:
    return ("model.visual.",)


def read_spec(config: Config) -> Spec:
    text = config.section("text_config")
    text.expect("norm_topk_prob", True)
    mlps = read_qwen_mlps(text, read_sparse_mlp(text, "moe_intermediate_size", renormalise=True))
    spec = assemble(text, read_attention(text, theta=500_000.0, qk_norm=True), mlps)
    text.refuse_unread()
    return replace(spec, tied_head=config.get("tie_word_embeddings", bool, False))


def layer_sources(config: Config, spec: Spec, index: int, stored: Shapes) -> Sources:
    """The published experts are [inputs, outputs]. As in transformers, only their shape says so."""
    sources = usual_sources(config, spec, index, stored)
    for name, weight in spec.layer_weights(index).items():
        part, shape = sources[name].parts[0], weight.shape[::-1]
        if shape != weight.shape and stored.get(part.tensor) == (part.stacked, *shape):
            sources[name] = Source((part._replace(shape=shape, convert=lambda matrix: matrix.T),))
    return sources
