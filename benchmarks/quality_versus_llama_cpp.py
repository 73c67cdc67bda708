"""KL from the original: bundles beside llama.cpp's Q4_K_M, with an importance matrix from the same text.

Both are scored on the same tokens against the same float32 logits, each by its own program and kernels.
"""

from __future__ import annotations

import re
import subprocess
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import moeedge
from moeedge import sources
from moeedge.measure.quality import WINDOW, Original, Truth, compare, read_windows, run_original
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.files import read_text
from moeedge.quant.corpus import read_corpus
from moeedge.store.folder import Folder

# llama-perplexity stores log-probabilities in 16 bits, down to this far below the likeliest.
_DEPTH = 16.0


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def make_peer(programs: Path, f16: Path, bundle: Folder, peer: Path, work: Path) -> None:
    tokenizer, text, matrix = bundle.read_tokenizer(), work / "calibration.txt", work / "imatrix.gguf"
    sequences = read_corpus([], tokenizer, bundle.manifest.text).sequences
    text.write_text("\n".join(tokenizer.decode_batch(sequences, skip_special_tokens=False)), "utf-8")
    options = ["-c", WINDOW, "--parse-special", "--no-escape", "--no-ppl"]
    run(programs / "llama-imatrix", "-m", f16, "-f", text, "-o", matrix, *options)
    run(programs / "llama-quantize", "--imatrix", matrix, f16, peer, "Q4_K_M")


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


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+", help="of one model, on the default calibration set")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, required=True, help="the model in F16")
    parser.add_argument("--peer", type=Path, required=True, help="the Q4_K_M file, which is made if missing")
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--windows", type=int, default=12)
    arguments = parser.parse_args()

    bundles, models = [Folder(path) for path in arguments.bundles], list(map(moeedge.load, arguments.bundles))
    origin = bundles[0].manifest.origin
    checkpoint = Checkpoint(sources.find_checkpoint(origin.model, origin.revision)[0])
    original = Original(origin.model, checkpoint.spec, checkpoint.read, quantised=False)
    with TemporaryDirectory() as folder:
        if not arguments.peer.exists():
            make_peer(arguments.llama_bin, arguments.gguf, bundles[0], arguments.peer, Path(folder))
        sizes = [arguments.peer.stat().st_size, *(bundle.size() for bundle in bundles)]
        print("", "llama.cpp", *arguments.bundles, sep=" | ")
        print("MB", *(f"{size / 1e6:.1f}" for size in sizes), sep=" | ")
        for text in arguments.text:
            windows = read_windows(models[0], read_text(text), arguments.windows)
            truths = list(run_original(original, windows))
            write_truths(Path(folder) / "truths", windows, truths)
            theirs = score_peer(arguments.llama_bin, arguments.peer, Path(folder) / "truths")
            ours = [compare(model, windows, truths).kl for model in models]
            cells = [f"{kl:.4f} ({kl / theirs:.3f}x)" for kl in ours]
            print(text.stem, f"{theirs:.4f}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
