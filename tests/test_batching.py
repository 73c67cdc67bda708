"""Answers that are decoded together are those that would be decoded alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError

FAMILIES = ["granitemoe", "lfm2_moe", "qwen3_next", "gpt_oss"]


def ids_of(generation):
    return [token.id for token in generation]


def requests(count):
    """Some share the start of their text, and some sample."""
    random = np.random.default_rng(0)
    for seed in range(count):
        shared = tiny.tokens(300, seed % 3)[: random.choice([0, 40, 300])]
        prompt = shared + tiny.tokens(int(random.choice([1, 9, 220])), 100 + seed)
        yield prompt, {"max_tokens": int(random.integers(1, 60)), "temperature": seed % 2, "seed": seed}


@pytest.mark.parametrize("memory", [None, "64GiB"], ids=["roomy", "one context for all"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_changes_no_token(made, family, memory):
    alone, batched = (moeedge.load(made("bundle", family), memory=memory, sequences=n) for n in (None, 5))
    expected = [ids_of(alone.generate(prompt, **settings)) for prompt, settings in requests(24)]
    opened = [batched.generate(prompt, **settings) for prompt, settings in requests(24)]
    assert list(map(ids_of, opened)) == expected
    with ThreadPoolExecutor(7) as pool:
        assert (
            list(pool.map(lambda each: ids_of(batched.generate(each[0], **each[1])), requests(24)))
            == expected
        )
    assert not memory or sum(slot.reach for slot in batched.batcher._slots.all) <= 768


def test_open_answers_share_each_step_and_a_long_prompt_comes_between_steps(made, monkeypatch):
    model, reads = moeedge.load(made("bundle"), sequences=4), []
    kind = type(model.context.backend)
    read = kind._read
    monkeypatch.setattr(kind, "_read", lambda *x: (reads.append((len(x[1]), len(x[2]))), read(*x)))
    answers = [model.generate([seed], 30, ignore_eos=True) for seed in range(3)]
    answers[0].step()
    answers.append(model.generate(tiny.tokens(500), 2, ignore_eos=True))
    list(answers[3])
    assert reads == [(3, 3), (1, 192), (3, 3), (1, 192), (3, 3), (1, 115), (4, 4), (4, 4)]


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_conversations_keep_their_own_caches_and_share_what_they_can(made, family):
    model, system = moeedge.load(made("bundle", family), sequences=4), tiny.tokens(100)
    texts = [system + tiny.tokens(200, seed) for seed in range(1, 4)]
    firsts = []
    for text in texts:
        firsts.append(model.generate(text, 3, ignore_eos=True))
        text += ids_of(firsts[-1])
    assert firsts[2].timing.cached_tokens == 100
    for text in texts:
        list(second := model.generate(text + tiny.tokens(5), 1))
        assert second.timing.cached_tokens == len(text) - 1


def test_a_closed_or_dropped_answer_gives_up_its_place(made):
    model = moeedge.load(made("bundle"), sequences=2)
    closed, dropped = (model.generate([seed], 600, ignore_eos=True) for seed in range(2))
    closed.step()
    closed.close()
    del dropped
    assert len(list(model.generate([5], 4, ignore_eos=True))) == 4
    assert model.batcher.generated == 6 and model.batcher.running == 0


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_other_back_ends_take_turns(made, backend):
    model = moeedge.load(made("quantised"), backend, sequences=4)
    expected = [ids_of(model.generate([seed, 9], 5)) for seed in range(3, 6)]
    assert [ids_of(each) for each in [model.generate([seed, 9], 5) for seed in range(3, 6)]] == expected
    assert model.batcher.sequences == 1


def test_an_overflow_ends_only_its_own_answer(made, monkeypatch):
    model = moeedge.load(made("bundle"), sequences=2)
    expected, logits = ids_of(model.generate([8], 5)), model.context.backend.logits

    def spoil_the_first_of_two():
        rows = logits()
        rows[:-1] = np.nan
        return rows

    monkeypatch.setattr(model.context.backend, "logits", spoil_the_first_of_two)
    spoiled, other = model.generate([7], 5), model.generate([8], 5)
    with pytest.raises(MoeEdgeError, match="not finite"):
        list(spoiled)
    assert ids_of(other) == expected and model.batcher.running == 0
