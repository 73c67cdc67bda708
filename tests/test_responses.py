"""/v1/responses, through the official client."""

# ruff: noqa: F811

import json

import openai
import pytest
from api_clients import (
    CALLING,
    EVERYTHING,
    THOUGHT,
    fail_after,
    forget_warnings,
    last_prompt,
    read_events,
    say_next,
    thinker,
    validated,
    without_ids,
)
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serving import HELLO, TOOL, Place, client, serve  # noqa: F401

BODY, EVENT = TypeAdapter(Response), TypeAdapter(ResponseStreamEvent)
MEASURE = {"type": "function", **TOOL["function"]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
}
RIVERS = {"type": "namespace", "name": "rivers", "description": "Of rivers.", "tools": [MEASURE]}


def post(client, **fields):
    body = {"model": "tiny", "input": HELLO, "temperature": 0, "max_output_tokens": 400} | fields
    return client.raw("/v1/responses", json.dumps(body))


def ask(client, **fields):
    status, text = post(client, **fields)
    assert status == 200, text
    return validated(BODY, text)


def both_ways(client, **fields):
    """Returns the response, once its stream has proved to be valid and to say the same."""
    whole = ask(client, **fields)
    events = read_events(post(client, stream=True, **fields)[1], EVENT)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [events[n]["type"] for n in (0, 1, -1)] == [
        "response.created",
        "response.in_progress",
        f"response.{whole['status']}",
    ]
    streamed = events[-1]["response"]
    assert without_ids(streamed | {"usage": None}) == without_ids(whole | {"usage": None})
    assert streamed["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for index, item in enumerate(streamed["output"]):
        added, *inner, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], done["item"]) == ("response.output_item.added", item)
        assert {event["item_id"] for event in inner} == {added["item"]["id"]} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in inner) == text
    return whole


def test_a_real_forward_pass_says_what_python_says(client, model):
    expected = model.chat([{"role": "system", "content": "Be brief."}, *HELLO], 20).finish()
    response = both_ways(client, input=HELLO[0]["content"], instructions="Be brief.", max_output_tokens=20)
    [message] = response["output"]
    assert message["content"][0]["text"] == expected.content
    assert response["status"] == message["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    usage = ask(client, instructions="Be brief.", max_output_tokens=20)["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (expected.prompt_tokens, 20)
    assert usage["input_tokens_details"]["cached_tokens"] == expected.prompt_tokens - 1


@pytest.mark.parametrize("summary", [None, "auto"])
def test_reasoning_text_and_calls_are_python_s(serve, summary):
    expected = thinker(EVERYTHING).chat(HELLO, tools=[TOOL]).finish()
    response = both_ways(
        serve(thinker(EVERYTHING)), tools=[MEASURE], reasoning={"summary": summary}, store=True
    )
    reasoning, message, *calls = response["output"]
    assert reasoning["content"][0]["text"] == expected.reasoning == "Hm, 河."
    assert [part["text"] for part in reasoning["summary"]] == [expected.reasoning] * bool(summary)
    assert message["content"][0]["text"] == expected.content
    assert [(x["name"], json.loads(x["arguments"])) for x in calls] == [x[1:] for x in expected.tool_calls]
    assert len({call["call_id"] for call in calls}) == 2
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": expected.reasoning_tokens}
    assert (response["status"], response["store"]) == ("completed", False)


def test_its_output_goes_back_in_as_one_turn_however_reasoning_is_kept(serve):
    client = serve(model := thinker(EVERYTHING))
    reasoning, *rest = ask(client, tools=[MEASURE], reasoning={"summary": "auto"})["output"]
    results = [{"type": "function_call_output", "call_id": x["call_id"], "output": "7"} for x in rest[1:]]
    python = thinker(EVERYTHING)
    turns = [
        *HELLO,
        python.chat(HELLO, tools=[TOOL]).finish().message,
        *[{"role": "tool", "content": "7"}] * 2,
    ]
    python.chat(turns, 1, tools=[TOOL]).finish()
    assert "Hm, 河." in last_prompt(python)
    for kept in ("content", "summary", "encrypted_content"):
        item = {"type": "reasoning", "content": None, kept: reasoning[kept]}
        ask(client, input=[*HELLO, item, *rest, *results], tools=[MEASURE], max_output_tokens=1)
        assert last_prompt(model) == last_prompt(python)


def test_effort_and_the_choice_of_tool(serve):
    client = serve(model := thinker("No."))
    ask(client, reasoning={"effort": "none"})
    assert last_prompt(model).endswith("</think>\n\n")
    say_next(model, f"{CALLING}\n{CALLING}")
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "measure"}],
    }
    for choice in ("required", {"type": "function", "name": "measure"}, allowed):
        model.scheduler.clear_cache()
        [call] = ask(client, tools=[PATCH, MEASURE], tool_choice=choice, parallel_tool_calls=False)["output"]
        assert call["name"] == "measure" and ("patch" in last_prompt(model)) == (choice != allowed)
    ask(client, tools=[MEASURE], tool_choice="none", max_output_tokens=1)
    assert "measure" not in last_prompt(model)


