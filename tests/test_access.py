"""Which web pages and keys get in, and what a client is told when it has the wrong route."""

import json

import pytest
import tiny
from serving import HELLO, parrot, serve  # noqa: F401

from moeedge import MoeEdgeError
from moeedge.serve.origins import read_origins
from moeedge.serve.routes import POST_ROUTES
from moeedge.serve.server import Server

# ruff: noqa: F811

PAGE, CHAT = "http://localhost:3000", "/v1/chat/completions"
ALLOWED = "Access-Control-Allow-Origin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}


@pytest.fixture
def model():
    return parrot(tiny.TEMPLATE, "Fine.")


@pytest.mark.parametrize("origin", [PAGE, "*"])
def test_an_allowed_page_can_read_answers_streams_and_errors(serve, model, origin):
    client, page = (
        serve(model, key="sesame", origins={origin}),
        {"Origin": PAGE, "Sec-Fetch-Site": "cross-site"},
    )
    status, _, headers = client.send("OPTIONS", CHAT, **page, **PREFLIGHT)
    assert (status, headers[ALLOWED]) == (200, origin) and "POST" in headers["Access-Control-Allow-Methods"]
    assert headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    for path, fields, key, expected in [
        (CHAT, {}, "sesame", 200),
        (CHAT, {"stream": True}, "sesame", 200),
        (CHAT, {"top_p": 7}, "sesame", 400),
        (CHAT, {}, "guess", 401),
        ("/nowhere", {}, "sesame", 404),
    ]:
        body = json.dumps({"messages": HELLO, "max_tokens": 2} | fields)
        status, _, headers = client.send("POST", path, body, **page, **{"x-api-key": key})
        assert (status, headers[ALLOWED]) == (expected, origin)


@pytest.mark.parametrize("origins", [(), {PAGE}])
def test_other_pages_stay_out(serve, model, origins):
    client = serve(model, origins=origins)
    for origin in ("http://localhost:3001", f"{PAGE}0", "null"):
        status, text, headers = client.send("POST", CHAT, "{}", Origin=origin)
        assert status == 403 and "--allow-origin" in text and ALLOWED not in headers
        status, _, headers = client.send("OPTIONS", CHAT, Origin=origin, **PREFLIGHT)
        assert status >= 400 and ALLOWED not in headers
    assert client.raw("/v1/models", **{"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert client.raw("/v1/models", Origin=PAGE, Host="example.org")[0] == 403


def test_origins_are_read_as_a_browser_writes_them(command):
    given = ["HTTP://LocalHost:3000/", "https://example.org:443", "app://notes.md", "http://[::1]:81"]
    assert read_origins(given, None) == {PAGE, "https://example.org", "app://notes.md", "http://[::1]:81"}
    for bad in ("localhost:3000", "null", "https://*.example.org", f"{PAGE}/chat", ""):
        with pytest.raises(MoeEdgeError, match="is not an origin"):
            read_origins([bad], "sesame")
    assert "needs an API key" in command("serve", ".", "--allow-origin", "*", status=1).err


def test_a_wrong_path_or_method_lists_the_routes(serve, model):
    client = serve(model)
    for method, path, expected in [("POST", "/chat/completions", 404), ("GET", CHAT, 405)]:
        status, text, headers = client.send(method, path)
        message = json.loads(text)["error"]["message"]
        assert status == expected and f"no route {method} {path}" in message and "GET /v1/models" in message
        assert all(f"POST {each}" in message for each in POST_ROUTES)
    assert headers["Allow"] == "POST"


def test_the_command_names_the_sampling_defaults_and_passes_on_the_origins(command, model, monkeypatch):
    model.text.sampling.update(temperature=0.6, top_k=20)
    monkeypatch.setattr("moeedge.loading.load_reserving", lambda *_: model)
    apps = []
    monkeypatch.setattr(Server, "serve_on", lambda self, listener: apps.append(self.config.app))
    said = command("serve", ".", "--port", 0, "--allow-origin", PAGE, "--allow-origin", "app://a").err
    assert "temperature 0.6, top_k 20" in said and apps[0].allow_origins == {PAGE, "app://a"}
