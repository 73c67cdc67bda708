"""The KL of checkpoints that are already quantised, and what moeedge adds to it.

gpt-oss's MXFP4 has a stand-in: the original, with its MLPs rounded in that way.
"""

from __future__ import annotations

import json
import shutil
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch

import moeedge
from moeedge import sources
from moeedge.api.evaluate import open_original
from moeedge.measure import quality
from moeedge.model.files import read_text
from moeedge.model.layout import CONFIG, SINGLE
from moeedge.store.manifest import Origin


def to_mxfp4(weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.float().view(-1, 32)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = torch.exp2(blocks.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() - 2)
    nearest = sizes[torch.bucketize(blocks.abs() / scales, (sizes[1:] + sizes[:-1]) / 2)]
    return (nearest * blocks.sign() * scales).view_as(weight).to(weight.dtype)


def write_mxfp4(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(SINGLE))
    weights = safetensors.torch.load_file(source / SINGLE)
    safetensors.torch.save_file(
        {k: to_mxfp4(w) if ".mlp." in k else w for k, w in weights.items()}, folder / SINGLE
    )
    config = json.loads((folder / CONFIG).read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="*")
    parser.add_argument("--original", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=6)
    arguments = parser.parse_args()
    source = sources.find_checkpoint(arguments.original)[0].base
    original = moeedge.load(source, "reference")
    windows = quality.read_windows(original, read_text(arguments.text), arguments.windows)
    truths = list(quality.run_original(open_original(Origin(str(source))), windows))
    print("Checkpoint | Method | Bits | MB | Its own KL | Ours | Ours, from that checkpoint")
    with TemporaryDirectory() as work:
        for path in [*arguments.checkpoints, write_mxfp4(source, Path(work) / "mxfp4"), source]:
            made = moeedge.quantize(path, Path(work) / "quantised")
            assert made
            own, ours = moeedge.load(path, "reference"), moeedge.load(made)
            kls = [quality.compare(model, windows, truths).kl for model in (own, ours)]
            kls.append(quality.evaluate(ours, open_original(Origin(str(path))), windows).kl)
            figures = f"{made.bits:g}", f"{made.bytes / 1e6:.0f}", *(f"{kl:.4f}" for kl in kls)
            print(path.name, made.method, *figures, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
