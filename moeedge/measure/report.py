"""What `moeedge report` knows about a quantised model. docs/commands.md defines each figure."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from msgspec import Struct

from moeedge.model.spec import LayerNames
from moeedge.store.folder import Folder
from moeedge.store.manifest import Manifest
from moeedge.store.record import TOPPED_UP_BELOW, CalibrationRecord, read_record
from moeedge.store.sizes import bytes_per_token

CONCENTRATED_ABOVE = 0.7
CAPACITY_FACTOR = 1.2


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


class Report(Struct):
    model: str
    method: str
    bytes: int
    bytes_per_token: int
    coverage: Coverage | None
    text_tokens: int | None
    layers: list[LayerReport]


def make_report(stored: Folder, tests: list[RouterTest | None] | None = None) -> Report:
    manifest = stored.manifest
    record = read_record(stored) or CalibrationRecord([], {})
    layers = [
        _layer(manifest, record, index, tests[index] if tests else None)
        for index in range(len(manifest.spec.layers))
    ]
    tested = [sum(layer.router_test.tokens) // layer.active_experts for layer in layers if layer.router_test]
    return Report(
        # A report may be shared, so it leaves out the path to a local folder.
        model=manifest.origin.model if manifest.origin.revision else Path(manifest.origin.model).name,
        method=manifest.recipe.method,
        bytes=stored.size(),
        bytes_per_token=bytes_per_token(manifest),
        coverage=_coverage(manifest, record, layers) if manifest.recipe.mlps else None,
        text_tokens=tested[0] if tested else None,
        layers=layers,
    )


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
