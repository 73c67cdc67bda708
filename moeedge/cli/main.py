"""The `moeedge` command."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from moeedge.cli import bench, build, doctor, evaluate, export, plan, quantize, report, run, serve, verify
from moeedge.errors import MoeEdgeError, explaining_os_errors, say

_COMMANDS = {
    "plan": plan,
    "quantize": quantize,
    "export": export,
    "build": build,
    "run": run,
    "serve": serve,
    "verify": verify,
    "bench": bench,
    "eval": evaluate,
    "report": report,
    "doctor": doctor,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"moeedge {version('moeedge')}", flush=True)
        parser.exit()


class _Completion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, shell: object, *__: object) -> None:
        import shtab

        print(shtab.complete(_with_paths(parser, shtab.FILE), str(shell)), flush=True)
        parser.exit()


def _with_paths(parser: argparse.ArgumentParser, completer: object) -> argparse.ArgumentParser:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _with_paths(command, completer)
        elif action.type is Path or action.dest in ("model", "baseline", "original", "calibration"):
            vars(action)["complete"] = completer
    return parser


def make_parser() -> argparse.ArgumentParser:
    description = "Quantise a Mixture-of-Experts model per expert, and run it fast on small machines."
    parser = argparse.ArgumentParser(prog="moeedge", description=description)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument(
        "--completion", action=_Completion, choices=["bash", "zsh", "tcsh"], help="print a completion script"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(command=module.main)
    return parser


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show_log() -> None:
    logger = logging.getLogger("moeedge")
    logger.handlers = [_Stderr()]
    logger.setLevel(logging.INFO)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows would otherwise refuse most languages.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    show_log()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that half-written files are cleared away.
    try:
        arguments = make_parser().parse_args(argv)
        with explaining_os_errors():
            arguments.command(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        say("\nmoeedge: interrupted.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python's last flush fails too.
        return 141
    except MoeEdgeError as error:
        say(f"moeedge: {error}")
    except MemoryError:
        say("moeedge: out of memory. Close other programs, or use a smaller model.")
    else:
        return 0
    return 1
