"""A short description of a model, from its manifest: for `info`, and for a model card."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import PurePath

from msgspec import Struct

from moeedge.measure.plan import count_parameters
from moeedge.model import hub
from moeedge.store.layout import stored_matrices
from moeedge.store.manifest import Manifest, Origin
from moeedge.store.sizes import bytes_per_token

CARD_MARK = "<!-- moeedge writes this card at each push. Remove this line to keep your own edits. -->"


class Summary(Struct):
    kind: str
    origin: Origin
    parameters: int
    active_parameters: int
    layers: dict[str, int]  # The number with each kind of mixer.
    experts: int  # In the layer that has the most.
    active_experts: int
    vocab: int
    max_positions: int
    has_chat_template: bool
    has_mtp: bool
    sampling: dict[str, float]
    method: str | None = None  # The rest are for a quantised model or a bundle.
    bits: float | None = None
    widths: dict[int, int] | None = None
    calibration_tokens: int | None = None
    bytes: int | None = None
    bytes_per_token: int | None = None
    target: str | None = None
    backends: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str]]:
        origin, layers = self.origin, ", ".join(f"{count} {kind}" for kind, count in self.layers.items())
        source = origin.model + (f" at {origin.revision[:7]}" if origin.revision else "")
        experts = f"{self.active_experts} of {self.experts} in a layer" if self.experts > 1 else "None"
        rows = [
            ("Kind", self.kind.capitalize()),
            ("Made from", source + (f", with the adapter {origin.adapter}" if origin.adapter else "")),
            (
                "Parameters",
                f"{self.parameters / 1e6:,.0f} million, with {self.active_parameters / 1e6:,.0f} active",
            ),
            ("Layers", layers + ", and an MTP head" * self.has_mtp),
            ("Experts", experts),
            ("Context", f"Up to {self.max_positions:,} tokens, from a vocabulary of {self.vocab:,}"),
            ("Chat template", "Yes" if self.has_chat_template else "No"),
            (
                "Sampling",
                ", ".join(f"{name} {value:g}" for name, value in self.sampling.items()) or "No defaults",
            ),
        ]
        if self.widths and self.bytes and self.bytes_per_token:
            calibrated = f", on {self.calibration_tokens:,} tokens" if self.calibration_tokens else ""
            rows += [
                ("Quantised", f"{self.bits:g} bits, {self.method}{calibrated}"),
                ("Matrices", ", ".join(f"{count:,} at {bits} bits" for bits, count in self.widths.items())),
                (
                    "Size",
                    f"{self.bytes / 1e6:,.1f} MB, of which a token reads {self.bytes_per_token / 1e6:,.1f}",
                ),
            ]
        return rows + [("Built for", f"{self.target} ({', '.join(self.backends)})")] * bool(self.backends)


def describe(manifest: Manifest) -> Summary:
    """A manifest with no files stands for a checkpoint."""
    spec, recipe = manifest.spec, manifest.recipe
    widest = max((layer.mlp for layer in spec.layers), key=lambda mlp: mlp.experts)
    summary = Summary(
        manifest.kind if manifest.files else "checkpoint",
        manifest.origin,
        *count_parameters(spec),
        layers=Counter(type(layer.mixer).__name__ for layer in spec.layers),
        experts=widest.experts,
        active_experts=widest.active,
        vocab=spec.vocab,
        max_positions=spec.max_positions,
        has_chat_template=bool(manifest.text.chat_template),
        has_mtp=spec.mtp is not None,
        sampling=dict(manifest.text.sampling),
    )
    if manifest.files:
        summary.method, summary.bits = recipe.method, recipe.bits
        summary.widths, summary.calibration_tokens = count_widths(manifest), recipe.calibration_tokens
        summary.bytes = sum(entry.size for entry in manifest.files.values())
        summary.bytes_per_token = bytes_per_token(manifest)
        summary.target, summary.backends = manifest.target.name or None, manifest.backends
    return summary


def count_widths(manifest: Manifest) -> dict[int, int]:
    return dict(sorted(Counter(map(manifest.bits, stored_matrices(manifest.spec))).items()))


def shareable(origin: Origin) -> Origin:
    """Leaves out the paths to local folders, which may hold a person's name."""

    def short(name: str) -> str:
        return name if hub.is_valid_name(name) else PurePath(name).name

    return Origin(short(origin.model), origin.revision, origin.adapter and short(origin.adapter))


def model_card(manifest: Manifest, name: str) -> str:
    header: dict[str, object] = {
        "library_name": "moeedge",
        "pipeline_tag": "text-generation",
        "tags": ["moeedge"],
    }
    if manifest.origin.revision:
        header |= {"base_model": manifest.origin.model, "base_model_relation": "quantized"}
    # In a code span, a folder's name cannot become a link or a tag.
    cells = (
        (key, " ".join(value.replace("`", "'").replace("|", "/").split()))
        for key, value in describe(manifest).rows()
    )
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---",
        CARD_MARK,
        "",
        f"# {name}",
        "",
        f"This is a {manifest.kind} for moeedge. The original model's licence applies to it.",
        "",
        f'    moeedge run {name} -p "Why is the sky blue?"',
        "",
        "| | |",
        "|---|---|",
        *(f"| {key} | `{value}` |" for key, value in cells),
    ]
    return "\n".join(lines) + "\n"
