"""Say what this machine can run, and how to get the rest."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from moeedge.cli.shared import report, table

if TYPE_CHECKING:
    from moeedge.measure.doctor import Diagnosis


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def main(arguments: Namespace) -> None:

    from moeedge.measure.doctor import diagnose

    found = diagnose()
    sections = [table(describe_machine(found))]
    for title, abilities in (("Back ends", found.backends), ("Commands", found.tools)):
        rows = {
            f"  {name}": f"{'yes' if each.usable else 'no '}  {each.detail}"
            for name, each in abilities.items()
        }
        sections.append(f"{title}\n{table(rows)}")
    report(arguments, found, "\n\n".join(sections))


def describe_machine(found: Diagnosis) -> dict[str, str]:
    lines = {
        "System": f"{found.system}, {found.cores} cores, {found.memory_gb} GB",
        "Board": found.board,
        "GPU": found.gpu or "none found",
        "Driver": found.driver,
        "JetPack": found.jetpack,
        "Power mode": ". ".join(filter(None, [found.power_mode, found.power_advice])),
        "Target": found.target,
        "Libraries": ", ".join(f"{name} {version}" for name, version in found.libraries.items() if version),
    }
    return {name: value for name, value in lines.items() if value}
