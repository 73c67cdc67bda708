"""Options and output that several commands have in common."""

from __future__ import annotations

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from moeedge.arguments import short_name
from moeedge.errors import MoeEdgeError
from moeedge.runtime.settings import BACKENDS, parse_size

if TYPE_CHECKING:
    from moeedge.runtime.model import Model

ANY_MODEL = "a bundle, a quantised model, a checkpoint's folder or a Hugging Face name"


def add_backend_arguments(
    parser: ArgumentParser, backends: tuple[str, ...] = BACKENDS, default: str = "the bundle's own, or cpu"
) -> None:
    parser.add_argument("--backend", type=str.lower, choices=backends, help=f"default: {default}")
    parser.add_argument("--eager", action="store_true", help="run on the GPU without CUDA graphs")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")


def add_memory_argument(parser: ArgumentParser) -> None:
    meaning = "a cap such as 4GiB, under which experts are read as needed (default: what is free)"
    parser.add_argument("--memory", type=byte_size, metavar="SIZE", help=meaning)


def add_context_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--context", type=int, metavar="N", help="default: the model's own, up to 16,384 tokens"
    )


def add_loading_arguments(parser: ArgumentParser) -> None:
    add_context_argument(parser)
    add_memory_argument(parser)
    add_backend_arguments(parser)


def load_model(
    arguments: Namespace, sequences: int | None = None, reserve: Callable[[int], int] = lambda vocab: 0
) -> Model:
    from moeedge.loading import load_reserving

    options = {
        name: getattr(arguments, name) for name in ("backend", "threads", "context", "eager", "memory")
    }
    return load_reserving(reserve, arguments.model, sequences=sequences, **options)


def byte_size(text: str) -> int:
    try:
        return parse_size(text)
    except MoeEdgeError as error:
        raise ArgumentTypeError(str(error)) from None


def default_output(model: str, suffix: str) -> Path:
    return Path(f"{short_name(model)}-{suffix}")


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:22}{value}" for name, value in rows.items())


def report(arguments: Namespace, result: object, text: str) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(result)) if arguments.json else text, flush=True)
