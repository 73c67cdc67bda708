"""What the server's tests share: a server on loopback, its client, and models with scripted answers."""

import contextlib
import http.client
import json
import signal
import threading
import time

import openai
import pydantic
import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from stand_ins import Scripted

import moeedge
from moeedge.language_model import Model
from moeedge.model.text import TextSettings
from moeedge.serve.app import Service
from moeedge.serve.server import Server, address_of, listen

HELLO = [{"role": "user", "content": "Where does it end?"}]
ENDLESS = {"max_tokens": 600, "extra_body": {"ignore_eos": True}}


class Client(openai.OpenAI):
    def ask(self, messages=HELLO, **fields):
        return self.chat.completions.create(
            model="tiny", messages=messages, **{"temperature": 0, "max_tokens": 20} | fields
        )

    def gather(self, **fields):
        """The same, put together from a stream by the client's own helper."""
        with self.chat.completions.stream(
            model="tiny", messages=HELLO, temperature=0, max_tokens=300, **fields
        ) as stream:
            return stream.get_final_completion()

    def send(self, method, path, body=None, **headers):
        """Returns the response's status, text and headers."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.base_url.port)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def raw(self, path, body=None, **headers):
        return self.send("GET" if body is None else "POST", path, body, **headers)[:2]

    def json(self, path, status=200, **fields):
        given, text = self.raw(path, json.dumps(fields))
        assert given == status, text
        return json.loads(text)

    def complete(self, prompt, **fields):
        return self.completions.create(model="tiny", prompt=prompt, **{"temperature": 0} | fields)

    def metric(self, name):
        families = text_string_to_metric_families(self.raw("/metrics")[1])
        return sum(x.value for family in families for x in family.samples if x.name == f"moeedge_{name}")

    def wait_for(self, name, value):
        deadline = time.monotonic() + 20
        while self.metric(name) != value:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def serve():
    running = []

    def start(model, queue=64, key=None, **options):
        listener, server = listen("127.0.0.1", 0, key), Server(Service(model, "tiny", queue, key, **options))
        running.append((server, threading.Thread(target=server.serve_on, args=[listener])))
        running[-1][1].start()
        return Client(base_url=f"{address_of(listener)}/v1", api_key=key or "none", max_retries=0)

    yield start
    for server, thread in running:
        server.handle_exit(signal.SIGINT, None)
        thread.join()


@pytest.fixture
def client(serve, made):
    return serve(moeedge.load(made("bundle"), threads=1, sequences=4))


class Place(pydantic.BaseModel):
    wet: bool
    depth: int = pydantic.Field(ge=0, le=99)


def parrot(template, script, *, special=(), plain=()):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    backend = Scripted(
        tiny.spec_with_vocab(tokenizer.get_vocab_size()), tokenizer.encode(script + "<|done|>").ids
    )
    return Model(backend, tokenizer, TextSettings(template, {}, (tokenizer.token_to_id("<|done|>"),)), 1)


LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
GRANITE = LISTING + "{# <|tool_call|> #}" + tiny.TEMPLATE
QWEN = (
    LISTING
    + tiny.TEMPLATE.replace(
        "<|done|>",
        "{% for call in message.tool_calls %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|done|>",
    )
    + "{# <think></think> #}"
)
QWEN_XML = QWEN + "{# <function=name> #}<think>\n"
QWEN_TOKENS = {"plain": ["<tool_call>", "</tool_call>", "<think>", "</think>"]}
CALL = '{"name": "measure", "arguments": {"wet": true, "depth": 7}}'
XML = (
    "<function=measure>\n<parameter=wet>\nTrue\n</parameter>\n<parameter=depth>\n7\n</parameter>\n</function>"
)
TOOL = {"type": "function", "function": {"name": "measure", "parameters": Place.model_json_schema()}}
CALLERS = {
    "granite": (GRANITE, f"<|tool_call|>[{CALL}, {CALL}]", {"special": ["<|tool_call|>"]}),
    "qwen3": (QWEN, "<think>\nHm.</think>\n\n" + f"<tool_call>\n{CALL}\n</tool_call>\n" * 2, QWEN_TOKENS),
    "qwen3.5": (QWEN_XML, "Hm.</think>\n\n" + f"<tool_call>\n{XML}\n</tool_call>\n" * 2, QWEN_TOKENS),
}
