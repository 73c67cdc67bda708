"""The quantiser's time and peak memory on random weights in Qwen3-30B-A3B's shape, at several depths."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import safetensors.torch
import torch

from moeedge.measure.random_model import SHAPES
from moeedge.model import hub
from moeedge.model.layout import INDEX, TOKENIZER_FILES

SPEC = SHAPES["qwen3-30b-a3b"]
MIXER, MLP = SPEC.attentions[0], SPEC.layers[0].mlp


def tensor_shapes(layer: int | None) -> dict[str, tuple[int, ...]]:
    hidden = SPEC.hidden
    queries, keys = MIXER.heads * MIXER.head_dim, MIXER.kv_heads * MIXER.head_dim
    if layer is None:
        table = (SPEC.vocab, hidden)
        return {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": (hidden,)}
    shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (MIXER.head_dim,),
        "self_attn.k_norm": (MIXER.head_dim,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate": (MLP.experts, hidden),
    }
    for expert in range(MLP.experts):
        shapes |= {f"mlp.experts.{expert}.{part}_proj": (MLP.width, hidden) for part in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (hidden, MLP.width)
    return {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def random_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Embeddings outweigh what layers add, or all tokens would drift together and reach the same few experts.
    size = 1.0 if "embed" in name else 0.5 * shape[1] ** -0.5
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-size, size)


def write_checkpoint(folder: Path, layers: int) -> None:
    """Writes a shard for each layer. A shard that already exists is kept."""
    shards: dict[str, str] = {}
    for layer in [None, *range(layers)]:
        path = folder / f"model-{layer}.safetensors"
        shapes = tensor_shapes(layer)
        if not path.exists():
            torch.manual_seed(len(shards))
            safetensors.torch.save_file({name: random_tensor(name, s) for name, s in shapes.items()}, path)
        shards |= dict.fromkeys(shapes, path.name)
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": SPEC.vocab,
        "hidden_size": SPEC.hidden,
        "max_position_embeddings": SPEC.max_positions,
        "num_hidden_layers": layers,
        "num_attention_heads": MIXER.heads,
        "num_key_value_heads": MIXER.kv_heads,
        "head_dim": MIXER.head_dim,
        "intermediate_size": MLP.width * MLP.active,
        "moe_intermediate_size": MLP.width,
        "num_experts": MLP.experts,
        "num_experts_per_tok": MLP.active,
        "norm_topk_prob": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))


def measure(*words: object) -> tuple[float, float]:
    """Runs a moeedge command, and returns its seconds and its peak memory in GB."""
    started = perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "moeedge", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("moeedge failed.")
    return perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    times = []
    with TemporaryDirectory() as name:
        source, out = Path(name), Path(name) / "quantised"
        for path in hub.download(arguments.tokenizer, TOKENIZER_FILES).iterdir():
            if path.name in TOKENIZER_FILES:
                shutil.copy(path, source)
        for layers in arguments.layers:
            # The writer is a separate process, because the measured peak includes this process's memory.
            writer = torch.multiprocessing.get_context("spawn").Process(
                target=write_checkpoint, args=(source, layers)
            )
            writer.start()
            writer.join()
            seconds, peak = measure("quantize", source, "-o", out, "--device", arguments.device)
            times.append(seconds)
            print(f"{layers} layers: {seconds:.0f} s, {peak:.2f} GB", flush=True)
            shutil.rmtree(out)
    if len(times) > 1:
        each, fixed = np.polyfit(arguments.layers, times, 1)
        hours = (fixed + each * len(SPEC.layers)) / 3600
        print(f"{each:.0f} s a layer, {fixed:.0f} s besides. Projected for {len(SPEC.layers)}: {hours:.1f} h")


if __name__ == "__main__":
    main()
