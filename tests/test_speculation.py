"""Drafts change the number of steps, and nothing else."""

import json

import numpy as np
import pytest
import tiny
from interpreter import interpreted
from test_scheduler import ids_of, watch

import moeedge
from moeedge.runtime.drafts import Draft, Drafter, Repeats
from moeedge.runtime.generation import Generation
from moeedge.runtime.step_cost import DraftChoice, StepCost

SETTINGS = [
    {},
    {"temperature": 1.0, "top_p": 0.9, "seed": 3},
    {"repetition_penalty": 1.3},
    {"temperature": 0.7, "seed": 1, "frequency_penalty": 0.5, "logprobs": 2},
]


def answer(model, prompt, count, **settings):
    generation = model.generate(prompt, count, ignore_eos=True, **settings)
    return list(generation), generation.logprobs


def draft_from(monkeypatch, texts, wrong=0.25):
    """Every draft is run. It has the tokens that will really come, and some wrong ones."""
    random = np.random.default_rng(0)

    def propose(self, count):
        [text] = [each for each in texts if each[: len(self.tokens)] == self.tokens]
        tokens = text[len(self.tokens) :][: min(max(count, 0), random.integers(9))]
        return Draft(
            [(each + (random.random() < wrong)) % tiny.VOCAB for each in tokens], [1.0] * len(tokens)
        )

    monkeypatch.setattr(Generation, "propose", propose)
    monkeypatch.setattr(StepCost, "choose", lambda self, chances, *_: DraftChoice(len(chances), 0, 0))


@pytest.mark.parametrize("family", tiny.COVERING)
def test_any_drafts_leave_every_answer_of_a_batch_as_it_was(made, monkeypatch, family):
    model = moeedge.load(made("bundle", family), sequences=4)
    prompts = [tiny.tokens(length, length) for length in (230, 5, 40, 1)]
    cases = list(zip(prompts, SETTINGS, strict=True))
    expected = [answer(model, prompt, 60, speculate=False, **settings) for prompt, settings in cases]
    model.scheduler.clear_cache()
    draft_from(
        monkeypatch, [prompt + ids_of(tokens) for prompt, (tokens, _) in zip(prompts, expected, strict=True)]
    )
    opened = [model.generate(prompt, 60, ignore_eos=True, **settings) for prompt, settings in cases]
    assert [(list(each), each.logprobs) for each in opened] == expected
    for each in opened:
        assert (
            10 < each.timing.accepted_tokens < each.timing.drafted_tokens and each.timing.decode_tokens == 59
        )

    # The next turn goes on from what the drafts left in the cache.
    longer = [*opened[0].tokens, 7, 8]
    scoring = model.score(longer, len(longer) - 1)
    model.scheduler.clear_cache()
    np.testing.assert_array_equal(scoring.logits, model.score(longer, len(longer) - 1).logits)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "settings"), [("granitemoe", {"repetition_penalty": 0.3}), ("qwen3_5_moe_text", SETTINGS[1])]
)
def test_cuda_verifies_drafts_as_it_samples(made, monkeypatch, on_gpu, family, settings):
    quantised, prompt = made("quantised", family), tiny.tokens(2)
    model = moeedge.load(quantised, "cuda") if on_gpu else interpreted(quantised)
    expected = ids_of(model.generate(prompt, 7, ignore_eos=True, speculate=False, **settings))
    model.scheduler.clear_cache()
    # One right token and a wrong one, and then two right ones.
    drafts = {3: [expected[1], expected[2] ^ 1], 5: expected[3:5]}
    monkeypatch.setattr(
        Generation, "propose", lambda self, _: Draft(x := drafts.get(len(self.tokens), []), [1] * len(x))
    )
    monkeypatch.setattr(StepCost, "choose", lambda self, chances, *_: DraftChoice(len(chances), 0, 0))
    generation = model.generate(prompt, 7, ignore_eos=True, **settings)
    assert ids_of(generation) == expected
    assert (generation.timing.accepted_tokens, generation.timing.drafted_tokens) == (3, 4)


