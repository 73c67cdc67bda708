"""`moeedge push`"""

from __future__ import annotations

import click

import moeedge
from moeedge.cli.options import json_option, model_argument
from moeedge.cli.output import megabytes, print_result


@click.command()
@model_argument
@click.argument("name")
@click.option("--public", is_flag=True, help="Let anyone download it. By default it is private.")
@json_option
def push(model: str, name: str, public: bool, as_json: bool) -> None:
    """Publish a quantised model or a bundle on Hugging Face.

    MODEL is its folder, and NAME is the repository, as owner/model.
    """
    pushed = moeedge.push(model, name, public=public)
    access = "private" if pushed.private else "public"
    text = f"Pushed {megabytes(pushed.bytes)} to {pushed.url}, which is {access}. Try: moeedge run {name}"
    print_result(pushed, text, as_json)
