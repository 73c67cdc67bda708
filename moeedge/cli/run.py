"""Answer a prompt, or chat."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from moeedge.cli.shared import ANY_MODEL, add_loading_arguments, load_model, report
from moeedge.errors import MoeEdgeError, say
from moeedge.model.files import read_stream
from moeedge.runtime.settings import Settings

if TYPE_CHECKING:
    from moeedge.runtime.generation import Generation
    from moeedge.runtime.model import Model

_SAMPLING = {
    "max_tokens": "the longest answer",
    "temperature": "0 always takes the likeliest token",
    "top_k": "draw from this many of the likeliest tokens, or with 0 from all",
    "top_p": "draw from the likeliest tokens that make up this share",
    "min_p": "leave out tokens less likely than this share of the likeliest",
    "repetition_penalty": "above 1, discourages tokens that have appeared",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument(
        "-p", "--prompt", help="piped text goes before it. Without it, chat: each line of input is a turn"
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    add_loading_arguments(parser)
    sampling = parser.add_argument_group("sampling", argument_default=SUPPRESS)
    for name, meaning in _SAMPLING.items():
        default = getattr(Settings, name)
        flag, meaning = "--" + name.replace("_", "-"), f"{meaning} (default: {default:g})"
        sampling.add_argument(flag, type=type(default), metavar="N", help=meaning)
    sampling.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    sampling.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )
    sampling.add_argument("--ignore-eos", action="store_true", help="go on past the model's stop tokens")


def main(arguments: Namespace) -> None:
    settings = {
        field.name: getattr(arguments, field.name) for field in fields(Settings) if field.name in arguments
    }
    Settings(**settings)  # Refuses a bad value before the wait for the model.
    if arguments.raw and (arguments.prompt is None or arguments.system):
        raise MoeEdgeError("--raw continues the text of -p. Give -p, and leave out --system.")
    if arguments.prompt is not None and (piped := _read_piped()):
        joint = "\n\n" if arguments.prompt else ""
        arguments.prompt = f"{piped}{joint}{arguments.prompt}"
    model = load_model(arguments)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if arguments.raw:
        _answer(arguments, model, model.generate(arguments.prompt, **settings))
    elif arguments.prompt is not None:
        _answer(
            arguments,
            model,
            model.chat([*opening, {"role": "user", "content": arguments.prompt}], **settings),
        )
    else:
        _chat(arguments, model, opening, settings)


def _read_piped() -> str:
    if not sys.stdin or not sys.stdin.readable() or sys.stdin.isatty():
        return ""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    notice = threading.Timer(2, say, ["Waiting for piped text to end. If there is none, add < /dev/null."])
    notice.start()
    try:
        return read_stream(sys.stdin, "The piped text").strip("\n")
    finally:
        notice.cancel()


def _chat(
    arguments: Namespace, model: Model, opening: list[dict[str, str]], settings: dict[str, Any]
) -> None:
    at_terminal, history = sys.stdin.isatty(), opening
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing.
        say(f"Chatting on {model.backend}. /clear forgets the conversation, and /exit or Ctrl-D ends it.")
    while (line := _read_turn(at_terminal)).lower() != "/exit":
        if line.lower() == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _answer(arguments, model, model.chat(asked, **settings))
                history = [*asked, {"role": "assistant", "content": answer}]
            except (MoeEdgeError, KeyboardInterrupt) as error:
                if not at_terminal:
                    raise
                say(f"\n{str(error) or 'Stopped.'} That turn is forgotten, and /clear forgets them all.")


def _read_turn(at_terminal: bool) -> str:
    try:
        return input("> " if at_terminal else "").removeprefix("\ufeff").strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        raise MoeEdgeError("The input is not UTF-8 text. Save it as UTF-8.") from None


def _answer(arguments: Namespace, model: Model, generation: Generation) -> str:
    tokens = []
    for token in generation:
        tokens.append(token)
        if not arguments.json:
            print(token.text, end="", flush=True)
    text, timing = "".join(token.text for token in tokens), generation.timing
    rate = timing.decode_tokens / timing.decode_seconds if timing.decode_tokens else None
    bandwidth = rate and rate * generation.bytes_per_token / 1e9
    result = {
        "text": text,
        "token_ids": [token.id for token in tokens],
        "stop_reason": generation.stop_reason,
    }
    speed = {"backend": model.backend, "tokens_per_second": rate, "gigabytes_per_second": bandwidth}
    paging = generation.paging
    report(arguments, result | speed | asdict(timing) | (paging._asdict() if paging else {}), "")

    if generation.stop_reason == "context":
        say(f"Stopped: the context of {model.context_length:,} tokens is full.")
    elif generation.stop_reason == "max_tokens" and "max_tokens" not in arguments:
        say(f"Stopped after {len(tokens):,} tokens. --max-tokens allows more.")
    summary = f"{model.backend}: {len(tokens):,} tokens"
    if rate:
        summary += f" at {rate:,.1f} tokens/s, {bandwidth:,.1f} GB/s"
    if paging:
        summary += (
            f"; expert hits {paging.hit_rate:.1%}, {paging.fetched_per_token / 1e6:,.1f} MB read a token"
        )
    if timing.prefill_tokens:
        prefill_rate = timing.prefill_tokens / timing.prefill_seconds
        summary += f"; prompt {timing.prefill_tokens:,} tokens at {prefill_rate:,.0f} tokens/s"
    say(summary + (f", {timing.cached_tokens:,} more from the cache" if timing.cached_tokens else ""))
    return text
