"""Serve a model over HTTP, with OpenAI's interface."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from numbers import Integral

from moeedge.arguments import short_name
from moeedge.cli.shared import ANY_MODEL, add_loading_arguments, load_model, report
from moeedge.errors import import_extra, say
from moeedge.runtime.settings import check_range


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs an API key")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000, and 0 takes any that is free")
    parser.add_argument(
        "--api-key", metavar="KEY", help="default: MOEEDGE_API_KEY, which other users cannot see"
    )
    parser.add_argument("--name", help="the model's name in the API (default: its folder's)")
    parser.add_argument(
        "--sequences", type=int, default=8, metavar="N", help="to decode together (default: 8)"
    )
    parser.add_argument(
        "--queue", type=int, default=64, metavar="N", help="requests that may wait (default: 64)"
    )
    add_loading_arguments(parser)


def main(arguments: Namespace) -> None:
    for module in ("llguidance", "prometheus_client", "starlette", "uvicorn"):
        import_extra(module, "serve", "Serving")
    from moeedge.serve.app import Service, serving_bytes
    from moeedge.serve.server import Server, address_of, listen

    check_range("--port", arguments.port, Integral, 0, 65535)
    check_range("--queue", arguments.queue, Integral, 0, 512)
    key = (arguments.api_key or os.environ.get("MOEEDGE_API_KEY", "")).strip() or None
    with listen(arguments.host, arguments.port, key) as listener:  # First, as loading can take minutes.
        model = load_model(arguments, arguments.sequences, serving_bytes)
        name, url = arguments.name or short_name(arguments.model), f"{address_of(listener)}/v1"
        together = model.batcher.sequences if model.batcher else 1
        if together < arguments.sequences:
            say("This back end cannot batch, so requests take turns.")
        result = {"url": url, "model": name, "backend": model.backend, "sequences": together}
        report(arguments, result, f"Serving '{name}' at {url} on {model.backend}, {together} at a time.")
        Server(Service(model, name, arguments.queue, key)).serve_on(listener)
    say("Stopped.")
