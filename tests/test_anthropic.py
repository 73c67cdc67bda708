"""/v1/messages and its count_tokens, through Anthropic's client."""

# ruff: noqa: F811

import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from api_clients import (
    CALLING,
    EVERYTHING,
    THOUGHT,
    anthropic_client,
    fail_after,
    forget_warnings,
    last_prompt,
    read_events,
    say_next,
    thinker,
    validated,
    without_ids,
)
from pydantic import TypeAdapter
from serving import HELLO, TOOL, Place, client, serve  # noqa: F401

from moeedge.serve import anthropic as route

BODY, ERROR, EVENT = map(TypeAdapter, (Message, ErrorResponse, RawMessageStreamEvent))
MEASURE = {"name": "measure", "input_schema": Place.model_json_schema()}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ADAPTIVE = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PING = 'event: ping\ndata: {"type":"ping"}\n\n'  # The SDK skips these, so it has no type for them.


def post(client, path="/v1/messages?beta=true", **fields):
    body = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": 400} | fields
    return client.raw(path, json.dumps(body))


def ask(client, **fields):
    """Returns the message, once the count of its prompt's tokens has proved to be right."""
    status, text = post(client, **fields)
    assert status == 200, text
    message = validated(BODY, text)
    count = message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]
    assert json.loads(post(client, "/v1/messages/count_tokens", **fields)[1]) == {"input_tokens": count}
    return message


def both_ways(client, messages=HELLO, max_tokens=400, **fields):
    """Returns the message, once its stream has proved to be valid and to say the same."""
    fields |= {"messages": messages, "max_tokens": max_tokens}
    whole = ask(client, **fields)
    events = read_events(post(client, stream=True, **fields)[1].replace(PING, ""), EVENT)
    order = " ".join(event["type"].replace("content_block_", "") for event in events)
    assert re.fullmatch("message_start (start (delta )+stop )*message_delta message_stop", order)
    with anthropic_client(client).messages.stream(
        model="tiny", messages=messages, max_tokens=max_tokens, extra_body=fields | {"temperature": 0}
    ) as stream:
        streamed = stream.get_final_message()
    content = [block.model_dump(exclude_none=True) for block in streamed.content]
    assert without_ids(content) == without_ids(whole["content"])
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole["stop_reason"], whole["stop_sequence"])
    assert streamed.usage.output_tokens == whole["usage"]["output_tokens"]
    return whole


def text_of(message):
    [block] = message["content"]
    return block["text"]


