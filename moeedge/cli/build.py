"""`moeedge build`"""

from __future__ import annotations

from pathlib import Path

import click

import moeedge
from moeedge.cli.options import PATH_OR_NAME, json_option, model_argument, output_option, trust_kernels_option
from moeedge.cli.output import megabytes, print_result
from moeedge.runtime.settings import BUNDLE_BACKENDS


@click.command()
@model_argument
@output_option("BUNDLE", "the bundle", default="NAME-TARGET")
@click.option(
    "--target",
    type=PATH_OR_NAME,
    metavar="NAME|FILE",
    help="The device: a name such as cpu, orin or rtx, or a .toml file. The default is this machine.",
)
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BUNDLE_BACKENDS, case_sensitive=False),
    multiple=True,
    help="A back end to build. It can be repeated. The default depends on the target.",
)
@trust_kernels_option
@json_option
def build(
    model: str,
    output: Path | None,
    target: str | None,
    backends: tuple[str, ...],
    trust_kernels: bool,
    as_json: bool,
) -> None:
    """Build a bundle, which is a model made ready for a device.

    MODEL is a quantised model or a checkpoint. Give an export or a GPU bundle to add TensorRT engines to it.
    """
    bundle = moeedge.build(model, output, target=target, backend=backends, trust_kernels=trust_kernels)
    text = f"Wrote {bundle.output}: {megabytes(bundle.bytes)}"
    text += f", for '{bundle.target}' ({', '.join(bundle.backends)})"
    if bundle.engines:
        text += f", with {bundle.engines:,} engines of {megabytes(bundle.engine_bytes)}"
    print_result(bundle, f"{text}.", as_json)
