"""Times transformers on random BF16 weights, printing a line of JSON for each setting as it finishes."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
import transformers

from moeedge.measure.random_model import SHAPES
from moeedge.model.spec import Spec


def make_model(spec: Spec, device: str) -> Any:
    mixer, mlp = spec.attentions[0], spec.layers[0].mlp
    family: dict[str, Any] = (
        {
            "model_type": "qwen3_moe",
            "moe_intermediate_size": mlp.width,
            "num_experts": mlp.experts,
            "head_dim": mixer.head_dim,
        }
        if mixer.qk_norm
        else {"model_type": "granitemoe", "intermediate_size": mlp.width, "num_local_experts": mlp.experts}
    )
    config = transformers.AutoConfig.for_model(
        **family,
        vocab_size=spec.vocab,
        hidden_size=spec.hidden,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=mixer.heads,
        num_key_value_heads=mixer.kv_heads,
        num_experts_per_tok=mlp.active,
        max_position_embeddings=spec.max_positions,
        tie_word_embeddings=spec.tied_head,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]


def measure(model: Any, prompt: int, answer: int) -> Iterator[dict[str, Any]]:
    """On a GPU, `generate` compiles the decoding step by itself when it is given a static cache."""

    def seconds(length: int, new: int, cache: str | None) -> float:
        ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
        started = perf_counter()
        model.generate(
            ids, max_new_tokens=new, min_new_tokens=new, do_sample=False, cache_implementation=cache
        ).cpu()
        return perf_counter() - started

    prefill = prompt / min(seconds(prompt, 1, None) for _ in range(3))
    for setting, cache, rounds in (("eager", None, 1), ("static cache, compiled", "static", 3)):
        decode = answer / min(seconds(1, answer, cache) for _ in range(rounds))
        yield {"setting": setting, "prefill": prefill, "decode": decode}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("transformers is left out, as this build of torch cannot use the GPU.")
    for result in measure(make_model(SHAPES[sys.argv[1]], "cuda"), *map(int, sys.argv[2:])):
        print(json.dumps(result), flush=True)
