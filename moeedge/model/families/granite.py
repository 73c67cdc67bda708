"""Dense IBM Granite 3."""

from collections.abc import Callable, Container

from moeedge.model.config import Config
from moeedge.model.families._settings import assemble, read_dense_mlp, read_heads, with_rope
from moeedge.model.families._tensors import Sources, usual_sources
from moeedge.model.fields import Positive
from moeedge.model.mixers import Attention, Mixer
from moeedge.model.spec import Mlp, Spec


def read_spec(config: Config) -> Spec:
    return with_mlp(config, read_dense_mlp(config))


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    return fold_residual(config, usual_sources(config, spec, index, stored))


def with_mlp(config: Config, mlp: Mlp, mixers: Callable[[Attention], list[Mixer]] | None = None) -> Spec:
    """`mixers` gives each layer's mixer, from attention with no positions."""
    fold_residual(config, {})  # This reads and checks `residual_multiplier`, which is applied later.
    scale = config.get("attention_multiplier", Positive, 1.0)
    heads = read_heads(config) if config.is_null("attention_multiplier") else read_heads(config, scale=scale)
    return assemble(
        config,
        mixers(heads) if mixers else with_rope(config, heads),
        mlp,
        embedding_scale=config.get("embedding_multiplier", Positive, 1.0),
        logit_scale=1 / config.get("logits_scaling", Positive, 1.0),
    )


def fold_residual(config: Config, sources: Sources) -> Sources:
    """Folds `residual_multiplier` into the matrices that write to the residual stream."""
    multiplier = config.get("residual_multiplier", Positive, 1.0)
    return {
        name: source._replace(multiplier=multiplier) if name.endswith((".output", ".down")) else source
        for name, source in sources.items()
    }
