"""`moeedge cache`"""

from __future__ import annotations

from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import TYPE_CHECKING

import click

from moeedge.cli.options import byte_size, json_option
from moeedge.cli.output import format_table, megabytes, print_result
from moeedge.errors import MoeEdgeError

if TYPE_CHECKING:
    from moeedge.store.inventory import CacheEntry


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--larger-than", type=byte_size, metavar="SIZE", help="Only entries over this size, such as 1GB."
)
@click.option(
    "--remove", is_flag=True, help="Remove these entries. They are made or fetched again when needed."
)
@json_option
def cache(names: tuple[str, ...], larger_than: int | None, remove: bool, as_json: bool) -> None:
    """List or remove what is in the cache.

    A NAME is an entry's id or name, and may have wildcards, such as 'qwen/*'.
    """
    from moeedge.store.inventory import list_entries

    if remove and not names and larger_than is None:
        raise MoeEdgeError("Say what to remove, by NAME or with --larger-than. For everything, give '*'.")
    entries = list_entries()
    for name in names:
        if not any(_matches(entry, name) for entry in entries):
            raise MoeEdgeError(f"The cache has nothing called '{name}'. Run `moeedge cache` to list it.")
    chosen = [
        entry
        for entry in entries
        if any(_matches(entry, name) for name in names or "*")
        and (larger_than is None or entry.bytes > larger_than)
    ]
    for entry in chosen if remove else ():
        entry.remove()
    rows = [(entry.id, megabytes(entry.bytes), entry.kind, entry.name) for entry in chosen]
    table = format_table([("Id", "Size", "Kind", "Name"), *rows], align_right={1}) + "\n\n" if rows else ""
    total = f"{'Removed' if remove else 'In all'}: {megabytes(sum(entry.bytes for entry in chosen))}."
    print_result({"entries": chosen, "removed": remove}, table + total, as_json)


def _matches(entry: CacheEntry, pattern: str) -> bool:
    return any(
        fnmatchcase(x.lower(), pattern.lower()) for x in (entry.id, entry.name, PurePath(entry.name).name)
    )
