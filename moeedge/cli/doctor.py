"""`moeedge doctor`"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from moeedge.cli.options import json_option
from moeedge.cli.output import format_table, print_result

if TYPE_CHECKING:
    from moeedge.measure.doctor import Diagnosis


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show what this machine can run, and how to install the rest."""
    from moeedge.measure.doctor import diagnose

    diagnosis = diagnose()
    rows = machine_rows(diagnosis)
    for title, abilities in [("Back ends", diagnosis.backends), ("Commands", diagnosis.tools)]:
        rows += [(), (title,)]
        rows += [
            (f"  {name}", "yes" if each.usable else "no", each.detail) for name, each in abilities.items()
        ]
    print_result(diagnosis, format_table(rows), as_json)


def machine_rows(machine: Diagnosis) -> list[tuple[str, ...]]:
    values = {
        "System": f"{machine.system}, {machine.cores} cores, {machine.memory_gb} GB",
        "Board": machine.board,
        "GPU": machine.gpu or "none found",
        "Driver": machine.driver,
        "JetPack": machine.jetpack,
        "Power mode": ". ".join(filter(None, [machine.power_mode, machine.power_advice])),
        "Target": machine.target,
        "Libraries": ", ".join(f"{name} {version}" for name, version in machine.libraries.items() if version),
    }
    return [(label, value) for label, value in values.items() if value]
