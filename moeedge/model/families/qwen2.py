"""Dense Qwen2 and Qwen2.5."""

from moeedge.model.config import Config
from moeedge.model.families._common import dense_sources, expect_full_attention, read_attention, read_dense
from moeedge.model.spec import Spec

layer_sources = dense_sources


def read_spec(config: Config) -> Spec:
    expect_full_attention(config)
    return read_dense(config, read_attention(config, bias=True))
