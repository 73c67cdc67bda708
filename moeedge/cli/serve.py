"""`moeedge serve`"""

from __future__ import annotations

import os
from numbers import Integral

import click

from moeedge.arguments import short_name
from moeedge.cli.options import (
    ANY_MODEL,
    backend_options,
    context_option,
    json_option,
    kv_cache_option,
    memory_option,
    model_argument,
    no_speculate_option,
    trust_kernels_option,
)
from moeedge.cli.output import print_result
from moeedge.cli.sampling import describe_sampling
from moeedge.cli.torchrun import join_ranks
from moeedge.errors import import_extra
from moeedge.runtime.settings import check_range


@click.command(epilog=ANY_MODEL)
@model_argument
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on. Any address other than loopback needs an API key.",
)
@click.option("--port", default=8000, metavar="N", help="The port to listen on. 0 takes any free port.")
@click.option(
    "--api-key",
    metavar="KEY",
    help="The key that clients must send. The default is the variable MOEEDGE_API_KEY, "
    "which is safer because other users can see a command line.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    metavar="ORIGIN",
    help="A web page that may use the server, such as http://localhost:3000. Repeat it for more. "
    "'*' lets in any page, and needs an API key.",
)
@click.option("--name", help="The model's name in the API. The default is the name of its folder.")
@click.option("--sequences", default=8, metavar="N", help="The number of requests to decode together.")
@click.option(
    "--queue",
    default=64,
    metavar="N",
    help="The number of requests that may wait. Each choice counts as one.",
)
@no_speculate_option
@context_option
@memory_option
@kv_cache_option
@backend_options()
@trust_kernels_option
@json_option
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    allowed_origins: tuple[str, ...],
    name: str | None,
    sequences: int,
    queue: int,
    no_speculate: bool,
    context: int | None,
    memory: int | None,
    kv_cache: str | None,
    backend: str | None,
    eager: bool,
    threads: int | None,
    trust_kernels: bool,
    as_json: bool,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""
    ranks = join_ranks(model, backend, threads, memory)
    for module in ("llguidance", "prometheus_client", "starlette", "uvicorn"):
        import_extra(module, "serve", "Serving")
    from moeedge.loading import load_reserving
    from moeedge.serve.app import Service, serving_bytes
    from moeedge.serve.origins import read_origins
    from moeedge.serve.server import Server, address_of, listen

    check_range("--port", port, Integral, 0, 65535)
    check_range("--queue", queue, Integral, 0, 512)
    # click's `envvar` is not used, because an empty --api-key would then switch off the variable's key.
    key = (api_key or os.environ.get("MOEEDGE_API_KEY", "")).strip() or None
    origins = read_origins(allowed_origins, key)
    name = name or short_name(model)
    # Loading can take minutes, so a port that is in use must be found first.
    with listen(host, port, key) as listener:
        loaded = load_reserving(
            serving_bytes,
            model,
            backend,
            threads,
            context,
            eager,
            memory,
            sequences,
            kv_cache,
            ranks,
            trust_kernels,
        )
        loaded.scheduler.speculates &= not no_speculate
        if sequences > 1 and not loaded.scheduler.backend.batches:
            click.echo("This back end cannot batch, so requests take turns at each token.", err=True)
        if defaults := describe_sampling(loaded.text.sampling):
            click.echo(defaults, err=True)
        url = f"{address_of(listener)}/v1"
        result = {"url": url, "model": name, "backend": loaded.backend, "sequences": sequences}
        print_result(
            result, f"Serving '{name}' at {url} on {loaded.backend}, {sequences} at a time.", as_json
        )
        service = Service(loaded, name, queue, key, origins, budgeted=memory is not None)
        Server(service).serve_on(listener)
    click.echo("Stopped.", err=True)
