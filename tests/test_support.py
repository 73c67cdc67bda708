"""Every family on every back end, against transformers; and the table of that in the docs."""

import json
import re
from pathlib import Path

import numpy as np
import parity
import pytest
import tiny
import torch
from conftest import LAPTOP
from interpreter import interpreted

import moeedge
from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.families import known_families
from moeedge.store.folder import Folder

BACKENDS = ["reference", "cpu", "cuda", "onnxruntime", "tensorrt"]
HYBRIDS = ["lfm2_moe", "qwen3_next", "granitemoehybrid", "nemotron_h"]


@pytest.fixture
def opened(made, plug_in):
    """In INT8, so that a fault stands out from the rounding."""

    def open_on(backend, family):
        if backend == "cuda":
            return interpreted(made("quantised", family, 8))
        if backend == "tensorrt":
            plug_in(LAPTOP)
        return moeedge.load(made("quantised", family, 8), backend)

    return open_on


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("family", tiny.SPARSE)
def test_prompts_and_steps_match_transformers_past_the_window(made, opened, float_inputs, family, backend):
    ids, quantised = tiny.tokens(8 if backend == "cuda" else 300), made("quantised", family, 8)
    ran = parity.run(model := opened(backend, family), ids, decoded=2)
    within = None if backend in ("cpu", "cuda") else 0.03
    parity.assert_follows(quantised, ran, within=within, rounding=parity.rounding_of(family, model))

    # transformers cannot be given routes, so the float reference stands for it, and is first held to it.
    checkpoint, folder = Checkpoint(made("checkpoint", family)), Folder(quantised)
    theirs = tiny.make_model(family)(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(moeedge.load(checkpoint.folder, "reference").logits(ids), theirs, atol=2e-3)
    [expected], _ = parity.follow(Reference(checkpoint.spec, checkpoint.read, [ids]), ran.routes)
    [exact], _ = parity.follow(
        Reference(checkpoint.spec, dequantising(folder.weight_reader()), [ids]), ran.routes
    )
    likeliest = np.argsort(-exact)[:, :64]  # The least likely come from the INT4 coarse head.

    def errors(logits):
        return np.take_along_axis(logits - expected, likeliest, 1).std(1) / expected.std(1)

    # Random networks magnify the rounding of weights, each by its own amount. The reference shows how much.
    rounding = errors(exact)
    assert rounding.mean() < 0.15
    if backend not in ("cpu", "cuda"):  # These also round their inputs, and have been bounded for that above.
        assert (errors(ran.logits) < 1.1 * rounding + 0.005).all()


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_every_command_takes_the_family(command, made, calibration, family):
    command("quantize", made("checkpoint", family), "--calibration", calibration, "-o", "quantised")
    command("export", "quantised")
    command("report", "quantised", "--text", calibration, "--windows", 1)
    command("build", "quantised", "--target", "cpu", "-o", "bundle")
    assert json.loads(command("run", "bundle", "-p", "Hi", "--max-tokens", 3, "--json").out)["token_ids"]
    quality = json.loads(command("eval", "bundle", "--text", calibration, "--windows", 1, "--json").out)
    assert quality["routing_agreement"] > 0.75 and quality["kl"] < 0.3


@pytest.mark.parametrize("backend", ["reference", "cpu", "onnxruntime"])
@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text", "glm4_moe_lite"])
def test_a_second_turn_reads_only_its_new_tokens(opened, family, backend):
    model, opening = opened(backend, family), [{"role": "user", "content": tiny.TEXT}]
    first = model.chat(opening, 12)
    list(first)
    # Not the answer that it gave, so the state has to go back.
    history = [*opening, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    second = model.chat(history, 6)
    answer = list(second)
    assert second.timing.cached_tokens >= first.timing.prefill_tokens - 8
    model.scheduler.clear_cache()
    assert list(model.chat(history, 6)) == answer


@pytest.mark.parametrize("family", HYBRIDS)
def test_any_order_of_texts_gives_the_logits_of_a_fresh_start(opened, family):
    model, random, text = opened("cpu", family), np.random.default_rng(0), tiny.tokens(60)
    fresh = opened("cpu", family)
    for seed in range(60):
        text = text[: random.integers(len(text) + 1)] + tiny.tokens(int(random.choice([1, 1, 5, 30])), seed)
        np.testing.assert_array_equal(tiny.next_logits(model, text), fresh.logits(text)[-1])


def test_the_gpu_s_recurrent_state_goes_back(opened):
    model, ids = opened("cuda", "lfm2_moe"), tiny.tokens(11)
    first, again = (model.generate(ids, 2, ignore_eos=True) for _ in range(2))
    assert list(first) == list(again) and again.timing.cached_tokens == 3


def test_the_docs_list_every_family_with_the_back_ends_tested_here():
    page = (Path(__file__).parents[1] / "docs" / "families.md").read_text()
    families, backends = (
        re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
        for section in page.split("## What has been tested")
    )
    assert (
        sorted(families)
        == known_families()
        == sorted([*tiny.FAMILIES, "qwen3_5_moe", "gemma4", "qwen3_vl_moe"])
    )
    assert backends == BACKENDS
