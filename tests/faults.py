"""Faults to plant in the cpu back end. Each takes pytest's monkeypatch and the model's spec."""

import numpy as np
from msgspec.structs import replace

from moeedge.backends.cpu import batch
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.cpu.recorder import Recorder
from moeedge.model.names import LayerNames
from moeedge.model.rope import rope_table


def middle(spec):
    return len(spec.layers) // 2


def in_attention(change, everywhere=True):
    def plant(patch, spec):
        attend = Recorder.attend

        def faulty(self, query, key, value, mixer, names, latent):
            hit = everywhere or names.index == middle(spec)
            return attend(self, query, key, value, change(mixer) if hit else mixer, names, latent)

        patch.setattr(Recorder, "attend", faulty)

    return plant


def in_rope(position_of):
    def faulty(mixer, start, stop):
        return rope_table(mixer, 0, stop)[position_of(np.arange(start, stop))]

    return lambda patch, spec: patch.setattr(batch, "rope_table", faulty)


def in_forward(change):
    def plant(patch, spec):
        forward = CpuBackend.forward

        def faulty(self, segments, **options):
            [segment] = segments
            tokens, position = change(list(segment.tokens), segment.position)
            return forward(self, [segment._replace(tokens=tokens, position=position)], **options)

        patch.setattr(CpuBackend, "forward", faulty)

    return plant


def in_router(**changes):
    """Each change is a function of the router's own setting."""

    def plant(patch, spec):
        route = Recorder.route

        def faulty(self, x, mlp, names):
            router = replace(
                mlp.router, **{k: change(getattr(mlp.router, k)) for k, change in changes.items()}
            )
            return route(self, x, replace(mlp, router=router), names)

        patch.setattr(Recorder, "route", faulty)

    return plant


def in_middle_experts(rename):
    """`rename` gives the expert whose weights are used for each."""

    def plant(patch, spec):
        matrices, names = Recorder._matrices, LayerNames(middle(spec))
        count = spec.layers[names.index].mlp.experts
        swapped = {
            name(e): name(rename(e) % count) for name in (names.gate_up, names.down) for e in range(count)
        }
        patch.setattr(
            Recorder,
            "_matrices",
            lambda self, given, find: matrices(self, [swapped.get(x, x) for x in given], find),
        )

    return plant


def skip_middle_experts(patch, spec):
    accumulate, add_experts = Recorder._accumulate, Recorder.add_experts

    def faulty(self, residual, x, routing, mlp, names):
        if names.index == middle(spec):  # Their sum goes to a buffer that nothing reads.
            self._accumulate = lambda _, product: accumulate(self, self.rows("lost", spec.hidden), product)
        add_experts(self, residual, x, routing, mlp, names)
        vars(self).pop("_accumulate", None)
        return x

    patch.setattr(Recorder, "add_experts", faulty)


def doubled_scale(mixer):
    return replace(mixer, scale=2 * mixer.scale)


# Each with the start of what the self-check must blame. {middle} stands for the middle layer.
FAULTS = {
    "attention limited to 8 tokens": (in_attention(lambda m: replace(m, window=8)), "attention of layer"),
    "attention limited to 256 tokens": (in_attention(lambda m: replace(m, window=256)), "attention of layer"),
    "attention scale doubled": (in_attention(doubled_scale), "attention of layer 0"),
    "one attention scale doubled": (in_attention(doubled_scale, False), "attention of layer {middle}"),
    "RoPE frozen after 8": (in_rope(lambda at: at.clip(max=8)), "attention of layer 0"),
    "RoPE frozen after 512": (in_rope(lambda at: at.clip(max=512)), "attention of layer 0"),
    "RoPE at half speed": (in_rope(lambda at: at // 2), "attention of layer 0"),
    "prompts over 8 tokens reversed": (
        in_forward(lambda tokens, at: (tokens[::-1] if len(tokens) > 8 else tokens, at)),
        "embedding, while reading a prompt",
    ),
    "one wrong token in a long prompt": (
        in_forward(lambda tokens, at: ([7 if place == 300 else x for place, x in enumerate(tokens)], at)),
        "embedding, while reading a prompt",
    ),
    "a wrong token at every other step": (
        in_forward(lambda tokens, at: ([7] if len(tokens) == 1 and at % 2 else tokens, at)),
        "embedding, while decoding",
    ),
    "decode position off by one": (
        in_forward(lambda tokens, at: (tokens, at - (len(tokens) == 1 and at > 0))),
        "attention of layer",
    ),
    "half of the experts": (
        in_router(top_k=lambda k: k // 2),
        "router's choices of layer 0",
    ),
    "one expert too few": (
        in_router(top_k=lambda k: k - 1),
        "router's choices of layer 0",
    ),
    "gates a tenth too large": (
        in_router(scale=lambda x: 1.1 * x),
        "router's gates of layer 0",
    ),
    "one layer's experts skipped": (skip_middle_experts, "experts of layer {middle}"),
    "one layer's expert ids shifted": (in_middle_experts(lambda e: e + 1), "experts of layer {middle}"),
    "one expert swapped for another": (in_middle_experts(lambda e: e or 1), "experts of layer {middle}"),
}
