"""Dense baselines for an MoE. They use the MoE's quantiser settings, target and back end."""

from __future__ import annotations

from msgspec.structs import replace

from moeedge import sources, stages
from moeedge.measure.plan import count_parameters
from moeedge.measure.random_model import RandomModel
from moeedge.model.spec import Layer, Mlp, Spec
from moeedge.quant.settings import QuantSettings
from moeedge.store.folder import Folder
from moeedge.store.weights import GROUP

_MLP_RATIO = 4  # The usual intermediate size of a dense MLP, divided by the hidden size.


def baseline_for(bundle: Folder, backend: str, model: str) -> Folder:
    stored = sources.open_stored(model)
    recipe = bundle.manifest.recipe
    if stored and stored.manifest.kind == "bundle":
        return stages.as_bundle(model, backend)
    quantised = stages.as_quantised(
        model, QuantSettings() if recipe.method == "imported" else QuantSettings(recipe.method, recipe.bits)
    )
    return stages.cached_bundle(quantised, model, bundle.manifest.target, backend)


def generated_baselines(bundle: Folder, backend: str) -> dict[str, Folder]:
    spec = bundle.manifest.spec
    baselines = {}
    for name, dense in (("equal active", equal_active(spec)), ("equal total", equal_total(spec))):
        model = RandomModel(dense, bundle.manifest.recipe.bits, bundle.read_tokenizer())
        baselines[f"dense, {name}"] = stages.cached_bundle(
            model, f"the dense model of {name} size", bundle.manifest.target, backend
        )
    return baselines


def equal_active(spec: Spec) -> Spec:
    """A dense model whose MLP is as wide as all the experts that one token uses."""

    def width(layer: Layer) -> int:
        return sum(mlp.width * mlp.active for mlp in (layer.mlp, layer.dense) if mlp)

    return replace(spec, layers=tuple(_with_dense_mlp(layer, width(layer)) for layer in spec.layers))


def _with_dense_mlp(layer: Layer, width: int) -> Layer:
    mlp = Mlp(1, width, activation=layer.mlp.activation)
    return replace(layer, mlp=mlp, dense=None) if layer.mlp.experts else layer


def equal_total(spec: Spec) -> Spec:
    """A dense model with as many parameters as the whole MoE.

    It keeps the mixers, so its KV cache is the same. The hidden size grows, with an MLP of usual proportions.
    """
    total = count_parameters(spec)[0]

    def dense(hidden: int, width: int) -> Spec:
        return replace(spec, hidden=hidden, layers=tuple(_with_dense_mlp(x, width) for x in spec.layers))

    hidden = spec.hidden
    step = 4 * GROUP
    while count_parameters(dense(hidden + step, _MLP_RATIO * (hidden + step)))[0] <= total:
        hidden += step
    least, one_group = (count_parameters(dense(hidden, width))[0] for width in (0, GROUP))
    return dense(hidden, GROUP * max(1, round((total - least) / (one_group - least))))
