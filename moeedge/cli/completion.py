"""Tab completion. click supports bash and zsh itself, and this module adds tcsh."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from click.shell_completion import (
    CompletionItem,
    ShellComplete,
    add_completion_class,
    shell_complete,
    split_arg_string,
)

__all__ = ["shell_complete"]


@add_completion_class
class TcshComplete(ShellComplete):
    name = "tcsh"
    # The empty last field stops tcsh from adding a space, so that a path can go on after a folder's name.
    source_template = "complete %(prog_name)s 'p@*@`env %(complete_var)s=tcsh_complete %(prog_name)s`@@'\n"

    def get_completion_args(self) -> tuple[list[str], str]:
        line = os.environ.get("COMMAND_LINE", "")
        words = split_arg_string(line)[1:]
        incomplete = words.pop() if words and not line.endswith(" ") else ""
        return words, incomplete

    def format_completion(self, item: CompletionItem) -> str:
        if item.type == "plain":
            return str(item.value)
        # A tcsh rule gives either words or files, and this rule gives words. So the files are listed here.
        expanded = os.path.expanduser(item.value)  # noqa: PTH111  Path would drop a trailing slash.
        paths = glob.glob(glob.escape(expanded) + "*")  # noqa: PTH207  Path.glob would drop a leading "./".
        return "\n".join(
            item.value + path[len(expanded) :] + ("/" if Path(path).is_dir() else "") for path in paths
        )
