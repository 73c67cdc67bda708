"""The checkpoint reader and the reference back end, against transformers."""

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import moeedge
from moeedge import MoeEdgeError


def reference(folder):
    return moeedge.load(folder, backend="reference")


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_logits_match_transformers(tmp_path, family, dtype, shard_size):
    original, ids = tiny.make_model(family), tiny.tokens(40)
    tiny.save(tiny.make_model(family).to(dtype), tmp_path, max_shard_size=shard_size)
    for weight in original.parameters():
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


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_fused_and_separate_experts_give_the_same_model(made, copied, family):
    fused = copied("checkpoint", family)
    tensors = {name: weight.clone() for name, weight in tiny.make_model(family).named_parameters()}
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
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised .gptq"),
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


def test_a_sliding_layer_is_refused(copied):
    folder = copied("checkpoint", "qwen2")
    tiny.edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    with pytest.raises(MoeEdgeError, match="layer_types"):
        reference(folder)
