"""What speculation gains on each kind of task. The two settings take turns, so a noisy host slows both."""

from __future__ import annotations

import inspect
import json
import textwrap
from argparse import ArgumentParser
from collections.abc import Iterator
from time import sleep
from typing import Any

import moeedge
from moeedge.language_model import Model
from moeedge.quant.corpus import default_prose

_TURN = 24  # The tokens that an answer gets before the other has its turn.
_SETTLE_SECONDS = 0.01  # The other model's threads spin for a moment before they sleep.
_PERSON = {"type": "object", "additionalProperties": False}
_FIELDS = "family_name", "given_name", "place_of_birth", "main_occupation", "best_known_work"


def tasks() -> Iterator[tuple[str, str, dict[str, Any]]]:
    function, file = inspect.getsource(textwrap.dedent), inspect.getsource(json.scanner)  # type: ignore[attr-defined]
    prose = default_prose()[:1200]
    records = json.dumps([{"id": n, "part": f"valve {7 * n}", "stock": n * n} for n in range(6)], indent=1)
    fields = {name: {"type": "string", "maxLength": 30} for name in _FIELDS}
    schema = {
        "type": "array",
        "minItems": 3,
        "maxItems": 3,
        "items": _PERSON | {"properties": fields, "required": _FIELDS},
    }
    yield (
        "Rename in a function",
        f"Rename `margin` to `prefix`, and give the whole function.\n```python\n{function}```",
        {},
    )
    yield "Edit a file", f"Rename `idx` to `index`, and give the whole file.\n```python\n{file}```", {}
    yield "Add a JSON field", f'Add "checked": false to each record, and give the whole list.\n{records}', {}
    yield "Proofread", f"Correct any mistakes, and give the whole text.\n\n{prose}", {}
    yield "Summarise", f"Summarise this text.\n\n{prose}", {}
    yield "JSON under a schema", "List three composers as JSON.", {"json_schema": schema}
    yield "New code", "Write a Python class for a bank account, with tests.", {}
    yield "Chat", "Explain how vaccines work.", {}
    yield "Chat, sampled", "Tell me a story about a lighthouse.", {"temperature": 0.8, "seed": 0}


def compare(models: list[Model], prompt: str, tokens: int, settings: dict[str, Any]) -> str:
    messages = [{"role": "user", "content": prompt}]
    plain, drafted = answers = [
        model.chat(messages, tokens, speculate=speculate, **settings)
        for model, speculate in zip(models, (False, True), strict=True)
    ]
    for stop in range(_TURN, tokens + _TURN, _TURN):
        for answer in answers:
            sleep(_SETTLE_SECONDS)
            while not answer.done and answer.completion_tokens < stop:
                answer.step()
    assert plain.tokens == drafted.tokens, "speculation changed the text"
    timing = drafted.timing
    gain = plain.timing.decode_seconds / timing.decode_seconds
    right = f"{timing.accepted_tokens} of {timing.drafted_tokens} drafted were right"
    return f"{gain:.2f}x | {timing.decode_tokens} tokens | {right}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--tokens", type=int, default=400)
    arguments = parser.parse_args()
    models = [moeedge.load(arguments.bundle, context=4096) for _ in range(2)]
    for name, prompt, settings in tasks():
        print(f"{name} | {compare(models, prompt, arguments.tokens, settings)}", flush=True)


if __name__ == "__main__":
    main()