@pytest.mark.parametrize("limit", ["stop token", "stop string", "context"])
def test_an_answer_ends_in_the_middle_of_a_draft(made, monkeypatch, limit):
    model, prompt = moeedge.load(made("bundle"), context=32 if limit == "context" else 200), tiny.tokens(9)
    settings = {"temperature": 1.0, "seed": 0}
    whole = list(model.generate(prompt, 40, ignore_eos=True, speculate=False, **settings))
    if limit == "stop token":
        monkeypatch.setattr(model.prompts, "stop_tokens", {whole[20].id})
    elif limit == "stop string":
        settings["stop"] = next(token.text for token in whole[10:] if token.text.isascii() and token.text)
    plain = model.generate(prompt, 40, speculate=False, **settings)
    expected = list(plain)
    draft_from(monkeypatch, [prompt + ids_of(whole)], wrong=0)
    drafted = model.generate(prompt, 40, **settings)
    assert (list(drafted), drafted.stop_reason) == (expected, plain.stop_reason)
    assert plain.stop_reason != "max_tokens" and drafted.timing.accepted_tokens


def test_a_text_that_repeats_takes_fewer_steps_unless_that_is_switched_off(made, command, monkeypatch):
    model = moeedge.load(made("bundle"))
    passes = watch(model, monkeypatch)
    settings = {"ignore_eos": True, "logit_bias": {9: 100}}
    assert ids_of(model.generate([9] * 20, 100, **settings)) == [9] * 100 and len(passes) < 20
    passes.clear()
    assert (
        ids_of(model.generate([9] * 20, 100, speculate=False, **settings)) == [9] * 100 and len(passes) == 100
    )

    words = "run", made("bundle"), "--raw", "-p", "a " * 30, "--ignore-eos", "--max-tokens", 200, "--json"
    on, off = (json.loads(command(*words, *more).out) for more in ([], ["--no-speculate"]))
    assert on["token_ids"] == off["token_ids"] and on["accepted_tokens"] > 0 == off["drafted_tokens"]


def test_drafts_that_look_sure_and_are_wrong_cost_little(made, monkeypatch):
    model = moeedge.load(made("bundle"))
    monkeypatch.setattr(StepCost, "note", lambda *_, **__: None)
    monkeypatch.setattr(Generation, "propose", lambda self, count: Draft([3] * count, [0.99] * count))
    passes = watch(model, monkeypatch)
    list(model.generate([5], 400, ignore_eos=True, logit_bias={3: -100}))
    assert 400 < sum(length ** StepCost().exponent for [length] in passes) < 1.015 * 400


def test_what_a_grammar_forces_is_drafted(made):
    model = moeedge.load(made("bundle"))
    schema = {"const": "The river rises in the hills and reaches the sea"}
    # A trained model spells a text as its tokenizer does. This one must be told to.
    spelling = model.tokenizer.encode(json.dumps(schema["const"])).ids
    settings = {"json_schema": schema, "logit_bias": {token: 10 + token / 4 for token in spelling}}
    plain, drafted = (model.generate([5], 80, speculate=each, **settings) for each in (False, True))
    assert list(plain) == list(drafted) and drafted.timing.accepted_tokens > drafted.timing.decode_tokens / 2


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_repeat_is_found(seed):
    tokens = np.random.default_rng(seed).integers(4, size=200).tolist()
    repeats = Repeats(tokens[:3])
    for length in range(4, 200):
        repeats.add(tokens[length - 1])
        text = bytes(tokens[:length])
        longest = max(size for size in range(length) if text[length - size :] in text[:-1])
        assert repeats.match == longest and text[: repeats.source].endswith(text[length - longest :])


def test_a_copy_goes_on_after_an_edit():
    original = [*range(100, 130), 1, 50, *range(130, 160), 1, 60]
    drafter = Drafter([*original, 2, *range(100, 130)])
    for token in (3, 4, 1):  # The same token comes later too, and only its place tells the two apart.
        drafter.add(token)
    assert drafter.propose(3).tokens == [50, 130, 131]


def test_drafts_stop_where_they_are_wrong_or_dear_and_start_again_later():
    def length(cost, drafter):
        return cost.choose(drafter.propose(8).chances, 1, 1.0, 0, 10).length

    cost, copying = StepCost(), Drafter([*range(40), *range(20)])
    assert length(cost, copying) == 8
    for _ in range(30):
        cost.note(1, 0.01, drafted=False)
        cost.note(4, 0.05, drafted=True)
    assert length(cost, copying) == 0
    for _ in range(1000):
        cost.note(1, 0.01, drafted=False)
    assert length(cost, copying) > 0

    # Each pair of tokens has come before, and never with the same token after it.
    misled = Drafter([0])
    for token in range(100, 200):
        for each in (1, 2, 3, 4, 5, token):
            misled.add(each)
    for each in (1, 2, 3, 4, 5):
        misled.add(each)
    assert misled.propose(1).chances[0] < Drafter([1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 5]).propose(1).chances[0]
