"""Dense Qwen2 and Qwen2.5."""

from operator import ge

from moeedge.model.config import Config
from moeedge.model.families._settings import assemble, read_attention, read_dense_mlp, read_qwen_mixers
from moeedge.model.families._tensors import usual_sources
from moeedge.model.spec import Spec

layer_sources = usual_sources


def read_spec(config: Config) -> Spec:
    mixers = read_qwen_mixers(config, read_attention(config, bias=True), slides=ge)
    return assemble(config, mixers, read_dense_mlp(config))