def test_the_sdk_parses_a_schema_s_answer(serve):
    client = serve(model := thinker('{"wet": true, "depth": 7}'))
    fields = {"model": "tiny", "input": "Where?", "text_format": Place, "temperature": 0}
    with client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response().output_parsed
    assert streamed == client.responses.parse(**fields).output_parsed == Place(wet=True, depth=7)
    say_next(model, "Not JSON.")
    [message] = ask(client, text={"format": {"type": "json_object"}}, max_output_tokens=5)["output"]
    assert message["content"][0]["text"].lstrip().startswith("{")


def test_an_answer_with_no_text_still_has_a_message(serve):
    client = serve(thinker(THOUGHT))
    assert [item["type"] for item in both_ways(client)["output"]] == ["reasoning", "message"]
    [cut] = both_ways(client, max_output_tokens=4)["output"]
    assert (cut["type"], cut["status"]) == ("reasoning", "incomplete")


def test_custom_tools_and_namespaces_go_out_and_come_back(serve):
    script = '<tool_call>\n{"name": "patch", "arguments": {"input": "aa\\n"}}\n</tool_call>\n'
    client = serve(model := thinker(script + CALLING.replace("measure", "rivers__measure")))
    custom, nested = both_ways(client, tools=[PATCH, RIVERS])["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "aa\n")
    assert (nested["namespace"], nested["name"]) == ("rivers", "measure")
    assert "a+" in last_prompt(model) and "Of rivers." in last_prompt(model)
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Patched."}
    ask(client, input=[*HELLO, custom, nested, result], max_output_tokens=1)
    assert all(x in last_prompt(model) for x in ('{"input": "aa\\n"}', "rivers__measure", "Patched."))


def test_what_an_agent_always_resends_is_taken_and_logged_once(serve, caplog):
    forget_warnings()
    client = serve(model := thinker("Yes."))
    image = {"type": "input_image", "image_url": "data:,"}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [PATCH]},
        {"type": "message", "id": "msg_1", "role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Look."}, image]},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "call_id": "1", "name": "gone", "arguments": "{broken"},
        {"type": "function_call_output", "call_id": "1", "output": [image]},
        {"role": "assistant", "phase": "final_answer", "content": [{"type": "refusal", "refusal": "Nay."}]},
        *HELLO,
    ]
    fields = {
        "tools": [{"type": "web_search"}, MEASURE],
        "include": ["reasoning.encrypted_content", "something.new"],
        "prompt_cache_key": "1",
        "client_metadata": {"turn": "1"},
        "metadata": {"user": "1"},
        "context_management": [{"type": "compaction"}],
        "truncation": "auto",
        "background": False,
        "text": {"verbosity": "low"},
    }
    response = both_ways(client, input=history, **fields)
    assert (response["tools"], response["metadata"]) == ([MEASURE], {"user": "1"})
    prompt = last_prompt(model)
    assert all(
        x in prompt for x in ("patch", "Be brief.", "Look.", "{broken", "Nay.", "input_image left out")
    )
    assert "web_search" not in prompt
    for name in ("web_search", "web_search_call", "text.verbosity", "another server"):
        assert caplog.text.count(f"'{name}'") == 1


REFUSED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "send the whole conversation"),
    ({"background": True}, "background", "set 'stream'"),
    ({"input": [{"type": "item_reference", "id": "1"}, *HELLO]}, "item_reference", "Set 'store' to false"),
    ({"input": [{"id": "1"}, *HELLO]}, "item_reference", "Set 'store' to false"),
    ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
    ({"moderation": {"model": "x"}}, "moderation", "Leave it out"),
    ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "hosted"),
    ({"tools": [{"type": "function"}]}, "tools[0]", "`name`"),
    ({"input": []}, "input", "nothing to answer"),
    ({"input": [*HELLO, {"type": "mcp_approval_response"}]}, "input[1]", "End with a message"),
    ({"input": [{"type": ["message"]}]}, "input[0]", "End with a message"),
    ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]", "`call_id`"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "'schema'"),
    ({"max_output_tokens": -1}, "max_output_tokens", ">= 0"),
]


def test_refusals_name_the_field_and_the_remedy(serve):
    client = serve(thinker("Yes."))
    for fields, param, words in REFUSED:
        status, text = post(client, **fields)
        error = json.loads(text)["error"]
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert words in error["message"]
    with pytest.raises(openai.BadRequestError, match="only text"):
        client.responses.create(model="tiny", input=[{"role": "user", "content": [{"type": "input_image"}]}])
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="tiny", input="河 " * 9000)
    assert refusal.value.code == "context_length_exceeded"


def test_a_failure_ends_the_stream_as_clients_expect(serve):
    client = serve(model := thinker("The river rises in the hills."))
    may_fail, events = fail_after(model, 3), []
    with pytest.raises(openai.APIError, match="The device is lost"):
        for event in client.responses.create(model="tiny", input="Where?", temperature=0, stream=True):
            may_fail.set()
            events.append(validated(EVENT, event.to_json()))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    failed = events[-1]["response"]
    assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")
    assert failed["output"][0]["status"] == "incomplete"
