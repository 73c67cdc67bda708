"""A checkpoint's folder means what it means to transformers and PEFT, or is refused by name."""

import dataclasses
import json
import shutil

import msgspec
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends.reference.operations import Reference
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoder import run_body
from moeedge.model.layout import CheckpointFiles
from moeedge.model.text import SAMPLING_TYPES, TextSettings
from moeedge.model.tokenizer_reader import read_text_parts
from moeedge.runtime.settings import Settings

IDS = tiny.tokens(24)


def ours(folder):
    checkpoint = Checkpoint(folder)
    ops = Reference(checkpoint.spec, checkpoint.read, [IDS])
    return ops.logits(run_body(ops, ops.spec))


def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return model.requires_grad_(False)(torch.tensor([IDS])).logits[0]


def other_values(value):
    if isinstance(value, bool):
        return [not value, None]
    if isinstance(value, int | float):
        return [type(value)(2 * value + 1), None]
    return [3, True] if value is None else [None]


# Keys that some family reads, or that published configs have although transformers does not.
STRAYS = {
    "attention_bias": True,
    "attn_output_gate": False,
    "decoder_sparse_step": 2,
    "hidden_act": "gelu",
    "is_causal": False,
    "mlp_bias": True,
    "mlp_only_layers": [0],
    "norm_topk_prob": False,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 0.5,
    "rope_theta": 50.0,
    "sliding_window": 3,
    "swiglu_alpha": 1.0,
    "tie_embedding": False,
    "use_qk_norm": True,
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_whatever_a_config_key_says_is_honoured_or_refused(copied, family):
    path = copied("checkpoint", family) / "config.json"
    config = json.loads(path.read_text())
    fields = {field.name for field in dataclasses.fields(type(tiny.make_model(family).config))}
    changes = [{k: v for k, v in config.items() if k != key} for key in config]
    changes += [config | {key: value} for key in sorted(fields) for value in other_values(config.get(key))]
    changes += [config | {key: value} for key, value in STRAYS.items()]
    wrong, honoured = [], 0
    for changed in changes:
        path.write_text(json.dumps(changed))
        try:
            logits = ours(path.parent)
            expected = theirs(path.parent)
        except MoeEdgeError:
            continue
        except Exception:  # transformers cannot load it, so it has no meaning to keep to.
            continue
        honoured += 1
        if logits.shape != expected.shape or not torch.allclose(logits, expected, atol=1e-3):
            wrong += [
                (key, changed.get(key, "absent"))
                for key in config | changed
                if changed.get(key, ...) != config.get(key, ...)
            ]
    assert not wrong and honoured > 20


@pytest.mark.parametrize(
    "change", [{"attn_output_multiplier": 0.5}, {"use_rope": False}, {"is_causal": False}]
)
def test_arithmetic_of_another_kind_is_refused_by_name(copied, change):
    tiny.edit_json((folder := copied("checkpoint", "qwen3_moe")) / "config.json", **change)
    with pytest.raises(MoeEdgeError, match=next(iter(change))):
        ours(folder)


def test_keys_that_tools_leave_are_no_reason_to_refuse(made, copied):
    left = {
        "use_qk_norm": True,
        "unsloth_version": "1",
        "expert_notes": "x",
        "use_flash_attn": True,
        "use_rope": True,
    }
    tiny.edit_json((folder := copied("checkpoint", "qwen3_moe")) / "config.json", **left)
    assert torch.equal(ours(folder), ours(made("checkpoint", "qwen3_moe")))


@pytest.mark.parametrize("how", ["only the head", "no prefix", "another name", "a value head"])
def test_other_ways_to_save_the_weights(copied, how):
    folder = copied("checkpoint")
    tensors, name = load_file(folder / "model.safetensors"), "model.safetensors"
    if how == "only the head":
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    elif how == "no prefix":
        tensors = {key.removeprefix("model."): value for key, value in tensors.items()}
    elif how == "a value head":
        tensors["v_head.summary.weight"] = torch.ones(1, 72)
    else:
        tensors["model.norm.weight"] *= 2
        tiny.edit_json(folder / "config.json", transformers_weights=(name := "tuned.safetensors"))
    save_file(tensors, folder / name, {"format": "pt"})
    torch.testing.assert_close(ours(folder), theirs(folder), atol=3e-4, rtol=0)


def train(base, out, **settings):
    """Saves an adapter whose every tensor has moved, and gives PEFT's own logits for it."""
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, experts_implementation="eager")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn_like(weight)
        model.save_pretrained(out)
        return model.eval()(torch.tensor([IDS])).logits[0]


ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", ATTENTION),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "out_proj", "q_proj"], "use_rslora": True}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        (
            "llama",
            ATTENTION | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 20}},
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", ATTENTION | {"modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", ATTENTION | {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", ATTENTION | {"bias": "all"}),
        *((family, EXPERTS) for family in ("granitemoe", "qwen3_moe", "mixtral", "gpt_oss")),
        ("olmoe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate.weight"]}),
    ],
)
def test_an_adapter_in_the_folder_is_merged_as_peft_runs_it(made, copied, family, settings):
    folder = copied("checkpoint", family)
    expected = train(folder, folder, **settings)
    torch.testing.assert_close(ours(folder), expected, atol=5e-4, rtol=0)
    assert not torch.allclose(expected, ours(made("checkpoint", family)), atol=0.02)


