"""Each feature on a small and a large input, through Python, HTTP and the command line."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import openai

import moeedge
from moeedge.language_model import Model

_COMMAND = [sys.executable, "-m", "moeedge"]


class Task(NamedTuple):
    prompt: str
    tokens: int
    schema: dict[str, Any] | None = None
    tools: list[Any] | None = None


def tasks(prose: str) -> Iterator[tuple[str, Task]]:
    """Each prompt starts differently, so that none is in the cache."""
    source = Path(argparse.__file__).read_text()
    code = source[source.index("class HelpFormatter") :]

    def record(fields: int) -> dict[str, Any]:
        properties = {f"field_{n}": {"type": ("integer", "boolean")[n % 2]} for n in range(fields)}
        return {"type": "object", "properties": properties, "required": list(properties)}

    for size, scale in ("small", 1), ("large", 10):
        tool = {"description": "Looks a record up.", "parameters": record(2)}
        tools = [{"type": "function", "function": tool | {"name": f"look_up_{n}"}} for n in range(3 * scale)]
        yield f"Chat, {size}", Task(f"{size}: Write a long story about a lighthouse.", 40 * scale)
        yield f"A prompt, {size}", Task(f"Summarise this {size} text.\n{prose[: 1600 * scale]}", 8)
        yield f"An edit, {size}", Task(f"Repeat this {size} code.\n{code[: 300 * scale]}", 50 * scale)
        yield f"A schema, {size}", Task(f"Give a {size} record.", 30 * scale, schema=record(10 * scale))
        yield f"Tools, {size}", Task(f"Look up a {size} record.", 40, tools=tools)


def in_python(model: Model, task: Task) -> str:
    options: dict[str, Any] = {"tools": task.tools, "tool_choice": "required"} if task.tools else {}
    messages = [{"role": "user", "content": task.prompt}]
    return model.chat(messages, task.tokens, json_schema=task.schema, **options).finish().content


def over_http(client: openai.OpenAI, task: Task) -> str:
    fields: dict[str, Any] = {"tools": task.tools, "tool_choice": "required"} if task.tools else {}
    if task.schema:
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": task.schema},
        }
    messages: Any = [{"role": "user", "content": task.prompt}]
    chunks = client.chat.completions.create(
        model="model", messages=messages, max_tokens=task.tokens, temperature=0, stream=True, **fields
    )
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def by_command(bundle: str, task: Task) -> str:
    words = [*_COMMAND, "run", bundle, "-p", task.prompt, "--max-tokens", str(task.tokens), "--json"]
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "given.json").write_text(json.dumps(task.schema or task.tools))
        words += ["--schema", str(path)] if task.schema else []
        words += ["--tools", str(path), "--tool-choice", "required"] if task.tools else []
        return str(json.loads(subprocess.run(words, capture_output=True, check=True).stdout)["text"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--text", type=Path, required=True)
    arguments = parser.parse_args()
    model, warm_up = moeedge.load(arguments.bundle), Task("Hello", 4, schema={"type": "integer"})
    words = [*_COMMAND, "serve", arguments.bundle, "--name", "model", "--port", "0", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"]
            client = openai.OpenAI(base_url=url, api_key="none")
            ways = [
                partial(in_python, model),
                partial(over_http, client),
                partial(by_command, arguments.bundle),
            ]
            print("Seconds | Python | HTTP | Command line | Same text")
            for name, task in [("Warm-up", warm_up), *tasks(arguments.text.read_text())]:
                seconds, texts = [], set()
                for way in ways:
                    started = perf_counter()
                    texts.add(way(task))
                    seconds.append(f"{perf_counter() - started:.2f}")
                print(name, *seconds, len(texts) == 1, sep=" | ", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
