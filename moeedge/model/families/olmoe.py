"""OLMoE."""

from moeedge.model.config import Config
from moeedge.model.families._settings import assemble, read_attention, read_sparse_mlp
from moeedge.model.families._tensors import usual_sources
from moeedge.model.spec import Spec

layer_sources = usual_sources


def read_spec(config: Config) -> Spec:
    mlp = read_sparse_mlp(config, "intermediate_size", renormalise=config.get("norm_topk_prob", bool, False))
    return assemble(config, read_attention(config, row_norm=True), mlp, eps=1e-5)
