"""`moeedge run`"""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from moeedge.cli.options import (
    ANY_MODEL,
    backend_options,
    context_option,
    json_option,
    memory_option,
    model_argument,
)
from moeedge.cli.output import megabytes, print_result
from moeedge.errors import MoeEdgeError
from moeedge.runtime.settings import Settings

if TYPE_CHECKING:
    from moeedge.runtime.generation import Generation
    from moeedge.runtime.model import Model

Messages = list[dict[str, str]]

_PIPE_NOTICE_SECONDS = 2


@click.command(epilog=ANY_MODEL)
@model_argument
@click.option(
    "-p",
    "--prompt",
    help="The prompt. Piped text goes before it. Without a prompt, each line of input is a turn of a chat.",
)
@click.option("--system", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@context_option
@memory_option
@backend_options()
@click.option("--max-tokens", default=Settings.max_tokens, metavar="N", help="The most tokens in an answer.")
@click.option(
    "--temperature",
    default=Settings.temperature,
    metavar="N",
    help="The sampling temperature. 0 always takes the most likely token.",
)
@click.option(
    "--top-k", default=Settings.top_k, metavar="N", help="Sample from the N most likely tokens. 0 keeps all."
)
@click.option(
    "--top-p",
    default=Settings.top_p,
    metavar="N",
    help="Sample from the most likely tokens whose probabilities add up to N.",
)
@click.option(
    "--min-p",
    default=Settings.min_p,
    metavar="N",
    help="Leave out tokens whose probability is less than N times the highest.",
)
@click.option(
    "--repetition-penalty",
    default=Settings.repetition_penalty,
    metavar="N",
    help="A value above 1 makes tokens less likely if they have already appeared.",
)
@click.option("--seed", type=int, metavar="N", help="A seed, which makes sampling repeatable.")
@click.option("--stop", multiple=True, help="End the answer before this text. It can be repeated.")
@click.option("--ignore-eos", is_flag=True, help="Continue past the model's end-of-sequence tokens.")
@json_option
@click.pass_context
def run(
    ctx: click.Context,
    /,
    model: str,
    prompt: str | None,
    system: str | None,
    raw: bool,
    context: int | None,
    memory: int | None,
    backend: str | None,
    eager: bool,
    threads: int | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Answer a prompt, or chat."""
    Settings(**sampling)  # This refuses a bad value now, before the wait for the model.
    if raw and (prompt is None or system):
        raise MoeEdgeError("--raw continues the text of -p. Give -p, and leave out --system.")
    if prompt is not None and (piped := _read_piped()):
        prompt = f"{piped}\n\n{prompt}" if prompt else piped

    from moeedge.loading import load_reserving

    loaded = load_reserving(lambda vocab: 0, model, backend, threads, context, eager, memory, sequences=None)
    default_limit = ctx.get_parameter_source("max_tokens") is ParameterSource.DEFAULT
    printer = _AnswerPrinter(loaded, as_json, default_limit)
    opening = [{"role": "system", "content": system}] if system else []
    if prompt is None:
        _chat(loaded, opening, sampling, printer)
    elif raw:
        printer.stream(loaded.generate(prompt, **sampling))
    else:
        printer.stream(loaded.chat([*opening, {"role": "user", "content": prompt}], **sampling))


def _read_piped() -> str:
    from moeedge.model.files import read_stream

    if not sys.stdin or not sys.stdin.readable() or sys.stdin.isatty():
        return ""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    message = "Waiting for piped text to end. If there is none, add < /dev/null."
    notice = threading.Timer(_PIPE_NOTICE_SECONDS, lambda: click.echo(message, err=True))
    notice.start()
    try:
        return read_stream(sys.stdin, "The piped text").strip("\n")
    finally:
        notice.cancel()


def _chat(model: Model, opening: Messages, sampling: dict[str, Any], printer: _AnswerPrinter) -> None:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing.
        hint = "/clear forgets the conversation, and /exit or Ctrl-D ends it."
        click.echo(f"Chatting on {model.backend}. {hint}", err=True)
    history = opening
    while (line := _read_turn(at_terminal)).lower() != "/exit":
        if line.lower() == "/clear":
            history = opening
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                answer = printer.stream(model.chat(messages, **sampling))
                history = [*messages, {"role": "assistant", "content": answer}]
            except (MoeEdgeError, KeyboardInterrupt) as error:
                if not at_terminal:
                    raise
                cause = str(error) or "Stopped."
                click.echo(f"\n{cause} That turn is forgotten, and /clear forgets them all.", err=True)


def _read_turn(at_terminal: bool) -> str:
    try:
        return input("> " if at_terminal else "").removeprefix("\ufeff").strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        raise MoeEdgeError("The input is not UTF-8 text. Save it as UTF-8.") from None


@dataclass
class _AnswerPrinter:
    model: Model
    as_json: bool
    default_limit: bool  # True if the user did not set --max-tokens, and so may not know of the limit.

    def stream(self, generation: Generation[Any]) -> str:
        """Prints an answer while it is generated, then its speed on stderr. Returns the answer's text."""
        tokens = []
        for token in generation:
            tokens.append(token)
            if not self.as_json:
                # Without `color`, click would remove escape codes from an answer that is redirected.
                click.echo(token.text, nl=False, color=True)
        text = "".join(token.text for token in tokens)
        timing = generation.timing
        rate = timing.decode_tokens / timing.decode_seconds if timing.decode_tokens else None
        bandwidth = rate and rate * generation.bytes_per_token / 1e9
        result = {
            "text": text,
            "token_ids": [token.id for token in tokens],
            "stop_reason": generation.stop_reason,
            "backend": self.model.backend,
            "tokens_per_second": rate,
            "gigabytes_per_second": bandwidth,
            **asdict(timing),
            **(generation.paging._asdict() if generation.paging else {}),
        }
        print_result(result, "", self.as_json)  # As text, this only ends the answer's last line.

        if generation.stop_reason == "context":
            click.echo(f"Stopped: the context of {self.model.context_length:,} tokens is full.", err=True)
        elif generation.stop_reason == "max_tokens" and self.default_limit:
            click.echo(f"Stopped after {len(tokens):,} tokens. --max-tokens allows more.", err=True)
        speed = f" at {rate:,.1f} tokens/s, {bandwidth:,.1f} GB/s" if rate else ""
        click.echo(f"{self.model.backend}: {len(tokens):,} tokens{speed}{_details(generation)}", err=True)
        return text


def _details(generation: Generation[Any]) -> str:
    """Describes the expert cache and the prefill, for the end of the line that follows an answer."""
    text = ""
    if paging := generation.paging:
        text += f"; expert hits {paging.hit_rate:.1%}, {megabytes(paging.fetched_per_token)} read a token"
    timing = generation.timing
    if timing.prefill_tokens:
        rate = timing.prefill_tokens / timing.prefill_seconds
        text += f"; prompt {timing.prefill_tokens:,} tokens at {rate:,.0f} tokens/s"
    if timing.cached_tokens:
        text += f", {timing.cached_tokens:,} more from the cache"
    return text
