"""The arguments, options and value types that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from moeedge.errors import MoeEdgeError
from moeedge.runtime.settings import BACKENDS, parse_size

F = TypeVar("F", bound=Callable[..., Any])

ANY_MODEL = "MODEL is a bundle, a quantised model, a checkpoint's folder or a Hugging Face name."

# These types make the shell complete file names. They check nothing, because the library checks each path
# and its messages give a remedy.
PATH = click.Path(readable=False, path_type=Path)
PATH_OR_NAME = click.Path(readable=False)


def byte_size(text: str) -> int:
    try:
        return parse_size(text)
    except MoeEdgeError as error:
        raise click.BadParameter(str(error)) from None


def check_exclusive(given: Mapping[str, object]) -> None:
    """Refuses a command line that has more than one of these options. `given` maps each to its value."""
    names = [name for name, value in given.items() if value]
    if len(names) > 1:
        raise click.UsageError(f"{names[0]} cannot be used together with {names[1]}.")


model_argument = click.argument("model", type=PATH_OR_NAME)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

context_option = click.option(
    "--context",
    type=int,
    metavar="N",
    help="The context length in tokens. The default is the model's own, up to 16,384.",
)

memory_option = click.option(
    "--memory",
    type=byte_size,
    metavar="SIZE",
    help="A memory limit, such as 4GiB. Experts that do not fit are read when they are needed. "
    "The default is the free memory.",
)


def output_option(metavar: str, what: str, default: str) -> Callable[[F], F]:
    return click.option(
        "-o", "--output", type=PATH, metavar=metavar, help=f"Where to write {what}. The default is {default}."
    )


def backend_options(
    backends: Sequence[str] = BACKENDS, default: str = "the bundle's own, or cpu"
) -> Callable[[F], F]:
    """Adds --backend, --eager and --threads."""
    backend = click.option(
        "--backend",
        type=click.Choice(backends, case_sensitive=False),
        help=f"The back end to run on. The default is {default}.",
    )
    eager = click.option("--eager", is_flag=True, help="Run on the GPU without CUDA graphs.")
    threads = click.option(
        "--threads", type=int, metavar="N", help="The number of threads. The default is one for each core."
    )
    return lambda command: backend(eager(threads(command)))


kv_cache_option = click.option(
    "--kv-cache",
    type=click.Choice(["int8", "float16"], case_sensitive=False),
    help="How keys and values are stored. Only cpu has int8, and it is the default there.",
)
no_speculate_option = click.option(
    "--no-speculate", is_flag=True, help="Decode one token at a time, with no drafts. The text is the same."
)
reserve_option = click.option(
    "--reserve",
    type=byte_size,
    metavar="SIZE",
    help="Memory to leave for the target's other work, such as 2GiB.",
)
trust_kernels_option = click.option(
    "--trust-kernels",
    is_flag=True,
    help="Use the machine code in a downloaded bundle. By default only its weights are used.",
)
