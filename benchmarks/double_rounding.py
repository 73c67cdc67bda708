"""What it costs to quantise weights that were already rounded to MXFP4, as gpt-oss's experts are.

A small dense model stands in: its MLPs are rounded to MXFP4, and the result is treated as the original.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch

from moeedge import sources
from moeedge.model.layout import SINGLE


def to_mxfp4(weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.float().view(-1, 32)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = torch.exp2(blocks.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() - 2)
    nearest = sizes[torch.bucketize(blocks.abs() / scales, (sizes[1:] + sizes[:-1]) / 2)]
    return (nearest * blocks.sign() * scales).view_as(weight).to(weight.dtype)


def moeedge(*words: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "moeedge", *map(str, words)], text=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", required=True)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        source = sources.find_checkpoint(arguments.model)[0].base
        rounded = Path(name) / "mxfp4"
        shutil.copytree(source, rounded, ignore=shutil.ignore_patterns(SINGLE))
        weights = safetensors.torch.load_file(source / SINGLE)
        safetensors.torch.save_file(
            {k: to_mxfp4(w) if ".mlp." in k else w for k, w in weights.items()}, rounded / SINGLE
        )
        for title, original, bits in [("BF16", source, 4), ("MXFP4", rounded, 4), ("MXFP4", rounded, 8)]:
            moeedge("quantize", original, "--bits", bits, "-o", out := Path(name) / "quantised")
            print(
                f"{title} to INT{bits}", moeedge("eval", out, "--text", arguments.text), sep="\n", flush=True
            )


if __name__ == "__main__":
    main()
