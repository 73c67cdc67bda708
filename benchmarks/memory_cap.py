"""Starts a server under --memory, sends it the costliest requests, and gives its peak memory."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_BODY = 4_000_000

Post = tuple[str, bytes]  # A path and a body.


def post_to(path: str, **fields: Any) -> Post:
    return path, json.dumps(fields, ensure_ascii=False).encode()


def chat(content: str, **fields: Any) -> Post:
    messages = [{"role": "user", "content": content}]
    return post_to("/v1/chat/completions", messages=messages, max_tokens=24, **fields)


def loads() -> Iterator[tuple[str, list[Post]]]:
    def schema(value: dict[str, Any]) -> dict[str, Any]:
        return {"type": "json_schema", "json_schema": {"schema": value}}

    wide = {"properties": {f"p{n}": {"type": "string", "maxLength": 99 + n} for n in range(256)}}
    yield "one json_object", [chat("Hi", response_format={"type": "json_object"})]
    yield "sixteen 4 MB bodies", [chat("word " * (_BODY // 5))] * 16
    yield "the same with an emoji, which widens every character", [chat("word " * (_BODY // 5) + "🌊")] * 16
    yield "the same of spaces, which make few tokens", [chat(" " * _BODY + "🌊")] * 16
    yield "the same of control tokens", [chat("<|end_of_text|><|end|>" * (_BODY // 22) + "🌊")] * 16
    yield "sixteen of 49,000 objects", [chat("Hi", metadata=[{"a": "x" * 60}] * 49_000)] * 16
    yield "a full queue of wide schemas", [chat("Hi", response_format=schema(wide))] * 72
    yield "a full context in every slot", [chat(f"{n} " + "word " * 400) for n in range(8)]
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 1}
    yield (
        "72 prompts with every log-probability",
        [post_to("/v1/completions", prompt=[[5] * 500] * 72, **scoring)],
    )
    yield "72 choices with every log-probability", [chat("Hi", n=72, logprobs=True, top_logprobs=20)]
    yield (
        "four long texts to tokenise",
        [post_to("/tokenize", content="1!" * (32 << 10), with_pieces=True)] * 4,
    )


def measure(bundle: str, options: list[str]) -> Iterator[tuple[str, Counter[int], int]]:
    """Each load's name, its statuses, and the peak so far in bytes."""
    command = [sys.executable, "-m", "moeedge", "serve", bundle, "--port", "0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            address = urlsplit(json.loads(server.stdout.readline())["url"]).netloc

            def post(request: Post) -> int:
                with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                    connection.request("POST", *request)
                    return connection.getresponse().status

            for name, bodies in loads():
                with ThreadPoolExecutor(len(bodies)) as clients:
                    statuses = Counter(clients.map(post, bodies))
                [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
                yield name, statuses, 1024 * int(peak)
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `moeedge serve`.")
    parser.add_argument("bundle")
    arguments, options = parser.parse_known_args()
    for name, statuses, peak in measure(arguments.bundle, options):
        print(f"{name}: {dict(statuses)}, peak {peak / 2**20:.0f} MiB", flush=True)
