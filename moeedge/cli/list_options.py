"""Options that take several values, such as `--depths 0 512 2048`. click has no such option of its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_OPEN_OPTION = f"{__name__}.open_option"  # The list option that the next value would belong to.
_OPTION = re.compile(r"-\D")  # A negative number is a value, and so is a lone "-".


class ListOption(click.Option):
    """An option that takes every value up to the next option. Its command must be a `ListCommand`."""

    def __init__(self, names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(names, multiple=True, **kwargs)


class ListCommand(click.Command):
    """A command that rewrites `--depths 0 512` as `--depths 0 --depths 512` before click parses it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name: each for each in self.params if isinstance(each, ListOption) for name in each.opts}
        end = args.index("--") if "--" in args else len(args)
        rewritten: list[str] = []
        last_option = ""
        for arg in args[:end]:
            if _OPTION.match(arg):
                last_option = arg
            elif last_option in options and rewritten[-1] != last_option:
                rewritten.append(last_option)
            rewritten.append(arg)
        ctx.meta[_OPEN_OPTION] = options.get(last_option)
        return super().parse_args(ctx, rewritten + args[end:])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """click completes only the first value of an option, so this completes the later ones."""
        option: ListOption | None = ctx.meta.get(_OPEN_OPTION)
        if option and not incomplete.startswith("-"):
            return option.shell_complete(ctx, incomplete)
        return super().shell_complete(ctx, incomplete)
