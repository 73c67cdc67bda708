"""Dense IBM Granite 3."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families._common import Source, dense_sources, read_attention, read_dense
from moeedge.model.spec import Attention, Positive, Spec


def read_spec(config: Config) -> Spec:
    return read_dense(config, read_mixer(config), **read_multipliers(config))


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> dict[str, Source]:
    return dense_sources(config, spec, index, stored, residual_scale(config))


def read_mixer(config: Config) -> Attention:
    return read_attention(config, scale=config.get("attention_multiplier", Positive, 1.0))


def read_multipliers(config: Config) -> dict[str, float]:
    residual_scale(config)  # Only checked here: it is folded into the weights.
    return {
        "embedding_scale": config.get("embedding_multiplier", Positive, 1.0),
        "logit_scale": 1 / config.get("logits_scaling", Positive, 1.0),
    }


def residual_scale(config: Config) -> float:
    return float(config.get("residual_multiplier", Positive, 1.0))
