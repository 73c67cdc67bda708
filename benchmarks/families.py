"""Each family's speed on the CPU beside Granite's, on random weights in its published layer shapes."""

from __future__ import annotations

import math
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from moeedge.bundling import build
from moeedge.device.target import find_target
from moeedge.measure.bench import Contender, run_benchmark
from moeedge.measure.random_model import SHAPES, RandomModel
from moeedge.measure.trial import Setup, Workload
from moeedge.model.spec import (
    Attention,
    Convolution,
    DeltaNet,
    Layer,
    LayerNames,
    Mixer,
    Mlp,
    Router,
    Spec,
    SwiGlu,
)
from moeedge.quant.corpus import default_prose
from moeedge.sources import open_stored


def shape(hidden: int, mlp: Mlp, *mixers: Mixer) -> Spec:
    """Four layers. A real vocabulary's head would outweigh so few."""
    return Spec(4096, hidden, 4096, 1e-6, True, tuple(Layer(x, mlp) for x in mixers * (4 // len(mixers))))


def attention(heads: int, kv_heads: int, size: int, **more: int) -> Attention:
    return replace(Attention(heads, kv_heads, size, size**-0.5, 1e6), **more)


_SINKS = attention(64, 8, 64, bias=True, output_bias=True, sinks=True)
_FILTER, _DELTA = Convolution(2048, 3), DeltaNet(16, 32, 128, 128, 4)
_HYBRID = _DELTA, _DELTA, attention(16, 2, 256, qk_norm=True, pass_through_dim=192, gated=True), _DELTA
FAMILIES = {
    "Mixtral-8x7B": shape(4096, Mlp(8, 14336, Router(2, True)), attention(32, 8, 128)),
    "OLMoE-1B-7B": shape(2048, Mlp(64, 1024, Router(8, False)), attention(16, 16, 128, row_norm=True)),
    "Qwen1.5-MoE-A2.7B": shape(
        2048, Mlp(64, 1408, Router(4, False, shared=4, shared_gate=True)), attention(16, 16, 128, bias=True)
    ),
    "Granite-7B-A1B-shared": shape(1536, Mlp(64, 512, Router(6, True, shared=2)), attention(12, 4, 128)),
    "LFM2-8B-A1B": shape(
        2048,
        Mlp(32, 1792, Router(4, True, "sigmoid", "selection")),
        *(_FILTER, _FILTER, attention(32, 8, 64, qk_norm=True), _FILTER),
    ),
    "Qwen3.5-35B-A3B": shape(2048, Mlp(257, 512, Router(8, True, shared=1, shared_gate=True)), *_HYBRID),
    "Qwen3-Next-80B-A3B": shape(2048, Mlp(513, 512, Router(10, True, shared=1, shared_gate=True)), *_HYBRID),
    "gpt-oss-20b": shape(
        2880,
        Mlp(32, 2880, Router(4, True, bias="logit"), True, SwiGlu(1.702, 7.0, 1.0)),
        *(replace(_SINKS, window=128), _SINKS),
    ),
}


def prompt_products(spec: Spec) -> float:
    """For each token. Of the last layer, a prompt needs only the mixer's inputs."""
    last = len(spec.layers) - 1
    weights = [weight for index in range(last) for weight in spec.layer_weights(index).values()]
    weights += spec.layers[last].mixer.inputs(LayerNames(last), spec.hidden).values()
    return sum(math.prod(weight.shape) * weight.share for weight in weights)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the bundles, which take 13 GB")
    arguments = parser.parse_args()

    specs = {"Granite-1B-A400M": SHAPES["granite"]} | {name: FAMILIES[name] for name in arguments.only}
    with TemporaryDirectory() as folder:
        contenders = []
        for name, spec in specs.items():
            out = (arguments.keep or Path(folder)) / name
            bundle = open_stored(str(out)) or build(RandomModel(spec), out, find_target("cpu"), ["cpu"])
            contenders.append(Contender(name, bundle, Setup("cpu", None, eager=False), speed_only=True))
        workload = Workload(512, 96, (0,))
        timed = run_benchmark(contenders, [], workload, arguments.rounds, default_prose(), score_text=False)
    rates = [each.figures["prefill"].median * prompt_products(specs[each.name]) for each in timed.entrants]
    print("Shape | Decode, GB/s | Of bandwidth | Prefill, billion products/s | Of Granite's")
    for entrant, rate in zip(timed.entrants, rates, strict=True):
        read, share = (entrant.figures[key].median for key in ("bytes_per_second", "share_of_bandwidth"))
        print(f"{entrant.name} | {read / 1e9:.1f} | {share:.0%} | {rate / 1e9:.0f} | {rate / rates[0]:.0%}")


if __name__ == "__main__":
    main()
