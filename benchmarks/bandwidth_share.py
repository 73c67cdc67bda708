"""Each bundle's share of memory bandwidth while decoding, by turns short enough to outrun a noisy host."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from statistics import median

import moeedge
from moeedge.device.limits import default_threads
from moeedge.measure.bandwidth import BandwidthProbe


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()

    probe = BandwidthProbe(default_threads(), 512)
    for path in arguments.bundles:
        model, rates, shares = moeedge.load(path, context=64), [], []
        for turn in range(arguments.turns):
            list(generation := model.generate([turn], 17, temperature=1, seed=turn, ignore_eos=True))
            rates.append(16 * generation.bytes_per_token / generation.timing.decode_seconds)
            shares.append(rates[-1] / probe.measure(passes=4))
        print(f"{path.name} | {median(rates) / 1e9:.1f} GB/s | {median(shares):.0%}", flush=True)


if __name__ == "__main__":
    main()
