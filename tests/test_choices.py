"""Several choices and prompts in one request, `echo`, and what they may take of the queue and of memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiny
import torch
from serving import HELLO, client, parrot, serve  # noqa: F401

import moeedge
from moeedge.runtime.generation import Generation
from moeedge.serve.logprob_memory import LogprobMemory

# ruff: noqa: F811


def texts(choices):
    return [choice.message.content for choice in choices]


def test_each_choice_has_its_own_seed_streamed_or_not(client):
    sampling = {"temperature": 2, "extra_body": {"ignore_eos": True}}
    answer = client.ask(n=6, seed=1, **sampling)  # There are more choices than slots.
    alone, other = client.ask(seed=1, **sampling), client.ask(n=2, seed=2, **sampling)
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert texts(answer.choices)[:1] == texts(alone.choices)
    assert len({*texts(answer.choices), *texts(other.choices)}) == 8
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (alone.usage.prompt_tokens, 120)

    parts = [part for chunk in client.ask(n=6, seed=1, stream=True, **sampling) for part in chunk.choices]
    for index, text in enumerate(texts(answer.choices)):
        own = [part for part in parts if part.index == index]
        assert "".join(part.delta.content or "" for part in own) == text and own[0].delta.role == "assistant"
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]


def test_a_prompt_gets_the_same_choices_alone_and_among_others(client, model):
    prompts, fields = ["The river", model.encode("Where does"), "def"], {"n": 2, "seed": 3, "temperature": 2}
    alone = [client.complete(prompt, **fields) for prompt in prompts]
    together = client.complete(prompts, **fields)
    assert [x.text for x in together.choices] == [x.text for answer in alone for x in answer.choices]
    assert together.usage.total_tokens == sum(answer.usage.total_tokens for answer in alone)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_as_the_model_does(client, model, max_tokens, stream):
    prompts = [tiny.TEXT, model.encode("<|turn|>Ça 河流"), [7]]
    answer = client.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens, stream=stream)
    parts = [part for chunk in (answer if stream else [answer]) for part in chunk.choices]
    for index, prompt in enumerate(prompts):
        own = [part for part in parts if part.index == index]
        tokens, scores, likeliest, offsets = (
            [each for part in own for each in getattr(part.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        )
        new, text = list(model.generate(prompt, max_tokens)), "".join(part.text for part in own)
        given = model.encode(prompt)
        ids = [*given, *(token.id for token in new)]
        assert text == model.tokenizer.decode(given, False) + "".join(token.text for token in new)
        expected = torch.tensor(model.logits(ids)[:-1]).log_softmax(1)
        assert scores[0] is likeliest[0] is None
        np.testing.assert_allclose(scores[1 : len(ids)], expected[range(len(ids) - 1), ids[1:]], atol=1e-4)
        best = [max(each.values()) for each in likeliest[1 : len(ids)]]
        np.testing.assert_allclose(best, expected.max(1).values, atol=1e-4)
        spelled = list(zip(tokens, offsets, strict=True))[: len(given)]
        assert all(text.startswith(token, at) for token, at in spelled if "\ufffd" not in token)


def test_echo_without_log_probabilities_is_only_text(client):
    plain, echoed = (client.complete("The river", echo=echo).choices[0] for echo in (False, True))
    assert (echoed.text, echoed.logprobs) == (f"The river{plain.text}", None)
    assert client.complete("The river", echo=True, max_tokens=0).choices[0].text == "The river"


def test_a_scored_prompt_has_one_more_entry_even_if_the_model_stops(client, model):
    bias = {str(model.text.stop_tokens[0]): 100}
    [choice] = client.complete([5, 6, 7], echo=True, logprobs=1, max_tokens=1, logit_bias=bias).choices
    assert (len(choice.logprobs.token_logprobs), choice.finish_reason) == (4, "stop")
    assert choice.text == model.tokenizer.decode([5, 6, 7])


def test_one_bad_prompt_or_failed_choice_ends_the_whole_request(client, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="does not fit"):
        client.complete(["The river", [5] * 800], max_tokens=600)
    with pytest.raises(openai.BadRequestError, match="list of several"):
        client.complete([5, "The river"])
    decode = Generation._decode
    monkeypatch.setattr(
        Generation,
        "_decode",
        lambda self, x: 1 / 0 if self.tokens[0] == 6 == len(self.tokens) else decode(self, x),
    )
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(client.complete([[5], [6]], stream=True, max_tokens=600, extra_body={"ignore_eos": True}))
    client.wait_for("running_requests", 0)
    assert client.metric("queue_depth") == 0 and client.metric("generated_tokens_total") < 50


def test_each_choice_takes_a_place_in_the_queue(serve, monkeypatch):
    model, may_step = parrot(tiny.TEMPLATE, "Fine."), threading.Event()
    step = model.scheduler.step
    monkeypatch.setattr(model.scheduler, "step", lambda routes: (may_step.wait(20), step(routes))[1])
    client = serve(model, queue=3)
    with pytest.raises(openai.BadRequestError, match=r"6 choices.*most is 4.*--queue"):
        client.complete(["a", "b"], n=3)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.ask, n=3)
        client.wait_for("queue_depth", 3)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.ask(n=2)
        may_step.set()
        assert len(first.result().choices) == 3
    assert len(client.ask(n=4).choices) == 4


def test_under_a_budget_log_probabilities_are_bounded(serve, made):
    client = serve(moeedge.load(made("bundle"), threads=1, sequences=4), budgeted=True)
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 0}
    with pytest.raises(openai.BadRequestError, match=r"MiB for log-probabilities.*fewer"):
        client.complete([[5] * 400] * 6, **scoring)
    for _ in range(2):  # A reply that has been sent no longer counts.
        assert len(client.complete([[5] * 400] * 3, **scoring).choices) == 3
    assert client.ask(HELLO, logprobs=True, top_logprobs=20, max_tokens=None, stop=list("aeiou ")).choices


def test_the_request_with_the_most_log_probabilities_gives_way(model):
    scoring = {"logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
    small, large = ([model.generate([5] * count, 9, **scoring)] for count in (40, 80))
    memory = LogprobMemory(100_000)
    with memory.counting(small), memory.counting(large):
        for [generation] in (large, small):
            generation.step()
            memory.enforce()
    assert small[0].error is None and large[0].error.status == 429
