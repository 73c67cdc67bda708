"""How commands print their results."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence

import click

_COLUMN_GAP = "   "


def print_result(result: object, text: str, as_json: bool) -> None:
    """Prints either `result` as one line of JSON, or `text` for a person to read."""
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(result)) if as_json else text)


def format_table(rows: Iterable[Sequence[str]], align_right: Collection[int] = ()) -> str:
    """Lines up the cells in columns. `align_right` holds the indices of the columns that align right.

    Rows may differ in length. The last cell of a row runs on freely unless it aligns right, so a row of one
    cell is a heading, and an empty row is a blank line.
    """
    rows = list(rows)
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if column < len(row) - 1 or column in align_right:
                widths[column] = max(widths.get(column, 0), len(cell))

    def pad(column: int, cell: str) -> str:
        width = widths.get(column, 0)
        return cell.rjust(width) if column in align_right else cell.ljust(width)

    return "\n".join(_COLUMN_GAP.join(pad(*cell) for cell in enumerate(row)).rstrip() for row in rows)


def megabytes(count: float, decimals: int = 1) -> str:
    return f"{count / 1e6:,.{decimals}f} MB"
