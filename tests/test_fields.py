"""Other servers' fields, and whatever a client resends at every turn."""

import json
import re

import msgspec
import openai
import pytest
from serving import HELLO, QWEN, QWEN_TOKENS, TOOL, client, parrot, serve  # noqa: F401

import moeedge
from moeedge.serve.fields import IGNORED, NEUTRAL_VALUES
from moeedge.serve.requests import replace_lone_surrogates

# ruff: noqa: F811

CHAT = "/v1/chat/completions"


def say(client, **fields):
    return client.ask(extra_body=fields).choices[0].message.content


@pytest.fixture
def thinker():
    return parrot(QWEN, "<think>\nLet me think about rivers.</think>\n\nThe sea.", **QWEN_TOKENS)


def test_sampling_comes_from_the_request_then_the_model_then_openai(serve, made, model):
    served = moeedge.load(made("bundle"), threads=1, sequences=1)
    served.text = msgspec.structs.replace(served.text, sampling={"top_k": 3, "repetition_penalty": 1.5})
    client = serve(served)
    for given, expected in [
        ({}, {"temperature": 1, "top_k": 3, "repetition_penalty": 1.5}),
        ({"temperature": 2, "top_k": -1, "repeat_penalty": 1}, {"temperature": 2}),
        ({"repeat_last_n": 0}, {"temperature": 1, "top_k": 3}),
    ]:
        [choice] = client.json(CHAT, messages=HELLO, max_tokens=20, seed=4, **given)["choices"]
        assert choice["message"]["content"] == model.chat(HELLO, 20, seed=4, **expected).finish().content


def test_llama_cpp_s_fields(client, model):
    usual = say(client)
    assert (
        say(client, **NEUTRAL_VALUES, **dict.fromkeys(IGNORED, 1), repeat_last_n=64, logit_bias=[]) == usual
    )
    assert say(client, repeat_penalty=9) == say(client, repetition_penalty=9) != usual
    assert say(client, logit_bias=[[model.tokenizer.token_to_id("x"), 100]], n_predict=3) == "xxx"
    assert not usual.startswith(say(client, logit_bias=[[next(model.chat(HELLO)).id, False]]))
    assert json.loads(say(client, json_schema={"const": 7})) == 7
    assert json.loads(say(client, response_format={"type": "json_object", "schema": {"const": 8}})) == 8
    assert json.loads(client.complete("a", extra_body={"json_schema": {"const": 9}}).choices[0].text) == 9
    for fields in ({"max_tokens": -1}, {"n_predict": -1}):
        body = client.json("/v1/completions", prompt=[5] * 670, ignore_eos=True, **fields)
        assert body["usage"]["total_tokens"] == model.context_length


def test_timings_add_up_to_the_usage(client):
    answer = client.ask()
    timings = answer.timings
    assert timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"] == answer.usage.total_tokens
    assert list(client.ask(stream=True))[-1].timings["cache_n"] == answer.usage.prompt_tokens - 1
    assert all(chunk.timings for chunk in client.ask(stream=True, extra_body={"timings_per_token": True}))


