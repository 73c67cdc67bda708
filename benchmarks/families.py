"""Each family's speed on the CPU beside Granite's, on random weights in its published layer shapes."""

from __future__ import annotations

import math
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from moeedge.bundling import build
from moeedge.device.target import find_target
from moeedge.measure.bench import Contender, run_benchmark
from moeedge.measure.family_shapes import FAMILY_SHAPES
from moeedge.measure.random_model import SHAPES, RandomModel
from moeedge.measure.trial import Setup, Workload
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec
from moeedge.quant.corpus import default_prose
from moeedge.sources import open_stored


def prompt_products(spec: Spec) -> float:
    """For each token. Of the last layer, a prompt needs only the mixer's inputs."""
    last = len(spec.layers) - 1
    weights = [weight for index in range(last) for weight in spec.layer_weights(index).values()]
    weights += spec.layers[last].mixer.inputs(LayerNames(last), spec.hidden).values()
    return sum(math.prod(weight.shape) * weight.share for weight in weights)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILY_SHAPES, default=list(FAMILY_SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the bundles, which take 22 GB")
    arguments = parser.parse_args()

    specs = {"Granite-1B-A400M": SHAPES["granite"]} | {name: FAMILY_SHAPES[name] for name in arguments.only}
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
