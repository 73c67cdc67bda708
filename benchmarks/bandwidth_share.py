"""Each bundle's share of memory bandwidth while decoding, by turns short enough to outrun a noisy host."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from statistics import median

import moeedge
from moeedge.device.limits import default_threads
from moeedge.device.target import find_target
from moeedge.measure.bandwidth import BandwidthProbe
from moeedge.measure.random_model import RandomModel
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Spec
from moeedge.stages import cached_bundle
from moeedge.store.weights import WIDTHS

# Nearly all of this model's time goes to its products, so it shows how fast each width streams.
_WIDE = Spec(4096, 4096, 512, 1e-5, True, (Layer(Attention(32, 8, 128, 0.1, 1e6), Mlp(1, 14336)),) * 4)


def report(title: str, path: Path, probe: BandwidthProbe, turns: int) -> None:
    model, rates, shares = moeedge.load(path, context=64), [], []
    for turn in range(turns):
        list(
            generation := model.generate(
                [turn], 17, temperature=1, seed=turn, ignore_eos=True, speculate=False
            )
        )
        rates.append(16 * generation.bytes_per_token / generation.timing.decode_seconds)
        shares.append(rates[-1] / probe.measure(passes=4))
    print(f"{title} | {model.backend} | {median(rates) / 1e9:.1f} GB/s | {median(shares):.0%}", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="*")
    parser.add_argument("--widths", action="store_true", help="add a random dense model at each width")
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()

    probe = BandwidthProbe(default_threads(), 512)
    for path in arguments.bundles:
        report(path.name, path, probe, arguments.turns)
    for bits in WIDTHS if arguments.widths else ():
        bundle = cached_bundle(RandomModel(_WIDE, bits), f"{bits} bits", find_target("cpu"), "cpu")
        report(f"{bits} bits", bundle.path, probe, arguments.turns)


if __name__ == "__main__":
    main()
