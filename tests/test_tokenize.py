"""/tokenize and /detokenize, as llama.cpp's and vLLM's clients call them."""

import json

import pytest
import tiny
from serving import GRANITE, HELLO, TOOL, parrot, serve  # noqa: F401
from tokenizers.processors import TemplateProcessing

from moeedge.serve.tokens import MAX_TEXT_BYTES

# ruff: noqa: F811

TEXT = "<|turn|>Ça coûte 🌊"


@pytest.fixture
def model():
    model = parrot(GRANITE, "Fine.", special=["<|tool_call|>"])
    model.tokenizer.post_processor = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    return model


def test_each_server_s_clients_get_their_fields_and_defaults(serve, model):
    client, ids = serve(model), model.tokenizer.encode(TEXT, add_special_tokens=False).ids
    for fields, expected in [
        ({"content": TEXT}, ids),
        ({"content": TEXT, "add_special": True, "parse_special": True}, [0, *ids]),
        ({"content": ""}, []),
        ({"prompt": TEXT, "model": "tiny"}, [0, *ids]),
        ({"prompt": TEXT, "add_special_tokens": False}, ids),
    ]:
        assert client.json("/tokenize", **fields) == {
            "tokens": expected,
            "count": len(expected),
            "max_model_len": 4000,
        }
    assert client.json("/detokenize", tokens=ids) == {"content": TEXT, "prompt": TEXT}

    body = client.json("/tokenize", content=TEXT, with_pieces=True, return_token_strs=True)
    assert (
        [each["id"] for each in body["tokens"]]
        == list(map(model.tokenizer.token_to_id, body["token_strs"]))
        == ids
    )
    pieces = [each["piece"] for each in body["tokens"]]
    assert b"".join(x.encode() if isinstance(x, str) else bytes(x) for x in pieces).decode() == TEXT
    assert json.loads(client.raw("/tokenizer_info")[1]) == {"chat_template": GRANITE}


def test_messages_give_the_tokens_that_a_chat_would_run(serve, model):
    client = serve(model)
    client.ask(tools=[TOOL], max_tokens=1)
    body = client.json("/tokenize", messages=HELLO, tools=[TOOL], add_generation_prompt=True)
    assert body["tokens"] == model.scheduler.backend.prompt


def test_a_text_may_pass_the_context_up_to_a_limit(serve, model):
    client, text = serve(model), tiny.TEXT * 200
    ids = client.json("/tokenize", content=text)["tokens"]
    assert len(ids) > model.context_length and client.json("/detokenize", tokens=ids)["content"] == text
    for path, fields, named in [
        ("/tokenize", {"content": "a" * (MAX_TEXT_BYTES + 1)}, "in parts"),
        ("/tokenize", {"messages": [{"role": "user", "content": text}]}, "context of 4,000"),
        ("/tokenize", {"content": "a", "prompt": "b"}, "exactly one"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/detokenize", {"tokens": [1] * 50_000}, "in parts"),
        ("/detokenize", {"tokens": [1 << 40]}, "from 0 to"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ]:
        assert named in client.json(path, 400, **fields)["error"]["message"]
