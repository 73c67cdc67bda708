"""Tiny random checkpoints, written by transformers."""

import json
import os
import tarfile
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from moeedge import bundling, stages
from moeedge.device.target import find_target
from moeedge.language_model import Model
from moeedge.measure.random_model import manifest_for
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Spec
from moeedge.model.text import TextSettings
from moeedge.quant.settings import QuantSettings
from moeedge.store.migration import open_folder
from moeedge.store.sizes import model_size

# The suite must pass with any. Set it to try other weights and tokens.
SEED = int(os.environ.get("MOEEDGE_TEST_SEED", 0))
VOCAB = 333
SPECIAL = ["<|end|>", "<|turn|>", "<|done|>"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TEXT = (
    "The river rises in the hills and reaches the sea after 120 miles. 河流入海。 "
    "def area(r): return 3.14 * r * r\n"
    "Its banks are lined with willows, and herons fish in the shallows. Ça coûte 5 €. Where does it end? "
)

# No width is a multiple of the group size, and no multiplier is 1.
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.3,
    "tie_word_embeddings": True,
}
_SPARSE = {"intermediate_size": 40, "num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN = {
    "intermediate_size": 100,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 70,
    "num_experts": 5,
    "num_experts_per_tok": 2,
}
_HYBRID = _QWEN | {
    "head_dim": 24,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 18,
}
_LATENT = {
    "num_key_value_heads": 6,
    "intermediate_size": 100,
    "moe_intermediate_size": 40,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 12,
    "v_head_dim": 64,
}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **more}}


FAMILIES = {
    "granitemoe": {
        "intermediate_size": 40,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        **_GRANITE,
    },
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "intermediate_size": 100,
        "moe_intermediate_size": 70,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "head_dim": 34,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "tie_word_embeddings": False,
    },
    "llama": {"intermediate_size": 136, "tie_word_embeddings": False},
    "qwen2": {"intermediate_size": 136, "tie_word_embeddings": False},
    "qwen3": {"intermediate_size": 136, "head_dim": 34, "tie_word_embeddings": True},
    "granite": {"intermediate_size": 136, **_GRANITE},
    "granitemoeshared": {**_SPARSE, "shared_intermediate_size": 50, **_GRANITE},
    "mixtral": {**_SPARSE, "sliding_window": 5, **rope("linear")},
    "olmoe": {**_SPARSE, "pad_token_id": None},
    "qwen2_moe": {
        **_QWEN,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 6,
    },
    "lfm2_moe": {
        **_QWEN,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "num_dense_layers": 1,
        "shared_expert_intermediate_size": None,
        "routed_scaling_factor": 1.5,
        "pad_token_id": None,
    },
    "qwen3_next": _HYBRID | {"num_hidden_layers": 3},
    "qwen3_5_moe_text": _HYBRID,
    "gpt_oss": {
        **_SPARSE,
        "hidden_size": 96,
        "intermediate_size": 96,
        "head_dim": 16,
        "sliding_window": 5,
        "swiglu_limit": 1.5,
        **rope("yarn", original_max_position_embeddings=175, truncate=False),
    },
    "gemma4_text": {
        "intermediate_size": 100,
        "moe_intermediate_size": 40,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "head_dim": 16,
        "global_head_dim": 40,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": None,
        "final_logit_softcapping": 2.0,
        "hidden_size_per_layer_input": 0,
        "pad_token_id": None,
    },
    "granitemoehybrid": {
        **_SPARSE,
        **_GRANITE,
        "shared_intermediate_size": 50,
        "layer_types": ["linear_attention", "full_attention"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 10,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {
        **{key: value for key, value in _LATENT.items() if not key.endswith(("_rank", "_head_dim"))},
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M*EEM-",
        "head_dim": 16,
        "moe_shared_expert_intermediate_size": 70,
        "mamba_num_heads": 4,
        "mamba_head_dim": 18,
        "n_groups": 2,
        "ssm_state_size": 20,
        "chunk_size": 16,
        "pad_token_id": None,
    },
    "glm4_moe_lite": _LATENT | {"q_lora_rank": 40, "num_attention_heads": 3, "num_key_value_heads": 3},
    "deepseek_v2": {
        **_LATENT,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "topk_method": "group_limited_greedy",
        **rope("yarn", original_max_position_embeddings=175, mscale=0.9, mscale_all_dim=0.7),
    },
    "ernie4_5_moe": {
        "intermediate_size": 100,
        "moe_intermediate_size": 40,
        "moe_num_experts": 5,
        "moe_k": 2,
        "pad_token_id": None,
    },
}
SPARSE = [name for name in FAMILIES if name not in ("llama", "qwen2", "qwen3", "granite")]
# Between them, these use every operation.
COVERING = ["granitemoe", "qwen3_moe", "olmoe", "lfm2_moe", "qwen3_next", "gpt_oss"]
COVERING += ["gemma4_text", "nemotron_h", "glm4_moe_lite"]


def misses_without_avx512(reason):
    """torch's sums differ with the instruction set, so a trained or calibrated model does too."""
    is_other = torch.backends.cpu.get_cpu_capability() != "AVX512"
    return pytest.mark.xfail(is_other, reason=reason, raises=AssertionError)


def make_model(family, **changes):
    torch.manual_seed(SEED)
    config = transformers.AutoConfig.for_model(family, **deepcopy(_COMMON | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if "rotary" in name or "embed_scale" in name:
            continue
        if "norm" in name or name.endswith(("scale", "scalar")):
            weight.uniform_(-0.5, 0.5) if not weight.any() else weight.uniform_(0.5, 1.5)
        elif "expert_bias" in name or "correction_bias" in name:
            weight.normal_(0, 0.1)
        elif "A_log" in name:
            weight.uniform_(-4, 0)
        elif weight.ndim == 1 or "bias" in name:
            weight.normal_()
        else:
            weight.normal_(0, (0.05 if "embed" in name else weight.shape[-1] ** -0.5))
    return model


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT.encode("ascii", "ignore").decode()], trainer)
    return tokenizer


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": "<|done|>"})
    )
    return folder


