"""The server on loopback, through the official client."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pydantic
import pytest
import tiny
import torch
from serving import CALL, CALLERS, ENDLESS, HELLO, TOOL, Client, Place, client, parrot, serve  # noqa: F401

import moeedge
from moeedge.serve.body import MAX_BODY_BYTES

# ruff: noqa: F811


def test_chat_and_completions_say_what_python_says(client, model):
    expected = list(model.chat(HELLO, 20))
    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    answer, chunks = client.ask(parts), list(client.ask(stream=True, stream_options={"include_usage": True}))
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert answer.choices[0].message.content == streamed == "".join(token.text for token in expected)
    assert answer.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert answer.usage.completion_tokens == chunks[-1].usage.completion_tokens == 20
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1

    text = "".join(token.text for token in model.generate("The river", 16))
    for prompt in ("The river", ["The river"], model.encode("The river")):
        assert client.completions.create(model="tiny", prompt=prompt, temperature=0).choices[0].text == text
    chunks = client.completions.create(model="TINY", prompt="The river", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert client.raw("/health") == (200, '{"status":"ok"}')


def test_the_sample_runs(client):
    sample = Path(__file__).parents[1] / "samples" / "openai_client.py"
    subprocess.run([sys.executable, sample, str(client.base_url)], check=True)
    assert client.metric("generated_tokens_total") > 0


def test_stops_seeds_and_biases(client, model):
    whole = client.ask().choices[0].message.content
    stopped = client.ask(stop=[whole[6:9]]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole[: whole.index(whole[6:9])], "stop")
    first, again, other = (client.ask(temperature=1, seed=x).choices[0].message.content for x in (-1, -1, 2))
    assert first == again != other
    bias = {str(model.tokenizer.token_to_id(letter)): 100 for letter in "xy"}
    assert re.fullmatch("[xy]{20}", client.ask(logit_bias=bias).choices[0].message.content)
    assert 7 <= client.ask(logit_bias=bias, frequency_penalty=2).choices[0].message.content.count("x") <= 13


def test_log_probabilities_are_the_model_s(client, model):
    ids = [token.id for token in model.generate([5, 6], 4)]
    expected = torch.tensor(model.logits([5, 6, *ids])[1:-1]).log_softmax(1).max(1).values
    given = client.completions.create(model="tiny", prompt=[5, 6], max_tokens=4, temperature=0, logprobs=2)
    np.testing.assert_allclose(given.choices[0].logprobs.token_logprobs, expected, atol=1e-5)
    entries = client.ask(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    chunks = client.ask(logprobs=True, top_logprobs=3, stream=True)
    assert [x.model_dump() for c in chunks for x in c.choices[0].logprobs.content] == [
        x.model_dump() for x in entries
    ]
    assert len(entries) == 20 and all(
        x.logprob == x.top_logprobs[0].logprob > x.top_logprobs[2].logprob for x in entries
    )


class Survey(pydantic.BaseModel):
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)


@pytest.mark.parametrize("seed", range(3))
def test_even_random_weights_follow_a_schema(client, seed):
    answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Survey, seed=seed)
    assert answer.choices[0].message.parsed.places


@pytest.mark.parametrize("name", CALLERS)
def test_tool_calls_come_out_and_go_back_in(serve, name):
    template, script, tokens = CALLERS[name]
    client = serve(model := parrot(template, script, **tokens))
    choice = client.ask(tools=[TOOL], max_tokens=400).choices[0]
    made = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert made == [("measure", {"wet": True, "depth": 7})] * 2
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert getattr(choice.message, "reasoning_content", None) == (None if name == "granite" else "Hm.")

    model.scheduler.clear_cache()
    deltas = [chunk.choices[0].delta for chunk in client.ask(tools=[TOOL], max_tokens=400, stream=True)]
    assert [call.index for delta in deltas for call in delta.tool_calls or []] == [0, 1]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Deep <|done|>"}
    model.scheduler.clear_cache()
    client.ask([*HELLO, choice.message, result], tools=[TOOL], max_tokens=1)
    prompt = model.scheduler.backend.prompt
    assert model.tokenizer.decode(prompt).count(CALL) == 2 and prompt.count(model.text.stop_tokens[0]) == 3


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Survey"}}], ids=str
)
def test_a_call_can_be_required_of_a_model_that_would_rather_chat(serve, name, choice):
    template, _, tokens = CALLERS[name]
    client = serve(parrot(template, "No.", **tokens))
    answer = client.gather(
        tools=[openai.pydantic_function_tool(Survey)], tool_choice=choice, parallel_tool_calls=False
    )
    [call] = answer.choices[0].message.tool_calls
    assert call.function.parsed_arguments.places


@pytest.mark.parametrize(
    ("hint", "script", "special"),
    [
        ("</think>", "<think>\nHm.</think>\n\nUse <think>.", []),
        ("</think> </response>", "<think>Hm.</think><response>Use <think>.</response>", []),
        ("Here is my response:", "Here is my thought process:\nHm.Here is my response: Use <think>.", []),
        (
            "<|channel|> <|message|>",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Use <think>.",
            ["<|channel|>", "<|message|>", "<|start|>"],
        ),
    ],
)
def test_reasoning_is_set_apart_however_the_tokens_fall(serve, monkeypatch, hint, script, special):
    monkeypatch.setattr("moeedge.serve.worker._GATHER_SECONDS", 0)
    client = serve(parrot(f"{{# {hint} #}}{tiny.TEMPLATE}", script, special=special))
    message = client.gather().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Use <think>.")


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"n": 129}, 400, "'n'"),
        ({"audio": {"voice": "alloy"}}, 400, "'audio'"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_p": 7}, 400, "top_p"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"tools": [TOOL]}, 400, "'tools'"),
        ({"model": "gpt-4"}, 404, "tiny"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "a " * 10**6}]}, 400, "context_length_exceeded"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, 400, "schema"),
        (b'{"messages": [', 400, "invalid_json"),
        (b"\xff", 400, "invalid_json"),
        (b'{"a":' * 10**5, 400, "invalid_json"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_request_is_told_why(client, fields, status, named):
    body = fields if isinstance(fields, bytes) else json.dumps({"messages": HELLO} | fields)
    given, text = client.raw("/v1/chat/completions", body)
    assert (
        given == status
        and named in text
        and set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
    )


def test_a_body_may_have_a_bom_and_may_not_be_huge(client):
    assert (
        client.raw("/v1/completions", '{"prompt": "a", "n": 1, "stop": null}'.encode("utf-8-sig"))[0] == 200
    )
    assert client.raw("/v1/completions", b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    assert client.raw("/v1/completions", iter([b" " * (MAX_BODY_BYTES + 1)]))[0] == 413
    assert client.raw("/chat/completions", b"{}")[0] == 404


def test_pages_and_strangers_are_kept_out(serve, client, made, command):
    assert client.raw("/v1/completions", '{"prompt": "a"}', Origin="https://example.org")[0] == 403
    assert client.raw("/v1/models", Host="example.org:8000")[0] == 403
    assert (
        client.raw("/v1/models", Host="[::1]:8000")[0] == client.raw("/v1/models", Host="LOCALHOST")[0] == 200
    )
    locked = serve(moeedge.load(made("bundle"), sequences=1), key="sesame")
    assert locked.ask().choices and [locked.raw(path)[0] for path in ("/health", "/metrics")] == [200, 401]
    with pytest.raises(openai.AuthenticationError):
        locked.with_options(api_key="guess").models.list()
    assert "needs an API key" in command("serve", made("bundle"), "--host", "0.0.0.0", status=1).err


def test_a_full_queue_refuses_and_a_dropped_client_frees_its_slot(serve, made, monkeypatch):
    model, may_step = moeedge.load(made("bundle"), threads=1, sequences=1), threading.Semaphore(2)
    step = model.scheduler.step
    monkeypatch.setattr(
        model.scheduler, "step", lambda routes: (may_step.acquire(timeout=20), step(routes))[1]
    )
    client = serve(model, queue=1)
    first = client.ask(stream=True, **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(client.ask, max_tokens=3)
        client.wait_for("queue_depth", 1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.ask()
        first.close()
        client.wait_for("queue_depth", 0)
        may_step.release(1000)
        assert second.result().usage.completion_tokens == 3
    assert client.metric("generated_tokens_total") == 5


def test_many_requests_with_disconnects_get_their_own_text(client, model):
    def ask(number):
        messages = [{"role": "user", "content": f"{number} " * (1 + number % 40)}]
        if number % 4 == 3:
            return client.ask(messages, stream=True, **ENDLESS).close() or True
        text = client.ask(messages).choices[0].message.content
        return text == "".join(token.text for token in model.chat(messages, 20))

    with ThreadPoolExecutor(9) as pool:
        assert all(pool.map(ask, range(80)))
    client.wait_for("running_requests", 0)
    assert client.metric("expert_tokens_total") == client.metric("generated_tokens_total") * 2 * 3
    assert client.metric("time_to_first_token_seconds_count") == 80


def test_the_command_logs_no_prompt_and_stops_cleanly(made):
    words = [
        sys.executable,
        "-m",
        "moeedge",
        "serve",
        made("fp32"),
        "--port",
        "0",
        "--name",
        "tiny",
        "--json",
    ]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **options) as server:
        client = Client(base_url=json.loads(server.stdout.readline())["url"], api_key="none")
        stream = client.ask(stream=True, **ENDLESS)
        server.send_signal(signal.SIGINT)
        with contextlib.suppress(openai.APIError):
            list(stream)
        said = "".join(server.communicate(timeout=30))
    assert server.returncode == 0 and "take turns" in said and "Traceback" not in said and "Where" not in said


def test_a_stream_is_kept_alive_while_its_prompt_waits(serve, made, monkeypatch):
    monkeypatch.setattr("moeedge.serve.app._KEEP_ALIVE_SECONDS", 0.01)
    model, may_step = moeedge.load(made("bundle"), threads=1, sequences=1), threading.Event()
    step = model.scheduler.step
    monkeypatch.setattr(model.scheduler, "step", lambda routes: (may_step.wait(20), step(routes))[1])
    client = serve(model)
    with client.chat.completions.with_streaming_response.create(
        model="tiny", messages=HELLO, max_tokens=3, temperature=0, stream=True
    ) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        may_step.set()
        assert "data: [DONE]" in list(lines)
    assert client.metric("time_to_first_token_seconds_count") == 1
