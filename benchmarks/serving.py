"""Each route of `moeedge serve` beside the Python API; llama.cpp's batched decode; and a soak."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import anthropic
import openai
import psutil

import moeedge
from moeedge.chat.options import ChatOptions
from moeedge.device.limits import default_threads
from moeedge.language_model import Model
from moeedge.model.files import read_text
from moeedge.model.text import encode_start
from moeedge.serve.sampling import sampling_keywords

_PROMPT, _TOKENS, _STREAMS, _PAIRS = 32, 128, 8, 7
_QUESTION: Any = [
    {"role": "user", "content": "List forty cities, each with its country and a few words about it."}
]
_CITY = {name: {"type": "string"} for name in ("city", "country", "remark")}
# It cannot be met within the answer's length, so the grammar holds every token.
_CITIES = {
    "type": "array",
    "minItems": 40,
    "items": {"type": "object", "properties": _CITY, "required": list(_CITY), "additionalProperties": False},
}


class Routes:
    """Streams one answer through each route, with its official client. Each method yields an event's text."""

    def __init__(self, model: Model, url: str, name: str) -> None:
        self._model, self._name = model, name
        self._openai: Any = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        self._anthropic: Any = anthropic.Anthropic(
            base_url=url.removesuffix("/v1"), api_key="none", max_retries=0
        )
        options = ChatOptions(thinking=False)
        self._prompt = model.prompts.make(_QUESTION, options, None, model.context_length).tokens

    def compare(self, pairs: int) -> dict[str, list[float]]:
        """Each answer follows Python's on the same tokens, because the host's speed drifts within seconds."""
        routes = {
            "Chat": self._chat,
            "Completions": self._completions,
            "Responses": self._responses,
            "Anthropic": self._messages,
        }
        figures = defaultdict[str, list[float]](list)
        for seed in range(1 + pairs):
            if seed == 1:  # The first pass warms up the clients and the grammar's vocabulary.
                figures.clear()
            for name, route in routes.items():
                rates = []
                for schema in (None, _CITIES):
                    python, expected = _timed(self._python(schema, seed, as_chat=name != "Completions"))
                    http, text = _timed(route(schema, {"seed": seed, "ignore_eos": True}))
                    assert text == expected, (
                        f"{name} gave other tokens than Python, so the two do not compare."
                    )
                    rates.append((python, http))
                (python, http), (python_held, http_held) = rates
                figures["Python, tokens/s"].append(python)
                figures["Python with a schema, % of Python without"].append(100 * python_held / python)
                figures[f"{name}, % of Python"].append(100 * http / python)
                figures[f"{name} with a schema, % of Python with it"].append(100 * http_held / python_held)
                figures[f"{name} with a schema, % of Python without"].append(100 * http_held / python)
        return figures

    def _python(self, schema: Any, seed: int, *, as_chat: bool) -> Iterator[str]:
        settings = sampling_keywords(self._model, seed=seed, ignore_eos=True, json_schema=schema)
        if as_chat:
            return (x.text for x in self._model.chat(_QUESTION, 1 + _TOKENS, thinking=False, **settings))
        return (token.text for token in self._model.generate(self._prompt, 1 + _TOKENS, **settings))

    def _chat(self, schema: Any, extra: dict[str, Any]) -> Iterator[str]:
        if schema:
            extra["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        chunks = self._openai.chat.completions.create(
            model=self._name,
            messages=_QUESTION,
            max_tokens=1 + _TOKENS,
            reasoning_effort="none",
            stream=True,
            extra_body=extra,
        )
        return (chunk.choices[0].delta.content or "" for chunk in chunks)

    def _completions(self, schema: Any, extra: dict[str, Any]) -> Iterator[str]:
        extra["json_schema"] = schema
        chunks = self._openai.completions.create(
            model=self._name, prompt=self._prompt, max_tokens=1 + _TOKENS, stream=True, extra_body=extra
        )
        return (chunk.choices[0].text for chunk in chunks)

    def _responses(self, schema: Any, extra: dict[str, Any]) -> Iterator[str]:
        if schema:
            extra["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        events = self._openai.responses.create(
            model=self._name,
            input=_QUESTION,
            max_output_tokens=1 + _TOKENS,
            reasoning={"effort": "none"},
            stream=True,
            extra_body=extra,
        )
        return (event.delta if event.type == "response.output_text.delta" else "" for event in events)

    def _messages(self, schema: Any, extra: dict[str, Any]) -> Iterator[str]:
        if schema:
            extra["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        events = self._anthropic.messages.create(
            model=self._name, messages=_QUESTION, max_tokens=1 + _TOKENS, stream=True, extra_body=extra
        )
        return (event.delta.text if event.type == "content_block_delta" else "" for event in events)


def _timed(texts: Iterable[str]) -> tuple[float, str]:
    """Returns the tokens a second from the first event to the last, and the text."""
    timed = [(perf_counter(), text) for text in texts]
    return _TOKENS / (timed[-1][0] - timed[0][0]), "".join(text for _, text in timed)


def _report(name: str, values: list[float]) -> None:
    print(f"{name}: {median(values):.1f} ({min(values):.1f} to {max(values):.1f})", flush=True)


