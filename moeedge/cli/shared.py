"""Options and output that several commands have in common."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

ANY_MODEL = "a bundle, a quantised model, a checkpoint's folder or a Hugging Face name"


def add_backend_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", type=str.lower, choices=["cpu", "reference"], help="default: cpu")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")


def default_output(model: str, suffix: str) -> Path:
    return Path(f"{Path(model).resolve().name}-{suffix}")


def report(arguments: Namespace, result: dict[str, Any], text: str) -> None:
    print(json.dumps(result) if arguments.json else text, flush=True)
