"""A checkpoint's own MTP head. No real one has run: this one is tiny, and trained on a made-up language."""

import json

import pytest
import tiny
import torch
from interpreter import interpreted
from safetensors.torch import load_file, save_file
from test_scheduler import ids_of
from transformers.modeling_layers import MtpLayer

import moeedge
from moeedge.backends import Following, Segment
from moeedge.runtime.step_cost import StepCost
from moeedge.store.folder import Folder

WORDS = 61
RENAMED = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def sentences(count, length, seed):
    """Each word is the one before it plus a step, which the first two words set. So no word repeats soon."""
    random = torch.Generator().manual_seed(seed)
    starts, steps = (
        torch.randint(WORDS, (count, 1), generator=random),
        torch.randint(1, 3, (count, 1), generator=random),
    )
    return 10 + (starts + steps * torch.arange(length)) % WORDS


def run_head(model, head, ids):
    """The logits of the model, and those of transformers' MTP layer for the tokens after."""
    hidden = model.model(ids[:, :-1]).last_hidden_state
    count = hidden.shape[1]
    positions = torch.arange(count)[None]
    angles = model.model.rotary_emb(hidden, positions.expand(3, 1, -1))
    mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
    after = head(model.model.embed_tokens(ids[:, 1:]), hidden, angles, mask, positions, None)
    return model.lm_head(hidden), model.lm_head(after)


def with_head(**changes):
    model = tiny.make_model("qwen3_5_moe_text", **changes)
    head = MtpLayer(model.config, type(model.model.layers[1]), type(model.model.norm), 1)
    head.mtp_block.load_state_dict(model.model.layers[1].state_dict())
    for norm in (head.enorm, head.hnorm, head.post_norm):
        norm.weight.data.uniform_(-0.5, 0.5)
    return model, head.requires_grad_(False)


def quantised_with_head(model, head, folder):
    path = tiny.save(model, folder / "checkpoint") / "model.safetensors"
    split = ((*name.split(".", 1), tensor) for name, tensor in head.state_dict().items())
    save_file(load_file(path) | {f"mtp.{RENAMED[part]}.{rest}": x for part, rest, x in split}, path)
    return tiny.quantize(path.parent, folder / "quantised", "rtn", 8).path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, head = with_head()
    both = torch.nn.ModuleList([model, head]).requires_grad_()
    optimiser = torch.optim.Adam(both.parameters(), 5e-3)
    with torch.enable_grad():
        for step in range(130):
            ids = sentences(12, 26, step)
            logits = run_head(model, head, ids[:, :-1])
            wanted = ids[:, 1:-1], ids[:, 2:]
            sum(
                torch.nn.functional.cross_entropy(x.mT, y) for x, y in zip(logits, wanted, strict=True)
            ).backward()
            optimiser.step()
            optimiser.zero_grad()
    both.requires_grad_(False)
    return model, head, quantised_with_head(model, head, tmp_path_factory.mktemp("mtp"))


ROUNDED = tiny.misses_without_avx512("Rounded weights put one guess 0.36 of the spread short.")


@pytest.mark.parametrize(
    "name", [pytest.param("cpu", marks=ROUNDED), "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_its_guesses_are_those_of_transformers(trained, name):
    """Random words make the guesses depend on everything."""
    assert_guesses(*trained, name)


def test_its_guesses_with_little_rounding(tmp_path, monkeypatch):
    """Random weights make the guesses depend on everything.

    A random DeltaNet and a router's near ties would magnify the rounding of weights, so it has neither.
    """
    # The head's usual 4 and 6 bits would move its logits by a tenth of their spread.
    monkeypatch.setattr("moeedge.store.layout._mtp_bits", lambda weight: 0 if weight.share else 8)
    model, head = with_head(layer_types=["full_attention"] * 2, num_experts=3, num_experts_per_tok=3)
    assert_guesses(model, head, quantised_with_head(model, head, tmp_path), "cpu")


def assert_guesses(model, head, quantised, name):
    backend = (
        interpreted(quantised) if name == "interpreter" else moeedge.load(quantised, name)
    ).scheduler.backend
    count = 6 if name == "interpreter" else 60
    ids = torch.randint(10, 10 + WORDS, (1, count + 3), generator=torch.Generator().manual_seed(0))
    expected, ids = run_head(model, head, ids)[1][0], ids[0].tolist()
    state, guesses = backend.new_state(), []
    for start, stop in [(0, 3), *((at, at + 1) for at in range(3, count + 2))]:
        backend.forward([Segment(state, start, ids[start:stop], 1, None, start > 0)])
        guesses += backend.predict([Following(ids[start + 1 : stop + 1], True)])
    shortfall = expected[2:].amax(1) - expected[2:][range(count), guesses]
    assert (shortfall / expected[2:].std(1)).max() < 0.3 and (shortfall == 0).float().mean() > 0.8


@pytest.mark.parametrize("name", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_drafts_new_text_and_changes_none(trained, monkeypatch, name):
    monkeypatch.setattr(StepCost, "note", lambda *_, **__: None)  # A tiny model's times say nothing.
    monkeypatch.setattr(StepCost, "note_mtp", lambda *_: None)
    monkeypatch.setattr("moeedge.runtime.step_cost._PRIOR_EXPONENT", 0.2)
    model = interpreted(trained[2]) if name == "interpreter" else moeedge.load(trained[2], name, sequences=3)
    count, prompts = (5, sentences(1, 3, 0)) if name == "interpreter" else (20, sentences(3, 4, 0))
    plain, drafted = (
        [model.generate(prompt, count, speculate=each) for prompt in prompts.tolist()]
        for each in (False, True)
    )
    assert list(map(ids_of, plain)) == list(map(ids_of, drafted))
    assert min(each.timing.accepted_tokens for each in drafted) >= 0.4 * count


def test_a_head_that_is_wrong_is_soon_left_alone(trained, monkeypatch):
    model, asked = moeedge.load(trained[2]), []
    monkeypatch.setattr(
        model.scheduler.backend,
        "predict",
        lambda following: [asked.append(1) or 3 if following[0].wanted else None],
    )
    list(model.generate([10, 11], 100, ignore_eos=True, temperature=5.0, seed=0, logit_bias={3: -100}))
    assert 5 < len(asked) < 20


def test_every_command_takes_it_and_a_limit_leaves_it_out(trained, command, calibration):
    checkpoint = trained[2].with_name("checkpoint")
    command("quantize", checkpoint, "-o", "whole", "--calibration", calibration, "--expert-tokens", 100)
    command("quantize", checkpoint, "-o", "limited", "--calibration", calibration, "--max-size", "1GB")
    whole, limited = (Folder(checkpoint.cwd() / name).manifest for name in ("whole", "limited"))
    assert whole.spec.mtp and not limited.spec.mtp
    for words in (["plan"], ["report"], ["eval", "--text", calibration, "--windows", 1], ["verify"]):
        command(words[0], "whole", *words[1:])
    answers = [
        json.loads(command("run", "whole", "--raw", "-p", "ab", "--max-tokens", 5, "--json", *more).out)
        for more in ([], ["--backend", "onnxruntime"], ["--memory", "64GiB"])
    ]
    assert answers[0]["token_ids"] == answers[2]["token_ids"] and answers[1]["token_ids"]
    assert not moeedge.load("whole", memory="64GiB").scheduler.backend.has_mtp