def quantize(source, out, *settings, calibration=(), **more):
    paths = (calibration,) if isinstance(calibration, Path) else tuple(calibration)
    return stages.quantize(str(source), out, QuantSettings(*settings, calibration=paths, **more), "cpu")


def roomy_size(checkpoint):
    """A size with room for 5.5 bits on average, which the quantiser spreads over several widths."""
    return model_size(manifest_for(Checkpoint(checkpoint).spec, 5.5), 10_000)


def released(version, folder):
    """Unpacks the tiny models that a release stored."""
    with tarfile.open(Path(__file__).parent / "released" / f"{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def build(source, out, backend="cpu", target="cpu", precision=None):
    return bundling.build(open_folder(source), out, find_target(target), [backend], precision).path


def spec_with_vocab(vocab):
    return Spec(vocab, 4, 512, 1e-5, True, (Layer(Attention(1, 1, 2, 1.0, 1.0), Mlp(1, 4)),))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokens(count, seed=0):
    return torch.randint(
        len(SPECIAL), VOCAB, (count,), generator=torch.Generator().manual_seed(1000 * SEED + seed)
    ).tolist()


def chances(logits, settings):
    """Of each token, after transformers' own filters."""
    filters = [
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    return transformers.LogitsProcessorList(filters)(None, torch.tensor(logits)[None])[0].softmax(0).numpy()


def divergence(truth, guess):
    """Each token's KL."""
    truth, guess = (torch.as_tensor(logits).double().log_softmax(1) for logits in (truth, guess))
    return (truth.exp() * (truth - guess)).sum(1)


def on_backend(backend):
    """A model that has had no self-check."""
    return Model(backend, make_tokenizer(), TextSettings(TEMPLATE, {}, ()))


def next_logits(model, ids):
    """Those after the last token. The earlier tokens come from the cache, as far as it has them."""
    return model.score(ids, len(ids) - 1).logits[0]
