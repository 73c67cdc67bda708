"""What the tests of the Responses API and of Anthropic's share: strict checks, and each SDK's tool loop."""

import json
import re
import threading

import anthropic
from serving import CALL, LISTING, QWEN_TOKENS, parrot

from moeedge import MoeEdgeError
from moeedge.serve import translation

THINKER = (
    LISTING + "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|done|>\n{% endfor %}"
    "<|turn|>assistant\n"
)
THOUGHT = "<think>\nHm, 河.</think>\n\n"
CALLING = f"<tool_call>\n{CALL}\n</tool_call>"
EVERYTHING = f"{THOUGHT}Let me see.\n{CALLING}\n{CALLING}"


def thinker(script):
    """A model in Qwen's format, whose template shows old reasoning and calls."""
    return parrot(THINKER, script, **QWEN_TOKENS)


def say_next(model, script):
    """The cache is emptied, as the back end cannot tell where a prompt ends if nearly all of it is cached."""
    model.scheduler.clear_cache()
    model.scheduler.backend.script = model.tokenizer.encode(script + "<|done|>").ids


def last_prompt(model):
    return model.tokenizer.decode(model.scheduler.backend.prompt, skip_special_tokens=False)


def fail_after(model, steps):
    """Makes the model fail in the middle of an answer, once the event that this returns is set."""
    backend, left = model.scheduler.backend, iter(range(steps))
    forward = backend._forward_one

    def failing(*arguments):
        if next(left, None) is None:
            client_has_begun.wait(20)
            raise MoeEdgeError("The device is lost.")
        return forward(*arguments)

    client_has_begun = threading.Event()
    backend._forward_one = failing
    return client_has_begun


def forget_warnings():
    translation._warn_once.cache_clear()


def anthropic_client(client, key="none"):
    """Anthropic's client, for the server that an OpenAI client points at."""
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{client.base_url.port}", api_key=key, max_retries=0
    )


def validated(adapter, text):
    """The SDKs take whatever comes. This refuses a missing field, a wrong type, and an unknown field."""
    typed = re.sub(
        r'"store": ?false,|,\s*"store": ?false', "", text
    )  # OpenAI sends it, but has no type for it.
    adapter.validate_json(typed, strict=True, extra="forbid")
    return json.loads(text)


def read_events(text, adapter):
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(validated(adapter, data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def without_ids(value):
    if isinstance(value, dict):
        return {k: without_ids(v) for k, v in value.items() if k not in ("id", "call_id", "created_at")}
    return [without_ids(each) for each in value] if isinstance(value, list) else value


def chat_loop(client, question, function, run):
    """Each loop streams until the model stops calling, and returns its last text."""
    messages = [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": function}]
    for _ in range(4):
        with client.chat.completions.stream(
            model="tiny", messages=messages, tools=tools, temperature=0, max_tokens=400
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = run(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError("The model never stopped calling.")


def responses_loop(client, question, function, run):
    items = [{"role": "user", "content": question}]
    tools = [{"type": "function", **function}]
    for _ in range(4):
        with client.responses.stream(
            model="tiny", input=items, tools=tools, temperature=0, max_output_tokens=400
        ) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            result = run(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    raise AssertionError("The model never stopped calling.")


def anthropic_loop(client, question, function, run):
    messages = [{"role": "user", "content": question}]
    tool = {key.replace("parameters", "input_schema"): value for key, value in function.items()}
    for _ in range(4):
        with anthropic_client(client).messages.stream(
            model="tiny", messages=messages, tools=[tool], max_tokens=400, extra_body={"temperature": 0}
        ) as stream:
            message = stream.get_final_message()
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": run(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    raise AssertionError("The model never stopped calling.")


LOOPS = [chat_loop, responses_loop, anthropic_loop]
