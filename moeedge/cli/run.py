"""`moeedge run`"""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moeedge.chat.options import EFFORT_BUDGETS, ChatOptions
from moeedge.cli.options import (
    ANY_MODEL,
    PATH,
    backend_options,
    check_exclusive,
    context_option,
    json_option,
    kv_cache_option,
    memory_option,
    model_argument,
    no_speculate_option,
    trust_kernels_option,
)
from moeedge.cli.sampling import describe_sampling, sampling_options
from moeedge.cli.terminal import notify
from moeedge.cli.torchrun import join_ranks
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.runtime.settings import Settings

if TYPE_CHECKING:
    from moeedge.cli.chat import Chat


@click.command(epilog=ANY_MODEL)
@model_argument
@click.option(
    "-p",
    "--prompt",
    help="The prompt. Piped text goes before it. Without a prompt, each line of input is a turn of a chat.",
)
@click.option("--system", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@click.option(
    "--think/--no-think", default=None, help="Switch reasoning on or off. The default is the model's own."
)
@click.option(
    "--reasoning-effort",
    type=click.Choice(list(EFFORT_BUDGETS), case_sensitive=False),
    help="How much the model reasons.",
)
@click.option("--reasoning-budget", type=int, metavar="N", help="The most tokens of reasoning.")
@click.option("--schema", type=PATH, metavar="FILE", help="A JSON schema that the answer must follow.")
@click.option("--tools", type=PATH, metavar="FILE", help="A JSON list of the tools that the model may call.")
@click.option(
    "--tool-choice", metavar="CHOICE", help="auto, none, required, or a tool's name. The default is auto."
)
@click.option(
    "--no-history",
    is_flag=True,
    help="Neither read nor write the file of what you typed in chats. MOEEDGE_NO_HISTORY=1 does the same.",
)
@no_speculate_option
@context_option
@memory_option
@kv_cache_option
@backend_options()
@trust_kernels_option
@click.option(
    "--max-tokens",
    type=int,
    metavar="N",
    help=f"The most tokens in an answer. The default is {Settings.max_tokens:,}, "
    "or the whole context if the model reasons.",
)
@sampling_options
@click.option("--seed", type=int, metavar="N", help="A seed, which makes sampling repeatable.")
@click.option("--stop", multiple=True, help="End the answer before this text. It can be repeated.")
@click.option("--ignore-eos", is_flag=True, help="Continue past the model's end-of-sequence tokens.")
@json_option
def run(
    model: str,
    prompt: str | None,
    system: str | None,
    raw: bool,
    think: bool | None,
    reasoning_effort: str | None,
    reasoning_budget: int | None,
    schema: Path | None,
    tools: Path | None,
    tool_choice: str | None,
    no_history: bool,
    no_speculate: bool,
    context: int | None,
    memory: int | None,
    kv_cache: str | None,
    backend: str | None,
    eager: bool,
    threads: int | None,
    trust_kernels: bool,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Answer a prompt, or chat."""
    from moeedge.chat.constraints import grammar_bytes
    from moeedge.cli.answer_printer import AnswerPrinter
    from moeedge.cli.chat import CANNOT_THINK, Chat
    from moeedge.cli.piped import read_piped_text
    from moeedge.loading import load_reserving

    # Bad values are refused now, before the wait for the model.
    settings = _read_settings(sampling, schema)
    options = _thinking_options(think, reasoning_effort, reasoning_budget) | _tool_options(tools, tool_choice)
    if raw and (prompt is None or system or options):
        raise MoeEdgeError(
            "--raw continues the text of -p. Give -p, and leave out --system, reasoning and tools."
        )
    ranks = join_ranks(model, backend, threads, memory)
    if prompt is not None and (piped := read_piped_text()):
        prompt = f"{piped}\n\n{prompt}" if prompt else piped

    uses_grammars = (schema or tools) and find_spec("llguidance")
    reserve = grammar_bytes if uses_grammars else lambda vocab: 0
    loaded = load_reserving(
        reserve, model, backend, threads, context, eager, memory, None, kv_cache, ranks, trust_kernels
    )
    loaded.scheduler.speculates &= not no_speculate
    if defaults := describe_sampling(loaded.text.sampling, settings):
        notify(defaults)
    keywords: dict[str, Any] = loaded.text.sampling | settings | options
    if raw and prompt is not None:
        generation = loaded.generate(prompt, **keywords)
        printer = AnswerPrinter(loaded, as_json, "max_tokens" in keywords)
        printer.stream(generation)
        printer.finish(generation)
        return

    chat = Chat(loaded, system or "", keywords, as_json)
    if ChatOptions(**options).wants_thinking and not chat.can_think:
        notify(CANNOT_THINK)
    if prompt is None:
        _converse(chat, keep_history=not (no_history or os.environ.get("MOEEDGE_NO_HISTORY")))
    else:
        chat.send(prompt)


def _converse(chat: Chat, keep_history: bool) -> None:
    if sys.stdin and sys.stdin.isatty():
        from moeedge.cli.terminal_chat import TerminalChat

        chat.check()
        TerminalChat(chat, keep_history).run()
    else:
        chat.read_piped_turns()


def _read_settings(sampling: dict[str, Any], schema: Path | None) -> dict[str, Any]:
    from moeedge.cli.json_files import read_schema_file

    settings = _given(**sampling)
    Settings(**settings)
    if schema:
        settings["json_schema"] = read_schema_file(schema)
        import_extra("llguidance", "serve", "--schema")
    return settings


def _thinking_options(think: bool | None, effort: str | None, budget: int | None) -> dict[str, Any]:
    options = _given(thinking=think, reasoning_effort=effort, reasoning_budget=budget)
    ChatOptions(**options)
    on = {"--think": think, "--reasoning-effort": effort not in (None, "none"), "--reasoning-budget": budget}
    off = {
        "--no-think": think is False,
        "--reasoning-effort none": effort == "none",
        "--reasoning-budget 0": budget == 0,
    }
    for pair in product(on.items(), off.items()):
        check_exclusive(dict(pair))
    return options


def _tool_options(path: Path | None, choice: str | None) -> dict[str, Any]:
    from moeedge.chat.tools import read_tools
    from moeedge.cli.json_files import read_tools_file

    if path is None:
        if choice is not None:
            raise click.UsageError("--tool-choice needs --tools.")
        return {}
    tools = read_tools_file(path)
    choices = ["auto", "none", "required", *(tool.name for tool in read_tools(tools))]
    if choice not in (None, *choices):
        raise MoeEdgeError(f"{path} has no tool '{choice}'. Give --tool-choice one of: {', '.join(choices)}.")
    return _given(tools=tools, tool_choice=choice)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
