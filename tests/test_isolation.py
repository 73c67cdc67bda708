"""One request cannot end, stall or starve another, and nothing in a request is dropped without a word."""

import json
import re
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
from serving import ENDLESS, GRANITE, HELLO, TOOL, client, parrot, serve  # noqa: F401
from stand_ins import Scripted
from test_expert_cache import squeeze  # noqa: F401

import moeedge
from moeedge import MoeEdgeError
from moeedge.chat import schema as limits
from moeedge.runtime.streaming import StopStrings
from moeedge.serve import connection

# ruff: noqa: F811


def chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "boolean"}}, "$ref": "#/$defs/d0"}


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "boolean"} for n in range(count)}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (chain(3000), r"\$refs"),
        (optional(500), "properties in one object"),
        ({"const": "x" * 100_000}, "characters in one string"),
        ({"enum": list(range(30_000))}, "values"),
        ({"type": "integer", "multipleOf": 999_983}, "multipleOf"),
        (json.loads('{"items": ' * 100 + "{}" + "}" * 100), "nesting"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_schema_past_a_limit_never_reaches_llguidance(client, model, monkeypatch, schema, named):
    monkeypatch.setattr("llguidance.LLMatcher", None)
    with pytest.raises(openai.BadRequestError, match=named):
        client.ask(response_format=as_format(schema))
    with pytest.raises(MoeEdgeError, match=named):
        model.generate("a", json_schema=schema)


@pytest.mark.parametrize(
    "schema",
    [
        chain(limits.MAX_REFERENCE_LEVELS // 3 - 1),
        optional(limits.MAX_PROPERTIES) | {"additionalProperties": False},
    ],
    ids=["chain", "properties"],
)
def test_a_schema_at_a_limit_works(client, schema):
    for seed in range(8):
        answer = client.ask(
            response_format=as_format(schema), temperature=2, seed=seed, max_tokens=600
        ).choices[0]
        assert answer.finish_reason == "length" or json.loads(answer.message.content) is not None


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize("error", [ValueError("secret"), Panic("secret")], ids=repr)
def test_whatever_one_answer_raises_the_others_go_on(client, monkeypatch, capsys, error):
    add = StopStrings.add

    def faulty(self, text):
        if self._stops:
            raise error
        return add(self, text)

    monkeypatch.setattr(StopStrings, "add", faulty)
    stream = client.ask(stream=True, **ENDLESS)
    with pytest.raises(openai.InternalServerError, match=type(error).__name__):
        client.ask(stop="never")
    assert list(stream)[-1].choices[0].finish_reason == "length" and client.raw("/health")[0] == 200
    log = capsys.readouterr().err
    assert type(error).__name__ in log and "secret" not in log


def test_a_model_that_cannot_answer_says_so_until_it_can(serve, copied, squeeze, capsys):
    path = (bundle := copied("bundle")) / "weights/layer-001.bin"
    squeeze(0)
    client, whole = serve(moeedge.load(bundle, sequences=2)), path.read_bytes()
    path.write_bytes(bytes(len(whole)))
    with pytest.raises(openai.InternalServerError, match="layer-001"):
        client.ask()
    assert client.raw("/health")[0] == 503 and "layer-001" in capsys.readouterr().err
    path.write_bytes(whole)
    assert client.ask().choices and client.raw("/health")[0] == 200


def test_clients_that_stop_reading_or_never_ask_are_dropped(serve, made, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0.5)
    made_connection, open_now = connection.Connection.connection_made, []

    def with_small_buffer(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        open_now.append(self)
        made_connection(self, transport)

    monkeypatch.setattr(connection.Connection, "connection_made", with_small_buffer)
    client = serve(moeedge.load(made("bundle"), threads=1, sequences=1), queue=1)
    body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 600, "ignore_eos": True, "logprobs": 20})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    sockets = [socket.socket() for _ in range(3)]
    for each, sent in zip(sockets, (request, request, "POST /v1/comp"), strict=True):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        each.connect(("127.0.0.1", client.base_url.port))
        each.sendall(sent.encode())
    deadline = time.monotonic() + 20
    while len(open_now) < 3 or not all(each.transport.is_closing() for each in open_now):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    client.wait_for("running_requests", 0)
    assert client.ask().choices
    for each in sockets:
        each.close()


def test_the_least_memory_that_serve_asks_for_holds_under_the_costliest_requests(made):
    bundle = made("bundle")
    words = [sys.executable, "-m", "moeedge", "serve", bundle, "--context", "512", "--port", "0", "--memory"]
    [least] = re.findall(
        r"needs --memory (\d+)MiB", subprocess.run([*words, "9MiB"], capture_output=True, text=True).stderr
    )
    measure = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/memory_cap.py"))["measure"]
    for name, statuses, peak in measure(str(bundle), ["--context", "512", "--memory", f"{least}MiB"]):
        assert peak <= int(least) << 20 and set(statuses) <= {200, 400, 429}, name


# Like Granite 3.0's, it passes over any role that it does not name.
CHOOSY = GRANITE.replace(
    "{% for message in messages %}",
    "{% for message in messages if message.role in ['user', 'assistant', 'tool_response'] %}",
)


def test_every_message_reaches_the_prompt(serve):
    client = serve(model := parrot(CHOOSY, "Fine.", special=["<|tool_call|>"]))
    call = {"id": "1", "type": "function", "function": {"name": "measure", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "I will look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Seven metres."},
    ]
    client.ask(messages, tools=[TOOL], max_tokens=1)
    prompt = model.tokenizer.decode(model.scheduler.backend.prompt)
    assert all(each["content"] in prompt for each in messages)
    assert "tool_response\nSeven" in prompt and '{"name": "measure", "arguments": {}}' in prompt
    assert model.tokenizer.decode(model.chat(messages, tools=[TOOL]).tokens) == prompt
    model.scheduler.clear_cache()
    client.ask([{"role": "narrator", "content": "Later."}, *HELLO], max_tokens=1)
    assert "user\nLater." in model.tokenizer.decode(model.scheduler.backend.prompt)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"response_format": as_format({}) | {"type": "json_object"}}, "json_schema"),
        ({"extra_body": {"chat_template_kwargs": {"add_generation_prompt": False}}}, "add_generation_prompt"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {
                            "name": "a",
                            "parameters": optional(1) | {"multipleOf": 999_983},
                            "strict": True,
                        },
                    }
                ]
            },
            "multipleOf",
        ),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_field_that_would_be_ignored_is_refused(serve, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        serve(parrot(GRANITE, "Fine.", special=["<|tool_call|>"])).ask(**fields)


def test_a_long_chain_of_refs_is_refused_only_in_a_strict_tool(serve, monkeypatch):
    # The schema is also in the prompt, whose length is checked first.
    monkeypatch.setattr(Scripted, "context", 1 << 20)
    client = serve(parrot(GRANITE, "Fine.", special=["<|tool_call|>"]))
    function = {"name": "a", "parameters": chain(3000)}
    with pytest.raises(openai.BadRequestError, match="refs"):
        client.ask(tools=[{"type": "function", "function": function | {"strict": True}}])
    answer = client.ask(tools=[{"type": "function", "function": function}])
    assert answer.choices[0].message.content == "Fine."