def test_transformers_loads_the_same_model_from_a_folder_with_an_adapter(copied):
    train(folder := copied("checkpoint"), folder, **ATTENTION)
    torch.testing.assert_close(ours(folder), theirs(folder), atol=5e-4, rtol=0)


def test_an_adapter_may_be_given_apart_or_alone(made, command, tmp_path, calibration):
    expected = train(made("checkpoint"), tmp_path / "lora", **ATTENTION)
    np.testing.assert_allclose(moeedge.load("lora", "reference").logits(IDS), expected, atol=5e-4)
    command("quantize", made("checkpoint"), "--adapter", "lora", "--rtn", "--bits", 8, "-o", "apart")
    command("quantize", "lora", "--rtn", "--bits", 8, "-o", "alone")
    assert tiny.contents(tmp_path / "apart/weights") == tiny.contents(tmp_path / "alone/weights")
    assert (
        json.loads(command("eval", "apart", "--text", calibration, "--windows", 1, "--json").out)["kl"] < 0.01
    )
    assert (
        "no place in this model"
        in command("quantize", made("checkpoint", "qwen3"), "--adapter", "lora", status=1).err
    )


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"a_new_variant": True},
        None,
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(copied, change):
    train(folder := copied("checkpoint"), folder, **ATTENTION)
    if change:
        tiny.edit_json(folder / "adapter_config.json", **change)
    else:
        (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(MoeEdgeError, match=next(iter(change or ["no adapter_model.safetensors"]))):
        ours(folder)


TEMPLATE = (
    "{{ bos_token }}{{ sep_token }}{{ 'T' if tools is not none }}{{ messages[0].content }}{{ eos_token }}\n"
)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"special_tokens_map.json": {"bos_token": "<|turn|>", "sep_token": "<|end|>"}},
        {"added_tokens.json": {"river": tiny.VOCAB}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"333": {"content": "hills", "special": False}}}},
        {"tokenizer_config.json": {"add_prefix_space": True, "add_bos_token": True, "bos_token": "<|end|>"}},
        {"additional_chat_templates/tool_use.jinja": "Tools: {{ tools }}{{ messages[0].content }}\n"},
    ],
    ids=lambda files: next(iter(files), "plain"),
)
def test_tokens_and_prompts_are_transformers_own(copied, family, files):
    folder = copied("checkpoint", family)
    for name, content in (files | {"chat_template.jinja": TEMPLATE}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    expected, messages = (
        transformers.AutoTokenizer.from_pretrained(folder),
        [{"role": "user", "content": tiny.TEXT}],
    )
    for path in folder.glob("*.j*"):  # As Windows would save them.
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    model = moeedge.load(folder, "reference")
    assert model.encode(tiny.TEXT) == expected(tiny.TEXT).input_ids
    for options in ({}, {"tools": [{"name": "f"}]}):
        prompt = expected.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
        assert model.prompts.template.encode(messages, 999, options=options) == prompt


def test_what_ends_or_forces_tokens_is_honoured_or_refused(copied):
    path = (folder := copied("checkpoint")) / "generation_config.json"
    tiny.edit_json(path, eos_token_id=[7], stop_strings=["<|turn|>"])
    assert set(moeedge.load(folder, "reference").text.stop_tokens) >= {7, tiny.SPECIAL.index("<|turn|>")}
    for change in ({"stop_strings": ["The end"]}, {"suppress_tokens": [5]}, {"forced_bos_token_id": 0}):
        path.write_text(json.dumps(change))
        with pytest.raises(MoeEdgeError, match=next(iter(change))):
            moeedge.load(folder, "reference")


def _text_settings(folder, generation):
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_text_parts(CheckpointFiles(folder))[1]


def test_sampling_defaults_come_from_the_generation_config(copied):
    folder = copied("checkpoint")
    every = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 1,
    }
    for generation, expected in [
        (every, every),
        (every | {"do_sample": True}, every),
        (every | {"do_sample": False}, every | {"temperature": 0}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"top_k": -1, "top_p": None}, {"top_k": 0}),
    ]:
        assert _text_settings(folder, generation).sampling == expected
    assert b"sampling" not in msgspec.json.encode(_text_settings(folder, {"max_length": 20}))
    for change in ({"top_p": 1.5}, {"top_k": 2.5}, {"temperature": "hot"}, {"do_sample": "yes"}):
        with pytest.raises(MoeEdgeError, match=f"generation_config.json sets {next(iter(change))} = "):
            _text_settings(folder, change)


@pytest.mark.parametrize("name", SAMPLING_TYPES)
def test_a_stored_default_has_the_range_of_its_setting(name):
    for value in (-2.1, -2, -1, 0, 0.005, 0.01, 1, 1.5, 2, 2.1, 100, 101, float("nan")):
        try:
            Settings(**{name: value})
        except MoeEdgeError:
            with pytest.raises(ValueError, match=name):
                TextSettings(None, {}, (), {name: value})
        else:
            TextSettings(None, {}, (), {name: value})


def test_a_folder_s_own_code_is_never_run(copied, tmp_path):
    folder = copied("checkpoint")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    shutil.copy(folder / "custom.py", folder / "__init__.py")
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    assert moeedge.load(folder, "reference").encode("river") and not (tmp_path / "ran").exists()