def test_a_field_that_matters_is_never_dropped(serve, thinker):
    client = serve(thinker)
    for fields, named in [
        ({"mirostat": 2}, "'mirostat'.*set it to 0"),
        ({"grammar": 'root ::= "a"'}, "'grammar'"),
        ({"samplers": ["top_k"]}, "'samplers'"),
        ({"best_of": 3}, "'best_of'"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "'repeat_last_n'"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "disagree"),
        ({"thinking": True, "reasoning": {"enabled": False}}, "disagree"),
        ({"json_schema": {"const": 1}, "response_format": {"type": "json_object", "schema": {}}}, "disagree"),
        ({"reasoning_format": "none"}, "'reasoning_format'"),
        ({"add_generation_prompt": False}, "'add_generation_prompt'"),
        ({"max_tokens": -2}, "max_tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named):
            client.ask(extra_body=fields)


def test_every_spelling_of_reasoning(serve, thinker):
    client = serve(thinker)

    def ask(**fields):
        thinker.scheduler.clear_cache()
        body = client.json(CHAT, **{"messages": HELLO, "temperature": 0, "max_tokens": -1} | fields)
        count = body["usage"]["completion_tokens_details"]["reasoning_tokens"]
        return (
            body["choices"][0]["message"],
            count,
            thinker.tokenizer.decode(thinker.scheduler.backend.prompt),
        )

    message, whole, _ = ask(reasoning_budget=-1, reasoning_format="deepseek", thinking={"type": "adaptive"})
    assert (message["reasoning_content"], message["content"]) == ("Let me think about rivers.", "The sea.")
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        assert ask(**fields)[:2] == ({"role": "assistant", "content": "The sea."}, whole)
    for fields in (
        {"reasoning_budget": 3},
        {"reasoning": {"max_tokens": 3}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
    ):
        assert 3 <= ask(**fields)[1] < 6 < whole
    for fields in (
        {"enable_thinking": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_budget": 0},
    ):
        assert ask(**fields)[2].rstrip().endswith("</think>")
    begun = [*HELLO, {"role": "assistant", "content": "It ends in"}]
    assert ask(messages=begun, continue_final_message=True, add_generation_prompt=False)[2].endswith(
        "It ends in"
    )


def test_what_a_client_resends_never_locks_it_out(serve, thinker):
    cache = {"cache_control": {"type": "ephemeral"}}
    name = "mcp:files/read." + "x" * 80
    calls = [
        {"id": None, "type": None, "index": 0, "function": {"name": name, "arguments": {"as": "object"}}},
        {
            "id": "2",
            "function": {"name": name, "arguments": '{"cut": "half \\ud83c"}', "parsed_arguments": None},
        },
    ]
    parts = [
        {"type": "text", "text": "Look \ud83c"} | cache,
        {"type": "text", "text": None},
        {"type": "image_url"},
    ]
    messages = [
        {"role": "user", "content": parts, "name": None, "timestamp": 5},
        {"role": "assistant", "tool_calls": calls, "refusal": None, "annotations": [], "audio": None},
        {"role": "tool", "tool_call_id": None},
        {"role": "tool", "tool_call_id": "2", "content": "Deep \udf0a 🌊"} | cache,
        {"role": "assistant", "content": None, "function_call": {"name": "old", "arguments": "{"}},
        {"role": "function", "name": "old", "content": "Old result."},
        {"role": "assistant", "content": None, "audio": {"id": "1", "transcript": "Spoken."}},
        {"role": "assistant", "audio": {"id": "2"}, "tool_calls": None},
        *HELLO,
    ]
    tools = [
        TOOL | cache,
        {"type": "function", "function": {"name": name, "strict": None, "parameters": None} | cache},
    ]
    serve(thinker).json(CHAT, messages=messages, tools=tools, max_tokens=1)
    prompt = thinker.tokenizer.decode(thinker.scheduler.backend.prompt)
    shown = [
        "Look \ufffd",
        "image_url left out",
        '{"as": "object"}',
        "half \ufffd",
        "Deep \ufffd 🌊",
        '"old"',
    ]
    assert re.search(
        ".*".join(map(re.escape, [*shown, "Old result.", "Spoken.", "audio left out"])), prompt, re.S
    )
    assert prompt.count(name) == 3 and "cache_control" not in prompt


@pytest.mark.parametrize(
    "text", ["🌊", "\ud83c", "\udf0a\ud83c", "\ud83c🌊", "\\ud83c", "\\\ud83c", "\\ud83c\udf0a"], ids=ascii
)
def test_only_lone_surrogates_are_replaced(text):
    repaired = msgspec.json.decode(replace_lone_surrogates(json.dumps(text).encode()))
    assert repaired == re.sub("[\ud800-\udfff]", "\ufffd", text)
