"""Dense Llama, and models that share its layout, such as SmolLM2."""

from moeedge.model.config import Config
from moeedge.model.families._common import dense_sources, read_attention, read_dense
from moeedge.model.spec import Spec

layer_sources = dense_sources


def read_spec(config: Config) -> Spec:
    return read_dense(config, read_attention(config))
