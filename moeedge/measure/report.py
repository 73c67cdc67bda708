"""What `moeedge report` knows about a quantised model. docs/commands.md defines each figure."""

from __future__ import annotations

import math
from statistics import median

from msgspec import Struct

from moeedge.measure.replay import CacheSize
from moeedge.measure.summary import shareable
from moeedge.model.names import LayerNames
from moeedge.store.folder import Folder
from moeedge.store.manifest import Manifest
from moeedge.store.record import TOPPED_UP_BELOW, CalibrationRecord, read_record
from moeedge.store.sizes import bytes_per_token
from moeedge.store.weights import WIDTHS

CONCENTRATED_ABOVE = 0.7
CAPACITY_FACTOR = 1.2
# Limits on the KL. On Granite, llama.cpp's Q4_K_M is near the first, and its Q3_K_M is near the second.
CLOSE_BELOW, FAR_FROM = 0.05, 0.15
_MOST_ON_THIN = 0.05


class RouterTest(Struct):
    tokens: list[int]
    top_three_share: float
    concentrated: bool
    utilisation: float
    dead_experts: list[int]
    load_balancing_loss: float
    entropy: float
    churn: float
    overflow: float


class MatrixReport(Struct):
    bits: int
    error: float | None
    sensitivity: float | None


class ExpertReport(Struct):
    gate_up: MatrixReport
    down: MatrixReport
    calibration_tokens: int | None
    super: bool
    starved: bool


class LayerReport(Struct):
    mixer: dict[str, MatrixReport]
    active_experts: int
    experts: list[ExpertReport]
    router_test: RouterTest | None


class Coverage(Struct):
    tokens: int
    sources: list[tuple[str, int]]
    fewest_tokens: int
    median_tokens: float
    thin_experts: int
    text_share_on_thin_experts: float | None


class OnText(Struct):
    tokens: int
    target: str  # The device that the speeds are projected for.
    kl: float | None = None  # None if the original is not at hand.
    top1_agreement: float | None = None
    cache_sizes: list[CacheSize] = []
    router_tests: list[RouterTest | None] = []


class Report(Struct):
    model: str
    verdict: str
    next_step: str
    method: str
    bytes: int
    bytes_per_token: int
    coverage: Coverage | None
    text_tokens: int | None
    kl: float | None
    top1_agreement: float | None
    target: str | None
    cache_sizes: list[CacheSize]
    layers: list[LayerReport]


def make_report(stored: Folder, on_text: OnText | None = None) -> Report:
    manifest, tests = stored.manifest, on_text.router_tests if on_text else []
    record = read_record(stored) or CalibrationRecord([], {})
    layers = [
        _layer(manifest, record, index, tests[index] if tests else None)
        for index in range(len(manifest.spec.layers))
    ]
    coverage = _coverage(manifest, record, layers) if manifest.recipe.mlps else None
    return Report(
        shareable(manifest.origin).model,
        *_judge(manifest, coverage, on_text),
        method=manifest.recipe.method,
        bytes=stored.size(),
        bytes_per_token=bytes_per_token(manifest),
        coverage=coverage,
        text_tokens=on_text.tokens if on_text else None,
        kl=on_text.kl if on_text else None,
        top1_agreement=on_text.top1_agreement if on_text else None,
        target=on_text.target if on_text else None,
        cache_sizes=on_text.cache_sizes if on_text else [],
        layers=layers,
    )


def _judge(manifest: Manifest, coverage: Coverage | None, on_text: OnText | None) -> tuple[str, str]:
    """Returns the verdict and the next step. A measured KL outweighs anything that calibration suggests."""
    recipe = manifest.recipe
    calibrate = "Quantise it again without --rtn, so that it is calibrated."
    use_own_text = "Quantise it again with --calibration, on other text of the kind that you will use."
    on_thin = (coverage and coverage.text_share_on_thin_experts) or 0
    if on_text and on_text.kl is not None:
        measured = f"on your text (KL {on_text.kl:.3f})."
        if on_text.kl < CLOSE_BELOW:
            return (
                f"It is close to the original {measured}",
                "Use it. `moeedge bench` times it on your device.",
            )
        verdict = (
            f"It is {'noticeably different' if on_text.kl < FAR_FROM else 'far'} from the original {measured}"
        )
        if recipe.method == "rtn" or on_thin > _MOST_ON_THIN:
            return verdict, calibrate if recipe.method == "rtn" else use_own_text
        if recipe.bits >= WIDTHS[-1] - 1 or recipe.method == "imported":
            return verdict, "Run `moeedge verify`, as the weights alone should not cause this much error."
        # One more bit takes the error to about a quarter.
        bits = min(recipe.bits + math.log(1.25 * on_text.kl / CLOSE_BELOW, 4), WIDTHS[-1])
        return verdict, f"Quantise it again with --bits {math.ceil(10 * bits) / 10:g}."
    measure = (
        "Give --original, to measure the KL." if on_text else "Run this again with --text, to measure it."
    )
    if recipe.method == "imported":
        return "It holds the checkpoint's own codes, so it is as good as that checkpoint.", measure
    if not coverage:
        return "It was rounded with no calibration, which loses accuracy for no saving.", calibrate
    if on_thin > _MOST_ON_THIN:
        return (
            f"{on_thin:.0%} of your text's choices go to experts that calibration hardly saw.",
            use_own_text,
        )
    if coverage.median_tokens < TOPPED_UP_BELOW:
        return "Most experts saw little calibration text.", "Quantise it again with --expert-tokens 8192."
    return "Calibration covered the experts well. Its accuracy has not been measured.", measure


def _layer(manifest: Manifest, record: CalibrationRecord, index: int, test: RouterTest | None) -> LayerReport:
    names = LayerNames(index)
    mlp = manifest.spec.layers[index].mlp
    calibrated = manifest.recipe.mlps[index] if manifest.recipe.mlps else None

    def matrix(name: str) -> MatrixReport:
        known = record.matrices.get(name)
        return MatrixReport(
            manifest.bits(name), *((known.error, known.sensitivity) if known else (None, None))
        )

    experts = [
        ExpertReport(
            matrix(names.gate_up(expert)),
            matrix(names.down(expert)),
            calibration_tokens=calibrated.tokens[expert] if calibrated else None,
            super=bool(calibrated and expert in calibrated.super_experts),
            starved=bool(calibrated and expert in calibrated.starved_experts),
        )
        for expert in range(mlp.experts)
    ]
    mixer = {name.rpartition(".")[2]: matrix(name) for name in manifest.spec.mixer_matrices(index)}
    return LayerReport(mixer, mlp.router.top_k if mlp.router else 1, experts, test)


def _coverage(manifest: Manifest, record: CalibrationRecord, layers: list[LayerReport]) -> Coverage:
    mlps = manifest.recipe.mlps
    counts = [tokens for mlp in mlps for tokens in mlp.tokens]
    traffic = [
        (seen < TOPPED_UP_BELOW, routed)
        for mlp, layer in zip(mlps, layers, strict=True)
        if layer.router_test
        # The router's list is shorter, because it has no shared experts.
        for seen, routed in zip(mlp.tokens, layer.router_test.tokens, strict=False)
    ]
    on_thin = sum(routed for thin, routed in traffic if thin)
    return Coverage(
        tokens=manifest.recipe.calibration_tokens,
        sources=record.sources,
        fewest_tokens=min(counts),
        median_tokens=median(counts),
        thin_experts=sum(tokens < TOPPED_UP_BELOW for tokens in counts),
        text_share_on_thin_experts=on_thin / sum(routed for _, routed in traffic) if traffic else None,
    )
