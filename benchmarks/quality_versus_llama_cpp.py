"""KL from the original against size, for moeedge's models and for llama.cpp's types or a fork's.

All are scored on the same tokens against the same float32 logits, each by its own program and kernels. The
importance matrix comes from moeedge's default calibration text, with the part that the model samples.
"""

from __future__ import annotations

import re
import subprocess
from argparse import ArgumentParser
from contextlib import closing
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

import moeedge
from moeedge import sources
from moeedge.device.limits import default_threads
from moeedge.measure.quality import WINDOW, Original, Truth, compare, read_windows, run_original
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.files import read_text
from moeedge.quant.corpus import read_corpus
from moeedge.quant.costs import missing_tokens
from moeedge.quant.quick_copy import QuickCopy
from moeedge.quant.sampled_text import sample_text
from moeedge.quant.settings import QuantSettings
from moeedge.quant.workers import start_workers
from moeedge.store.cache import digest
from moeedge.store.folder import Folder
from moeedge.store.migration import open_folder
from moeedge.store.output import Output

# llama-perplexity stores log-probabilities in 16 bits, down to this far below the likeliest.
_DEPTH = 16.0


class Point(NamedTuple):
    label: str
    megabytes: float
    kl: float


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def calibration_text(model: Folder, checkpoint: Checkpoint, work: Path) -> str:
    tokenizer, manifest = model.read_tokenizer(), model.manifest
    corpus = read_corpus([], tokenizer, manifest.text)
    missing = missing_tokens(manifest.spec, QuantSettings(), sum(map(len, corpus.sequences)))
    with (
        start_workers("cpu") as workers,
        closing(QuickCopy(manifest, checkpoint.read, workers, Output(work))) as copy,
    ):
        sampled = sample_text(copy, corpus, missing)
    sequences = corpus.sequences + sampled["tokens"].tolist()
    return "\n".join(tokenizer.decode_batch(sequences, skip_special_tokens=False))


def make_peer(programs: Path, f16: Path, kind: str, peer: Path) -> None:
    """The first program, which must be llama.cpp itself, makes the importance matrix for all."""
    matrix, partial = peer.with_name("imatrix.dat"), peer.with_suffix(".partial")
    if not matrix.exists():
        text = peer.with_name("calibration.txt")
        options = ["-c", WINDOW, "--parse-special", "--no-escape", "--no-ppl", "--output-format", "dat"]
        run(programs / "llama-imatrix", "-m", f16, "-f", text, "-o", matrix, *options)
    run(programs / "llama-quantize", "--imatrix", matrix, f16, partial, kind)
    partial.rename(peer)


def write_truths(path: Path, windows: list[list[int]], truths: list[Truth]) -> None:
    """In the form that llama-perplexity's --kl-divergence-base reads."""
    vocab = truths[0].logits.shape[1]
    with path.open("wb") as file:
        file.write(b"_logits_" + np.array([len(windows[0]), vocab, len(windows)], np.int32).tobytes())
        file.write(np.array(windows, np.int32).tobytes())
        for truth in truths:
            rows = truth.logits.log_softmax(1).numpy()
            floor, step = rows.max(1, keepdims=True) - _DEPTH, _DEPTH / 65535
            header = np.hstack([np.full_like(floor, step), floor]).view(np.uint16)
            codes = np.rint((rows - floor).clip(0) / step).astype(np.uint16)
            file.write(np.hstack([header, np.pad(codes, [(0, 0), (0, vocab % 2)])]).tobytes())


def score_peer(programs: Path, peer: Path, truths: Path) -> float:
    options = ["-c", WINDOW, "--kl-divergence", "--kl-divergence-base", truths]
    return float(
        re.findall(r"Mean\s+KLD:\s+(\S+)", run(programs / "llama-perplexity", "-m", peer, *options))[0]
    )


def draw(series: dict[str, list[Point]], title: str) -> str:
    """Returns an SVG chart, with KL on a log scale."""
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for program, points in series.items():
        _, sizes, kls = zip(*sorted(points, key=lambda point: point.megabytes), strict=True)
        [line] = axes.plot(sizes, kls, "o-", label=program)
        offset = (-34, -12) if program == "moeedge" else (5, 4)  # Two programs may have the same point.
        for label, size, kl in points:
            axes.annotate(label, (size, kl), offset, textcoords="offset points", size=8, c=line.get_color())
    axes.margins(0.09)
    axes.set(
        title=title, xlabel="Size, MB", ylabel="Mean KL from the original (lower is better)", yscale="log"
    )
    axes.set_yticks(ticks := [0.02, 0.03, 0.05, 0.07, 0.1, 0.15], map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(svg := StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", type=Path, nargs="+", help="of one checkpoint, on the default calibration set"
    )
    parser.add_argument(
        "--peer",
        nargs="+",
        action="append",
        required=True,
        metavar="NAME BIN GGUF TYPE",
        help="a program's name, the folder of its executables, the model in F16, and the types to make",
    )
    parser.add_argument(
        "--work", type=Path, required=True, help="keeps the peers' files and scores between runs"
    )
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--chart", type=Path, help="an SVG file to write, for the first text")
    arguments = parser.parse_args()

    work, folders = arguments.work, [open_folder(path) for path in arguments.models]
    work.mkdir(exist_ok=True)
    origin = folders[0].manifest.origin
    checkpoint = Checkpoint(sources.find_checkpoint(origin.model, origin.revision)[0])
    original = Original(origin.model, checkpoint.spec, checkpoint.read)
    if not (work / "calibration.txt").exists():
        (work / "calibration.txt").write_text(calibration_text(folders[0], checkpoint, work), "utf-8")

    for text in arguments.text:
        windows = read_windows(moeedge.load(folders[0].path), read_text(text), arguments.windows)
        if not (saved := work / f"{digest(windows)}.safetensors").exists():
            with start_workers("cpu"):
                torch.set_num_threads(default_threads())
                save_file({str(at): x.logits for at, x in enumerate(run_original(original, windows))}, saved)
        logits = load_file(saved)
        truths = [Truth(logits[str(at)], []) for at in range(len(windows))]
        write_truths(work / "truths", windows, truths)
        series: dict[str, list[Point]] = {"moeedge": []}
        for folder in folders:
            kl = compare(moeedge.load(folder.path), windows, truths).kl
            series["moeedge"].append(Point(folder.path.name, folder.size() / 1e6, kl))
        for name, programs, f16, *kinds in arguments.peer:
            for kind in kinds:
                if not (peer := work / f"{name}-{kind}.gguf").exists():
                    make_peer(Path(programs), Path(f16), kind, peer)
                if not (score := work / f"{name}-{kind}-{saved.stem}.txt").exists():
                    score.write_text(str(score_peer(Path(programs), peer, work / "truths")))
                series.setdefault(name, []).append(
                    Point(kind, peer.stat().st_size / 1e6, float(score.read_text()))
                )
        for name, points in series.items():
            for label, size, kl in points:
                print(f"{text.stem} | {name} | {label} | {size:.1f} MB | {kl:.4f}", flush=True)
        if arguments.chart and text == arguments.text[0]:
            arguments.chart.write_text(draw(series, f"{origin.model} on {text.stem}"), "utf-8")


if __name__ == "__main__":
    main()
