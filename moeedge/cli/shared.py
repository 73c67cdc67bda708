"""Options and output that several commands have in common."""

from __future__ import annotations

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from moeedge.runtime.settings import BACKENDS

ANY_MODEL = "a bundle, a quantised model, a checkpoint's folder or a Hugging Face name"


def add_backend_arguments(parser: ArgumentParser, backends: tuple[str, ...] = BACKENDS) -> None:
    parser.add_argument(
        "--backend", type=str.lower, choices=backends, help="default: the bundle's own, or cpu"
    )
    parser.add_argument("--eager", action="store_true", help="run on the GPU without CUDA graphs")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")


def byte_size(text: str) -> int:
    """A bare number or letter could mean several things, so the unit is needed in full."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b", text.strip().lower())
    if not found:
        raise ArgumentTypeError(f"{text!r} is not a size. Write it with its unit, such as 822MB or 4GiB")
    unit: int = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return round(float(found[1]) * unit)


def default_output(model: str, suffix: str) -> Path:
    return Path(f"{Path(model).resolve().name}-{suffix}")


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:22}{value}" for name, value in rows.items())


def report(arguments: Namespace, result: dict[str, Any], text: str) -> None:
    print(json.dumps(result) if arguments.json else text, flush=True)
