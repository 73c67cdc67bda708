"""Each format's answers are the same from Python, from `run`, and from every chat route, streamed or not."""

# ruff: noqa: F811

import json
import re
from pathlib import Path

import pytest
from api_clients import anthropic_client
from chat_formats import FORMATS, QUESTION, TOOLS, parts, voices
from serving import serve  # noqa: F401

import moeedge
from moeedge import loading

FUNCTIONS = [each["function"] for each in TOOLS]
THINK = {"reasoning_effort": "high"}


def found(content, reasoning, calls):
    named = {"content": content, "reasoning": reasoning, "calls": calls}
    return {key: value for key, value in named.items() if value}


def through_chat(client, streamed):
    request = {"model": "tiny", "messages": QUESTION, "tools": TOOLS, "temperature": 0} | THINK
    if streamed:
        with client.chat.completions.stream(**request) as stream:
            message = stream.get_final_completion().choices[0].message
    else:
        message = client.chat.completions.create(**request).choices[0].message
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls or []]
    return found(message.content, getattr(message, "reasoning_content", None), calls)


def through_responses(client, streamed):
    tools = [{"type": "function", **each} for each in FUNCTIONS]
    request = {"model": "tiny", "input": QUESTION, "tools": tools, "temperature": 0}
    request["reasoning"] = {"effort": "high"}
    if streamed:
        with client.responses.stream(**request) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert (
            "".join(x.delta for x in events if x.type == "response.output_text.delta") == response.output_text
        )
    else:
        response = client.responses.create(**request)
    reasoning = [part.text for item in response.output if item.type == "reasoning" for part in item.content]
    calls = [(x.name, json.loads(x.arguments)) for x in response.output if x.type == "function_call"]
    return found(response.output_text, "".join(reasoning), calls)


def through_messages(client, streamed):
    tools = [
        {"name": x["name"], "description": "A tool.", "input_schema": x["parameters"]} for x in FUNCTIONS
    ]
    request = {"model": "tiny", "messages": QUESTION, "tools": tools, "max_tokens": 2000}
    request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}, "extra_body": {"temperature": 0}}
    if streamed:
        with client.messages.stream(**request) as stream:
            blocks = stream.get_final_message().content
    else:
        blocks = client.messages.create(**request).content
    content = "".join(block.text for block in blocks if block.type == "text")
    reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
    return found(content, reasoning, [(x.name, x.input) for x in blocks if x.type == "tool_use"])


@voices()
def test_python_and_every_route_agree(voice, serve, monkeypatch):
    monkeypatch.setattr("moeedge.serve.worker._GATHER_SECONDS", 0)  # So each token is sent on its own.
    model = voice.new_model()
    client = serve(model)
    routes = [
        (through_chat, client),
        (through_responses, client),
        (through_messages, anthropic_client(client)),
    ]
    for example in voice.format.examples():
        text = voice.format.write(**example)
        assert parts(voice.say(text, tools=TOOLS, **THINK)) == example
        for ask, own_client in routes:
            for streamed in (False, True):
                voice.rehearse(text, model=model, tools=TOOLS, **THINK)
                assert ask(own_client, streamed) == example


@voices()
def test_run_prints_the_same(voice, command, monkeypatch):
    monkeypatch.setattr(loading, "load_reserving", lambda *_, **__: voice.model)
    monkeypatch.setattr("moeedge.cli.piped.read_piped_text", str)
    monkeypatch.setattr(voice.model.scheduler.backend, "bytes_per_token", lambda position: 1)
    Path("tools.json").write_text(json.dumps(TOOLS))
    words = "run", ".", "-p", QUESTION[0]["content"], "--tools", "tools.json", "--think"
    for example in voice.format.examples():
        voice.rehearse(voice.format.write(**example), tools=TOOLS, thinking=True)
        result = json.loads(command(*words, "--json").out)
        calls = [(call["name"], call["arguments"]) for call in result["tool_calls"]]
        assert found(result["text"], result["reasoning"], calls) == example

        voice.model.scheduler.clear_cache()
        printed = command(*words)
        assert printed.out.startswith(example["content"] + "\n")
        lines = map(json.loads, printed.out.removeprefix(example["content"] + "\n").splitlines())
        assert [(call["name"], call["arguments"]) for call in lines] == calls
        reasoning = printed.err.partition("Thinking...\n")[2].partition("\n...done thinking.")[0]
        assert reasoning == example.get("reasoning", "")


@pytest.mark.parametrize(
    ("named", "answer", "printed"),
    [
        ("token.reasoning", {"reasoning": "Hm.", "content": "No."}, "Hm.No."),
        ("tools=", {"calls": [("get_weather", {"city": "Oslo"})]}, "Sunny in Oslo"),
        ("json_schema=", {"content": '{"name": "Oslo", "country": "Norway"}'}, "Norway"),
    ],
)
def test_the_examples_in_the_docs_run(monkeypatch, capsys, named, answer, printed):
    page = (Path(__file__).parents[1] / "docs" / "chat.md").read_text(encoding="utf-8")
    [example] = [each for each in re.findall(r"```python\n(.*?)```", page, re.S) if named in each]
    voice = FORMATS["qwen3"].voice()
    voice.rehearse(voice.format.write(**answer))
    monkeypatch.setattr(moeedge, "load", lambda path: voice.model)
    exec(example, {"__name__": "example"})
    assert printed in capsys.readouterr().out
