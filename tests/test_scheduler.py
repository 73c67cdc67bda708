"""Answers that are decoded together are those that would be decoded alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch

import moeedge
from moeedge import MoeEdgeError

FAMILIES = ["granitemoe", "lfm2_moe", "qwen3_next", "gpt_oss"]


def ids_of(generation):
    return [token.id for token in generation]


def held_bytes(slot):
    return slot.state.nbytes(len(slot.tokens)) if slot.state.tensors else 0


def watch(model, monkeypatch):
    """Returns a list that gets the lengths of each forward pass's segments."""
    backend, passes = model.scheduler.backend, []
    forward = backend.forward

    def noting(segments, **options):
        passes.append([len(segment.tokens) for segment in segments])
        return forward(segments, **options)

    monkeypatch.setattr(backend, "forward", noting)
    return passes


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
    if memory:
        slots = batched.scheduler._cache.slots
        one_context = slots[0].state.nbytes(768)
        assert sum(map(held_bytes, slots)) <= one_context
        # A slot's memory follows the most tokens that it has held, which can be more than it holds now.
        assert sum(slot.nbytes for slot in slots) <= one_context


def test_open_answers_and_part_of_a_long_prompt_share_each_step(made, monkeypatch):
    model = moeedge.load(made("bundle"), sequences=4)
    passes = watch(model, monkeypatch)
    answers = [model.generate([seed], 30, ignore_eos=True) for seed in range(3)]
    answers[0].step()
    list(model.generate(tiny.tokens(500), 2, ignore_eos=True))
    assert passes == [[1, 1, 1], [192, 1, 1, 1], [192, 1, 1, 1], [116, 1, 1, 1], [1, 1, 1, 1]]


@pytest.mark.parametrize("sequences", [None, 4])
def test_a_lone_prompt_takes_whole_chunks(made, monkeypatch, sequences):
    model = moeedge.load(made("bundle"), sequences=sequences)
    passes = watch(model, monkeypatch)
    list(model.generate(tiny.tokens(600), 2, ignore_eos=True))
    assert passes == [[512], [88], [1]]


@pytest.mark.parametrize("long_prompts", [1, 7])
@pytest.mark.parametrize("length", [1, 3, 60, 128])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_a_short_request_starts_within_two_steps(made, monkeypatch, family, length, long_prompts):
    model = moeedge.load(made("bundle", family), sequences=8)
    waiting = [model.generate(tiny.tokens(690, seed), 1) for seed in range(long_prompts)]
    model.scheduler.step()
    passes = watch(model, monkeypatch)
    # It shares a few tokens with a long prompt, as chats share the start of their template.
    short = model.generate((tiny.tokens(690)[:2] + tiny.tokens(length, 99))[:length], 1)
    short.step()
    assert len(passes) <= 2 and sum(passes[0]) <= 193
    assert long_prompts == 1 or not all(answer.done for answer in waiting)


def test_short_requests_cannot_starve_a_long_prompt(made):
    model, steps = moeedge.load(made("bundle"), sequences=8), 0
    long, short = model.generate(tiny.tokens(480), 1), []
    while not long.done:
        short += [model.generate(tiny.tokens(40, 1 + len(short) + each), 1) for each in range(7)]
        model.scheduler.step()
        steps += 1
    assert steps <= 480 / 48


def test_without_sequences_only_the_answer_that_is_asked_for_runs(made):
    model = moeedge.load(made("bundle"))
    left_open = model.generate([3], 600, ignore_eos=True)
    left_open.step()
    list(model.generate([4], 5, ignore_eos=True))
    assert left_open.completion_tokens == 1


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


def test_a_closed_or_dropped_answer_gives_up_its_place(made, monkeypatch):
    model = moeedge.load(made("bundle"), sequences=2)
    passes = watch(model, monkeypatch)
    closed, dropped = (model.generate([seed], 600, ignore_eos=True) for seed in range(2))
    closed.step()
    closed.close()
    del dropped
    assert len(list(model.generate([5], 4, ignore_eos=True))) == 4
    assert sum(map(sum, passes)) == 6 and model.scheduler.running == 0


@pytest.mark.parametrize("backend", ["onnxruntime", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_back_ends_take_several_segments_too(made, monkeypatch, backend):
    model = moeedge.load(made("quantised"), backend, sequences=3)
    expected = [ids_of(model.generate([seed, 9], 5, ignore_eos=True)) for seed in range(3, 6)]
    model.scheduler.clear_cache()
    passes = watch(model, monkeypatch)
    answers = [model.generate([seed, 9], 5, ignore_eos=True) for seed in range(3, 6)]
    assert list(map(ids_of, answers)) == expected and passes == [[2, 2, 2], *[[1, 1, 1]] * 4]


def test_an_overflow_ends_only_its_own_answer(made, monkeypatch):
    model = moeedge.load(made("bundle"), sequences=2)
    expected, forward = ids_of(model.generate([8], 5)), model.scheduler.backend.forward

    def spoil_the_first_of_two(segments, **options):
        outputs = forward(segments, **options)
        for output in outputs[:-1]:
            output.logits[:] = np.nan
        return outputs

    monkeypatch.setattr(model.scheduler.backend, "forward", spoil_the_first_of_two)
    spoiled, other = model.generate([7], 5), model.generate([8], 5)
    with pytest.raises(MoeEdgeError, match="not finite"):
        list(spoiled)
    assert ids_of(other) == expected and model.scheduler.running == 0


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_requests_that_come_together_compute_their_shared_prompt_once(made, monkeypatch, family):
    model, prompt = moeedge.load(made("bundle", family), sequences=4), tiny.tokens(600)
    passes = watch(model, monkeypatch)
    answers = [model.generate(prompt, 3, temperature=1, seed=seed, ignore_eos=True) for seed in range(4)]
    together = list(map(ids_of, answers))
    assert sum(map(sum, passes)) <= 600 + 4 * (8 + 2)
    alone = moeedge.load(made("bundle", family))
    assert together == [
        ids_of(alone.generate(prompt, 3, temperature=1, seed=x, ignore_eos=True)) for x in range(4)
    ]


@pytest.mark.parametrize("length", [1, 2, 49, 600])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_prompt_s_log_probabilities_are_the_model_s(model, length, max_tokens):
    prompt = tiny.tokens(length)
    expected = torch.tensor(model.logits(prompt)).log_softmax(1)[:-1]
    answer = model.generate(prompt, max_tokens, prompt_logprobs=1, ignore_eos=True)
    assert ids_of(answer) == ids_of(model.generate(prompt, max_tokens, ignore_eos=True))
    chosen = [each.chosen for each in answer.prompt_logprobs]
    np.testing.assert_allclose(chosen, expected[range(length - 1), prompt[1:]], atol=1e-5)
    assert [next(iter(each.likeliest)) for each in answer.prompt_logprobs] == expected.argmax(1).tolist()
