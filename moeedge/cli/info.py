"""`moeedge info`"""

from __future__ import annotations

import click

from moeedge.cli.options import ANY_MODEL, json_option, model_argument
from moeedge.cli.output import format_table, print_result


@click.command(epilog=ANY_MODEL)
@model_argument
@json_option
def info(model: str, as_json: bool) -> None:
    """Describe a model or a bundle. No weights are read or downloaded."""
    from msgspec.structs import replace

    from moeedge.measure.random_model import manifest_for
    from moeedge.measure.summary import describe
    from moeedge.model.architecture import read_config, read_spec
    from moeedge.quant.identity import text_identity
    from moeedge.sources import find_manifest, locate_checkpoint

    if not (manifest := find_manifest(model)):
        files, origin = locate_checkpoint(model)
        manifest = manifest_for(read_spec(read_config(files.base)))
        manifest = replace(manifest, origin=origin, text=text_identity(files)[1])
    summary = describe(manifest)
    # A manifest may come from a stranger, and its text must not control the terminal.
    rows = [(key, "".join(filter(str.isprintable, value))) for key, value in summary.rows()]
    print_result(summary, format_table(rows), as_json)