def test_a_real_forward_pass_says_what_python_says(client, model):
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = model.chat(turns, 20).finish().content
    message = both_ways(client, system="Be brief.", max_tokens=20)
    assert (text_of(message), message["stop_reason"]) == (expected, "max_tokens")
    assert text_of(ask(client, system="Be brief.", max_tokens=20, temperature=1, top_k=1)) == expected


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_text_and_calls_are_python_s_and_go_back_in(serve, display):
    client, python = serve(model := thinker(EVERYTHING)), thinker(EVERYTHING)
    expected = python.chat(HELLO, tools=[TOOL]).finish()
    fields = {"tools": [MEASURE], "thinking": ADAPTIVE | {"display": display}}
    message = both_ways(client, **fields)
    thinking, text, *calls = message["content"]
    assert (
        thinking["thinking"] == ("" if display == "omitted" else expected.reasoning) and thinking["signature"]
    )
    assert (text["text"], message["stop_reason"]) == (expected.content, "tool_use")
    assert [(x["name"], x["input"]) for x in calls] == [x[1:] for x in expected.tool_calls]
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": expected.reasoning_tokens}

    results = [
        {"type": "tool_result", "tool_use_id": calls[0]["id"], "content": [{"type": "text", "text": "7"}]},
        {"type": "tool_result", "tool_use_id": calls[1]["id"], "content": "Dry.", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    turns = [
        *HELLO,
        {"role": "assistant", "content": message["content"]},
        {"role": "user", "content": results},
    ]
    ask(client, messages=turns, max_tokens=1, **fields)
    told = [{"role": "tool", "content": x} for x in ("7", "The tool failed:\nDry.")]
    python.chat(
        [*HELLO, expected.message, *told, {"role": "user", "content": "Go on."}], 1, tools=[TOOL]
    ).finish()
    assert last_prompt(model) == last_prompt(python) and "Hm, 河." in last_prompt(model)


def test_thinking_is_off_unless_it_is_asked_for(serve):
    client = serve(model := thinker(f"{THOUGHT}Yes."))
    effort = {"output_config": {"effort": "low"}}
    switch = {"chat_template_kwargs": {"enable_thinking": True}}
    for fields, is_on in [
        ({}, False),
        ({"thinking": ADAPTIVE}, True),
        ({"thinking": {"type": "disabled"}} | effort, False),
        (effort, True),
        (switch, True),
    ]:
        model.scheduler.clear_cache()
        ask(client, max_tokens=1, **fields)
        assert last_prompt(model).endswith("</think>\n\n") != is_on
    say_next(model, f"<think>{'x' * 99}")
    message = ask(client, thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=30)
    assert message["content"][0]["thinking"] == "x" * 5


def test_stop_sequences_prefills_and_the_end_of_the_context(serve):
    client = serve(model := thinker("It ends at sea. So."))
    message = both_ways(client, stop_sequences=["never", " sea"])
    assert (text_of(message), message["stop_reason"], message["stop_sequence"]) == (
        "It ends at",
        "stop_sequence",
        " sea",
    )
    message = both_ways(client, messages=[*HELLO, {"role": "assistant", "content": "Well:"}])
    assert last_prompt(model).endswith("Well:")
    assert (text_of(message), message["stop_reason"]) == ("It ends at sea. So.", "end_turn")
    assert both_ways(client, max_tokens=0)["content"] == []
    model.scheduler.backend.context = len(model.scheduler.backend.prompt) - 2
    model.scheduler.clear_cache()
    assert ask(client)["stop_reason"] == "model_context_window_exceeded"


def test_the_choice_of_tool_and_a_schema(serve):
    client = serve(model := thinker(f"{CALLING}\n{CALLING}"))
    for choice in ({"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "measure"}):
        one = ask(client, tools=[MEASURE], tool_choice=choice | {"disable_parallel_tool_use": True})
        assert [block["name"] for block in one["content"]] == ["measure"]
    say_next(model, "No.")
    forced = ask(client, tools=[MEASURE], tool_choice={"type": "any"}, max_tokens=3)
    assert "No" not in json.dumps(forced["content"])
    assert text_of(ask(client, tools=[MEASURE], tool_choice={"type": "none"})) == "No."
    assert "measure" not in last_prompt(model)
    shape = {"type": "json_schema", "schema": {"const": 7}}
    assert json.loads(text_of(ask(client, output_config={"format": shape}))) == 7
    say_next(model, '{"wet": true, "depth": 7}')
    parsed = anthropic_client(client).messages.parse(
        model="tiny", messages=HELLO, max_tokens=99, output_format=Place, extra_body={"temperature": 0}
    )
    assert parsed.parsed_output == Place(wet=True, depth=7)


def test_a_changing_billing_header_keeps_the_cache(serve):
    client = serve(model := thinker("Yes."))
    header = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={};"
    ask(client, system=[{"type": "text", "text": x} for x in (header.format("aaaaa"), "Be brief.")])
    assert "Be brief." in last_prompt(model) and "billing" not in last_prompt(model)
    for system in (f"{header.format('bbbbb')}\nBe brief.", f"{header.format('ccccc')}Be brief."):
        usage = ask(client, system=system)["usage"]
        assert (usage["input_tokens"], usage["cache_read_input_tokens"] > 10) == (1, True)


def test_what_an_agent_always_resends_is_taken_and_logged_once(serve, caplog):
    forget_warnings()
    client = serve(model := thinker("Yes."))
    cached = {"cache_control": {"type": "ephemeral"}}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Willows."}}
    found = {
        "type": "search_result",
        "source": "a",
        "title": "b",
        "content": [{"type": "text", "text": "Herons."}],
    }
    added = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": MEASURE | {"name": "late"}},
    }
    answered = [
        {"type": "redacted_thinking", "data": "EmwK"},
        {"type": "thinking", "thinking": "Foreign.", "signature": "EqQB"},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}},
        {"type": "text", "text": "Sure.", "citations": None},
        {"type": "tool_use", "id": "2", "name": "read", "input": {}},
    ]
    reference = {"type": "tool_reference", "tool_name": "measure"}
    messages = [
        {"role": "user", "content": [IMAGE, notes, {"type": "new_kind"}]},
        {"role": "system", "content": [{"type": "text", "text": "It is Monday."} | cached, added]},
        {"role": "assistant", "content": answered},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "2", "content": [found, reference]}, IMAGE],
        },
    ]
    fields = cached | {
        "tools": [SEARCH, MEASURE | cached | {"defer_loading": True, "input_examples": [{"depth": 33}]}],
        "metadata": {"user_id": "1"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "output_config": {"task_budget": {"total": 1}},
    }
    assert text_of(both_ways(client, messages=messages, **fields)) == "Yes."
    prompt = last_prompt(model)
    kept = "Notes\nWillows.", "Monday", '"late"', "Foreign.", "Sure.", "Herons.", "measure is available", "33"
    assert [x for x in kept if x not in prompt] == [] and prompt.count("image left out") == 2
    assert "web_search" not in prompt and "ephemeral" not in prompt
    for name in ("web_search_20250305", "server_tool_use", "output_config.task_budget", "another server"):
        assert caplog.text.count(f"'{name}'") == 1


def test_a_long_prompt_is_counted_and_refused_in_anthropic_s_words(serve, monkeypatch):
    client = anthropic_client(serve(thinker("Yes.")))
    fields = {"model": "tiny", "messages": [{"role": "user", "content": "河 " * 5000}]}
    count = client.messages.count_tokens(**fields).input_tokens
    assert count > 5000
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 3999 maximum"):
        client.messages.create(max_tokens=1, **fields)
    monkeypatch.setattr(route, "MOST_EXCESS_TOKENS", 100)
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 4100 tokens.*Counting stopped"):
        client.messages.count_tokens(**fields)


REFUSED = [
    ({"model": "other"}, 404, "not_found_error", "--name"),
    ({"messages": []}, 400, "invalid_request_error", "messages"),
    ({"thread": {"id": "1"}}, 400, "invalid_request_error", "'thread'"),
    ({"thinking": {"type": "maybe"}}, 400, "invalid_request_error", "`thinking`"),
    ({"tools": [{"name": "f"}]}, 400, "invalid_request_error", "`input_schema`"),
    ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, 400, "invalid_request_error", "hosted"),
    (
        {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
        400,
        "invalid_request_error",
        "hosted",
    ),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "invalid_request_error", "only text"),
    (
        {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
        400,
        "invalid_request_error",
        "`tool_use_id`",
    ),
]


def test_errors_have_anthropic_s_shape(serve):
    client = serve(thinker("Yes."))
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        for fields, status, kind, words in REFUSED:
            answered, text = post(client, path, **fields)
            error = validated(ERROR, text)["error"]
            assert (answered, error["type"]) == (status, kind) and words in error["message"]
    guarded = serve(thinker("Yes."), key="secret")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client(guarded, "wrong").messages.count_tokens(model="tiny", messages=HELLO)
    assert validated(ERROR, refusal.value.response.text)["error"]["type"] == "authentication_error"
    assert (
        anthropic_client(guarded, "secret").messages.count_tokens(model="tiny", messages=HELLO).input_tokens
    )


def test_a_failure_ends_the_stream_with_an_error_event(serve):
    client = anthropic_client(serve(model := thinker("The river rises in the hills.")))
    may_fail = fail_after(model, 3)
    with pytest.raises(anthropic.APIStatusError, match="The device is lost") as failure:
        for _ in client.messages.create(
            model="tiny", messages=HELLO, max_tokens=99, stream=True, extra_body={"temperature": 0}
        ):
            may_fail.set()
    assert validated(ERROR, json.dumps(failure.value.body))["error"]["type"] == "api_error"
