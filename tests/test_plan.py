"""The planner's figures, against what is really made."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import tiny

import moeedge
from moeedge.store.folder import Folder


@pytest.fixture
def large(tmp_path):
    """Qwen3-30B-A3B's config, and nothing else."""
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_parameters_match_transformers(command, made, family):
    planned = json.loads(command("plan", made("checkpoint", family), "--json").out)
    model = tiny.make_model(family)
    expected = model.num_parameters() + sum(x.numel() for name, x in model.named_buffers() if "bias" in name)
    # A shared expert is padded to whole experts, and Gemma keeps keys that are also values twice.
    if ("shared" in str(tiny.FAMILIES[family]) and family != "lfm2_moe") or family == "gemma4_text":
        assert expected < planned["parameters"] < 1.1 * expected
    else:
        assert planned["parameters"] == expected


def test_sizes_are_within_three_percent(command, calibration, tmp_path):
    model = tiny.make_model("granitemoe", hidden_size=384, intermediate_size=192, num_local_experts=8)
    source = tiny.save(model, tmp_path / "in")
    planned = json.loads(command("plan", source, "--target", "cpu", "--json").out)
    quantised = tiny.quantize(source, tmp_path / "quantised", calibration=calibration)
    bundle = Folder(tiny.build(quantised.path, tmp_path / "bundle"))
    assert planned["quantised_bytes"] == pytest.approx(quantised.size(), rel=0.03)
    assert planned["targets"][0]["bundle_bytes"] == pytest.approx(bundle.size(), rel=0.03)


def test_a_model_that_does_not_fit_is_told_what_would(command, large):
    planned = json.loads(command("plan", large, "--json").out)
    fits = {fit["target"]: fit for fit in planned["targets"]}
    assert planned["parameters"] == pytest.approx(30.5e9, rel=0.01)  # As its makers give it.
    assert (
        planned["cache_bytes"] == 16384 * 48 * 2 * 4 * 128 * 2
    )  # Layers, keys and values, heads, channels, bytes.
    assert (
        not fits["orin-nano"]["fits"]
        and fits[re.search(r"such as (.*)\.", fits["orin-nano"]["remedy"])[1]]["fits"]
    )

    (large / "mine.toml").write_text("memory_gb = 16.6\nbandwidth_gb_per_s = 100")
    text = command("plan", large, "--target", "mine.toml").out
    context = int(re.search(r"--context (\d+)", text)[1])
    assert "projections" in text
    assert "Yes." in command("plan", large, "--target", "mine.toml", "--context", context).out
    assert "No." in command("plan", large, "--target", "mine.toml", "--context", context + 256).out


def test_a_large_model_is_resident_on_16_gb_at_fewer_bits(command, large):
    fits = {fit["target"]: fit for fit in json.loads(command("plan", large, "--json").out)["targets"]}
    assert 2.5 < fits["orin-nx"]["best"]["bits"] < fits["rtx-4090"]["best"]["bits"] < 4.2
    assert fits["orin-agx"]["best"]["bits"] == 4.2 and fits["orin-nano"]["best"] is None
    for name in ("orin-nx", "rtx-4090"):
        fit = fits[name]
        needed = fit["needed_bytes"] - fit["bundle_bytes"] + fit["best"]["bytes"]
        assert 0.995 * fit["available_bytes"] < needed <= fit["available_bytes"]
        assert f"quantize --target {name}" in fit["remedy"]


def test_the_expected_speed_counts_power_modes_and_paging_and_advice_keeps_to_one_kind(command, large):
    fits = {fit["target"]: fit for fit in json.loads(command("plan", large, "--json").out)["targets"]}
    agx, nano = fits["orin-agx"], fits["orin-nano"]
    shipped = agx["projected_tokens_per_second_by_power_mode"]["30 W (as shipped)"]
    assert 50 < shipped < agx["projected_tokens_per_second"] < 0.85 * agx["ceiling_tokens_per_second"]
    assert nano["projected_tokens_per_second"] < 2e9 / nano["paged"]["fetched_per_token"]
    assert "such as orin-" in nano["remedy"] and "such as rtx-" in fits["rtx-4060"]["remedy"]
    assert fits["orin-nano-4"]["projected_tokens_per_second"] is None
    assert re.search(r"(?m)^orin-nano .* \d+ paged", command("plan", large).out)
    assert f"{shipped:.0f} tokens/s" in command("plan", large, "--target", "orin-agx").out


def test_plan_needs_no_torch(large):
    script = "import sys; sys.modules['torch'] = None; import moeedge.__main__"
    assert "orin-agx" in subprocess.check_output([sys.executable, "-c", script, "plan", large], text=True)


def test_build_warns_if_it_will_not_fit(command, made, tmp_path):
    (tmp_path / "small.toml").write_text("memory_gb = 0.1")
    assert "may not fit" in command("build", made("quantised"), "--target", "small.toml").err
    assert "may not fit" not in command("build", made("quantised"), "--target", "cpu").err


def test_placements_are_compared_and_follow_the_host(made, tmp_path):
    config = {"num_hidden_layers": 48, "hidden_size": 2048, "num_experts": 128, "num_local_experts": 128}
    folder = shutil.copytree(made("checkpoint", "qwen3_moe"), tmp_path / "large")
    tiny.edit_json(folder / "config.json", **config, moe_intermediate_size=768, num_experts_per_tok=8)

    def speeds(**host):
        [fit] = moeedge.plan(folder, target="rtx-4060", **host).targets
        assert fit.projected_tokens_per_second == fit.paged.placements[0].projected_tokens_per_second
        return {each.name: each.projected_tokens_per_second for each in fit.paged.placements}

    usual, faster, smaller = speeds(), speeds(host_bandwidth=120), speeds(host_memory="8GiB")
    assert max(usual, key=usual.get) == next(iter(usual)) == "on the GPU and the CPU" and len(usual) == 4
    assert faster.pop("copied to the GPU") == usual["copied to the GPU"] > smaller["copied to the GPU"]
    assert all(faster[name] > usual[name] > smaller[name] for name in faster)
