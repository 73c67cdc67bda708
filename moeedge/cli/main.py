"""The `moeedge` command: its subcommands, and the exit status for each way in which it can end."""

from __future__ import annotations

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from moeedge.cli.bench import bench
from moeedge.cli.build import build
from moeedge.cli.cache import cache
from moeedge.cli.doctor import doctor
from moeedge.cli.evaluate import evaluate
from moeedge.cli.export import export
from moeedge.cli.info import info
from moeedge.cli.plan import plan
from moeedge.cli.push import push
from moeedge.cli.quantize import quantize
from moeedge.cli.report import report
from moeedge.cli.run import run
from moeedge.cli.serve import serve
from moeedge.cli.ship import ship
from moeedge.cli.verify import verify
from moeedge.errors import MoeEdgeError, explaining_os_errors
from moeedge.logs import log_to_stderr
from moeedge.version import VERSION

_MAKING = plan, quantize, export, build, push, ship
_CHECKING = verify, bench, evaluate, report
_PROGRAM = "moeedge"
# The completion script sets this variable when it calls the program for suggestions.
_COMPLETE_VARIABLE = "_MOEEDGE_COMPLETE"

# A shell reports these statuses for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _OrderedGroup(click.Group):
    """A group whose help lists the commands in the order in which they are used, not by name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _complete(instruction: str) -> int:
    from moeedge.cli.completion import shell_complete

    return shell_complete(cli, {}, _PROGRAM, _COMPLETE_VARIABLE, instruction)


def _print_completion_script(ctx: click.Context, _: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing:
        ctx.exit(_complete(f"{shell}_source"))


@click.group(
    cls=_OrderedGroup,
    commands=[*_MAKING, run, serve, *_CHECKING, info, cache, doctor],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.version_option(VERSION, message="%(prog)s %(version)s")
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "tcsh"]),
    callback=_print_completion_script,
    is_eager=True,
    expose_value=False,
    help="Print a tab completion script and exit.",
)
def cli() -> None:
    """Quantise a Mixture-of-Experts model per expert, and run it fast on small machines."""


def show_log() -> None:
    """Shows the library's progress messages and warnings on stderr."""
    log_to_stderr(logging.INFO)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, which is `sys.argv[1:]` by default, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, the default encoding of a pipe cannot hold most languages.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    show_log()
    # SIGTERM then acts like Ctrl-C, so that half-written files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with explaining_os_errors():
            return _invoke(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        _print_last_message("\nmoeedge: interrupted.")
        return _INTERRUPTED
    except MoeEdgeError as error:
        _print_last_message(f"moeedge: {error}")
        return 1
    except MemoryError:
        _print_last_message("moeedge: out of memory. Close other programs, or use a smaller model.")
        return 1
    finally:
        _discard_unwritable_output()


def _invoke(args: list[str]) -> int:
    """This takes the place of `cli.main`, which exits with status 1 on a closed pipe."""
    if instruction := os.environ.get(_COMPLETE_VARIABLE):
        return _complete(instruction)
    try:
        with cli.make_context(_PROGRAM, args) as ctx:
            cli.invoke(ctx)
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    return 0


def _print_last_message(message: str) -> None:
    with suppress(OSError):  # If stderr is closed, the exit status must still give the first cause.
        click.echo(message, err=True)


def _discard_unwritable_output() -> None:
    """Python flushes both streams as it exits. If that fails, it changes the exit status to 120."""
    for stream in filter(None, [sys.stdout, sys.stderr]):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