class Caller:
    def __init__(self, model: Model, arguments: Namespace, url: str, name: str) -> None:
        self._model, self._name, self._arguments = model, name, arguments
        self._client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        self._random = random.Random(0)
        self._texts = [
            encode_start(self._model.tokenizer, read_text(path), 16_000) for path in arguments.text
        ]

    def passage(self, length: int) -> str:
        tokens = self._random.choice(self._texts)
        start = self._random.randrange(len(tokens) - length)
        return str(self._model.tokenizer.decode(tokens[start : start + length]))

    def stream(self, prompt: str, tokens: int, **fields: Any) -> Any:
        create: Any = self._client.completions.create
        return create(
            model=self._name,
            prompt=prompt,
            max_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
            **fields,
        )

    def decode_rate(self, prompts: list[str]) -> float:
        """From the first token of any to the last of all, as the client sees them."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            times = pool.map(
                lambda prompt: [perf_counter() for _ in self.stream(prompt, 1 + _TOKENS, seed=0)], prompts
            )
            arrivals = [at for each in times for at in each]
        return len(prompts) * _TOKENS / (max(arrivals) - min(arrivals))

    def first_token(self, messages: list[Any]) -> tuple[float, str]:
        started = perf_counter()
        chunks = self._client.chat.completions.create(
            model=self._name, messages=messages, max_tokens=40, stream=True
        )
        timed = [(perf_counter() - started, chunk.choices[0].delta.content or "") for chunk in chunks]
        return timed[0][0], "".join(text for _, text in timed)

    def one_stream(self) -> tuple[float, float]:
        """Python's rate, and then the server's on the same tokens. The host's speed drifts within seconds."""
        prompt = self.passage(_PROMPT)
        answer = self._model.generate(
            prompt, 1 + _TOKENS, temperature=1, seed=0, ignore_eos=True, speculate=False
        )
        times = [perf_counter() for _ in answer]
        return _TOKENS / (times[-1] - times[0]), self.decode_rate([prompt])

    def round(self) -> dict[str, float]:
        python, http = zip(*(self.one_stream() for _ in range(_PAIRS)), strict=True)
        figures = {"Python, tokens/s": median(python), "One stream": median(http)}
        figures["One stream, % of Python"] = 100 * median(b / a for a, b in zip(python, http, strict=True))
        figures["Eight streams"] = self.decode_rate([self.passage(_PROMPT) for _ in range(_STREAMS)])
        for gguf in self._arguments.gguf:
            shape = [
                "-npp",
                _PROMPT,
                "-ntg",
                _TOKENS,
                "-npl",
                _STREAMS,
                "-c",
                4096,
                "-fa",
                "on",
                "-t",
                default_threads(),
            ]
            words = [self._arguments.llama_batched_bench, "-m", gguf, *shape, "--output-format", "jsonl"]
            said = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout
            figures[f"llama.cpp, eight, {gguf.stem}"] = json.loads(said[said.index("{") :])["speed_tg"]
        history = [{"role": "user", "content": self.passage(2000)}]
        first, answer = self.first_token(history)
        history += [
            {"role": "assistant", "content": answer},
            {"role": "user", "content": "Say that more briefly."},
        ]
        return figures | {
            "First turn, ms": 1e3 * first,
            "Second turn, ms": 1e3 * self.first_token(history)[0],
        }

    def mixed_request(self, number: int) -> None:
        prompt = self.passage(200 if number % 20 == 0 else 1 + number % 16)
        if number % 4 == 0:
            with self.stream(prompt + ".", 2000) as dropped:
                next(dropped)
        elif number % 10 == 1:
            schema: Any = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
            messages: Any = [{"role": "user", "content": prompt}]
            answer = self._client.chat.completions.create(
                model=self._name, messages=messages, response_format=schema
            )
            assert json.loads(answer.choices[0].message.content or "") in (True, False)
        else:
            chunks = list(self.stream(prompt + ".", 1 + number % 12, logprobs=2 if number % 3 else None))
            assert chunks[-1].choices[0].finish_reason == "length"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument(
        "--text", type=Path, nargs="+", default=[], help="without it, only the routes are timed"
    )
    parser.add_argument("--pairs", type=int, default=_PAIRS, help="how often each route is timed")
    parser.add_argument("--llama-batched-bench", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--soak", type=int, default=1000, metavar="REQUESTS")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # Of the client's, for /v1/completions.

    words = [sys.executable, "-m", "moeedge", "serve", arguments.bundle, "--port", "0", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            serving = json.loads(server.stdout.readline())
            model = moeedge.load(arguments.bundle)
            if arguments.pairs:
                for key, values in (
                    Routes(model, serving["url"], serving["model"]).compare(arguments.pairs).items()
                ):
                    _report(key, values)
            if not arguments.text:
                return
            caller = Caller(model, arguments, serving["url"], serving["model"])
            rounds = [caller.round() for _ in range(arguments.rounds)]
            for key in rounds[0] if rounds else []:
                _report(key, [each[key] for each in rounds])
            with ThreadPoolExecutor(12) as pool:
                for start in range(0, arguments.soak, 200):
                    list(pool.map(caller.mixed_request, range(start, start + 200)))
                    resident = psutil.Process(server.pid).memory_info().rss
                    print(f"After {start + 200} requests: {resident / 1e6:.0f} MB", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
