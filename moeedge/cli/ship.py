"""`moeedge ship`"""

from __future__ import annotations

from pathlib import Path

import click

import moeedge
from moeedge.cli.options import (
    ANY_MODEL,
    PATH_OR_NAME,
    json_option,
    model_argument,
    output_option,
    trust_kernels_option,
)
from moeedge.cli.output import megabytes, print_result


@click.command(epilog=ANY_MODEL)
@model_argument
@output_option("DIR", "the folder", default="NAME-ship")
@click.option(
    "--target",
    type=PATH_OR_NAME,
    metavar="NAME|FILE",
    help="The device to build for. The default is the bundle's.",
)
@click.option(
    "--python", metavar="3.N", help="The device's Python. The default is 3.10 for an Orin, or 3.12."
)
@click.option(
    "--machine", metavar="aarch64|x86_64", help="The device's processor. The default follows the target."
)
@trust_kernels_option
@json_option
def ship(
    model: str,
    output: Path | None,
    target: str | None,
    python: str | None,
    machine: str | None,
    trust_kernels: bool,
    as_json: bool,
) -> None:
    """Make a folder that installs and runs on a device with no network."""
    made = moeedge.ship(
        model, output, target=target, python=python, machine=machine, trust_kernels=trust_kernels
    )
    text = (
        f"Wrote {made.output}: {megabytes(made.bytes)}, for '{made.target}' with Python {made.python} on "
        f"{made.machine}.\nCopy it to the device, and run `sh install.sh` in it."
    )
    print_result(made, text, as_json)
