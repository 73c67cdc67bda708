"""Dense Llama, and models that share its layout, such as SmolLM2."""

from moeedge.model.config import Config
from moeedge.model.families._settings import assemble, read_attention, read_dense_mlp
from moeedge.model.families._tensors import usual_sources
from moeedge.model.spec import Spec

layer_sources = usual_sources


def read_spec(config: Config) -> Spec:
    return assemble(config, read_attention(config), read_dense_mlp(config))
