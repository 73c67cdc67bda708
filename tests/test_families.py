"""The checkpoint reader and the reference back end, against transformers."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moeedge
from moeedge import MoeEdgeError
from moeedge.model.state import bytes_per_position, model_states


def reference(folder):
    return moeedge.load(folder, backend="reference")


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("dtype", "shard_size"), [(torch.float16, "1GB"), (torch.bfloat16, "40KB")])
def test_logits_match_transformers(tmp_path, family, dtype, shard_size):
    original, ids = tiny.make_model(family), tiny.tokens(40)
    tiny.save(tiny.make_model(family).to(dtype), tmp_path, max_shard_size=shard_size)
    for weight in original.state_dict().values():
        weight.copy_(weight.to(dtype))
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "40KB")
    expected = original(torch.tensor([ids])).logits[0].numpy()
    np.testing.assert_allclose(reference(tmp_path).logits(ids), expected, atol=2e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_text_matches_transformers(made, family):
    ids = tiny.tokens(9)
    expected = tiny.make_model(family).generate(
        torch.tensor([ids]), max_new_tokens=12, do_sample=False, eos_token_id=None, repetition_penalty=1.3
    )
    ours = reference(made("checkpoint", family)).generate(ids, 12, ignore_eos=True, repetition_penalty=1.3)
    assert [token.id for token in ours] == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("family", [name for name in tiny.SPARSE if name != "gpt_oss"])
def test_fused_and_separate_experts_give_the_same_model(made, copied, family):
    fused = copied("checkpoint", family)
    tensors = {name: weight.clone() for name, weight in tiny.make_model(family).state_dict().items()}
    assert set(tensors) != set(load_file(fused / "model.safetensors"))
    save_file(tensors, fused / "model.safetensors")
    ids = tiny.tokens(20)
    np.testing.assert_array_equal(
        reference(fused).logits(ids), reference(made("checkpoint", family)).logits(ids)
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "qwen4_moe"}, "qwen4_moe.*four residual streams"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        (tiny.rope("yarn", mscale=0.7), "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"clip_qkv": 8.0}, "clip_qkv"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "already quantised .bitsandbytes"),
        (
            {"quantization_config": {"quant_method": "gptq", "bits": 3}},
            "already quantised .gptq, with 3 bits",
        ),
        ({"num_experts_per_tok": 7}, "7 of 6"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_size": 96}, "shape"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(copied, change, named):
    folder = copied("checkpoint")
    tiny.edit_json(folder / "config.json", **change)
    with pytest.raises(MoeEdgeError, match=named):
        reference(folder)


def test_an_unread_tensor_is_an_error(copied):
    path = copied("checkpoint") / "model.safetensors"
    save_file(load_file(path) | {"model.layers.0.self_attn.sinks": torch.ones(6)}, path)
    with pytest.raises(MoeEdgeError, match=r"self_attn\.sinks"):
        reference(path.parent)


@pytest.mark.parametrize("kept", [None, 0, 5, -100])
def test_a_missing_or_truncated_shard_is_named(tmp_path, kept):
    shard = sorted(
        tiny.save(tiny.make_model("llama"), tmp_path, max_shard_size="100KB").glob("*.safetensors")
    )[1]
    if kept is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(MoeEdgeError, match=shard.name):
        reference(tmp_path)


def test_a_config_saved_on_windows_reads_the_same(made, copied):
    config = copied("checkpoint") / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert reference(config.parent).spec == reference(made("checkpoint")).spec


def test_an_unknown_kind_of_layer_is_refused(copied):
    folder = copied("checkpoint", "qwen2")
    tiny.edit_json(folder / "config.json", layer_types=["full_attention", "chunked_attention"])
    with pytest.raises(MoeEdgeError, match="layer_types"):
        reference(folder)


def assert_matches(folder, original, count=40):
    ids = tiny.tokens(count)
    np.testing.assert_allclose(
        reference(folder).logits(ids), original(torch.tensor([ids])).logits[0], atol=3e-4
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "llama",
            tiny.rope(
                "llama3", original_max_position_embeddings=64, low_freq_factor=1.0, high_freq_factor=4.0
            ),
        ),
        ("llama", tiny.rope("yarn", original_max_position_embeddings=175)),
        ("qwen3_next", tiny.rope("yarn", original_max_position_embeddings=175, attention_factor=1.3)),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 7}),
        ("qwen2_moe", {"max_window_layers": 2, "norm_topk_prob": True, "qkv_bias": False}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "tie_word_embeddings": False}),
    ],
)
def test_other_settings_match_transformers_as_version_4_saved_them(tmp_path, family, changes):
    original = tiny.make_model(family, **changes)
    config = json.loads((tiny.save(original, tmp_path) / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    if family.startswith("qwen"):
        config |= {"layer_types": None, "full_attention_interval": 2 * (family == "qwen3_next")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, original, count=150)


def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path):
    text = tiny.make_model("qwen3_5_moe_text")
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
    config = transformers.Qwen3_5MoeConfig(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    path = tiny.save(whole, tmp_path) / "model.safetensors"
    assert_matches(tmp_path, text)
    # As published: fused, and with a layer that predicts further tokens.
    save_file(whole.state_dict() | {"mtp.fc.weight": torch.ones(3)}, path)
    assert_matches(tmp_path, text)


def test_gemma_4_as_published_gives_its_text_model(tmp_path):
    text = tiny.make_model("gemma4_text")
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "position_embedding_size": 4}
    config = transformers.Gemma4Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Gemma4ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    path = tiny.save(whole, tmp_path) / "config.json"
    assert_matches(tmp_path, text)
    saved = json.loads(path.read_text())["text_config"]
    del saved["per_layer_config"]
    tiny.edit_json(path, text_config=saved | {"global_head_dim": 40, "num_global_key_value_heads": 1})
    assert_matches(tmp_path, text)


@pytest.mark.parametrize("inputs_first", [True, False])
def test_qwen3_vl_gives_its_text_model(tmp_path, inputs_first):
    rope = {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "mrope_section": [7, 5, 5],
        "mrope_interleaved": True,
    }
    text = tiny.make_model("qwen3_moe", norm_topk_prob=True)
    settings = {key: x for key, x in text.config.to_dict().items() if key != "model_type"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
    config = transformers.Qwen3VLMoeConfig(
        text_config=settings | {"rope_parameters": rope}, vision_config=vision
    )
    whole = transformers.Qwen3VLMoeForConditionalGeneration(config).requires_grad_(False)
    whole.set_experts_implementation("eager")
    whole.model.language_model.load_state_dict(text.model.state_dict())
    tensors = {
        name: (x.mT if inputs_first and ".experts." in name else x).contiguous()
        for name, x in whole.state_dict().items()
    }
    save_file(tensors, tiny.save(whole, tmp_path) / "model.safetensors")
    assert_matches(tmp_path, whole)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "mamba_n_groups": 1}),
        ("nemotron_h", {"hybrid_override_pattern": "M-E*", "num_hidden_layers": 4}),
        ("glm4_moe_lite", {"rope_interleave": False, "n_group": 1, "topk_group": 1}),
        ("deepseek_v2", {"q_lora_rank": 24, "topk_method": "greedy"}),
    ],
)
def test_other_forms_of_a_family_match_transformers(tmp_path, family, changes):
    original = tiny.make_model(family, **changes)
    assert_matches(tiny.save(original, tmp_path), original)


def test_a_config_with_python_s_infinity_is_read(made, copied):
    folder = copied("checkpoint", "nemotron_h")
    old = {"layers_block_type": None, "hybrid_override_pattern": "M*EEM-"}
    tiny.edit_json(folder / "config.json", time_step_limit=[0.0, float("inf")], **old)
    assert reference(folder).spec == reference(made("checkpoint", "nemotron_h")).spec


def test_latent_attention_keeps_only_the_latent_and_rope_s_channels(made):
    spec = reference(made("checkpoint", "glm4_moe_lite")).spec
    assert bytes_per_position(model_states(spec)) == len(spec.layers) * 2 * (128 + 12)


def test_mxfp4_is_read_as_transformers_reads_it(copied):
    folder, original = copied("checkpoint", "gpt_oss"), tiny.make_model("gpt_oss")
    tensors = load_file(folder / "model.safetensors")
    for name, weight in original.named_parameters():
        if name.endswith("_proj"):
            groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches(folder, original)
