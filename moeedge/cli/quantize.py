"""`moeedge quantize`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

import moeedge
from moeedge.cli.list_options import ListCommand, ListOption
from moeedge.cli.options import (
    PATH_OR_NAME,
    byte_size,
    check_exclusive,
    context_option,
    json_option,
    output_option,
    reserve_option,
)
from moeedge.cli.output import megabytes, print_result
from moeedge.errors import MoeEdgeError

if TYPE_CHECKING:
    from moeedge.api.quantize import QuantisedModel

_MAX_LISTED_EXPERTS = 8


@click.command(cls=ListCommand)
@click.argument("model", type=PATH_OR_NAME, required=False, metavar="MODEL")
@output_option("DIR", "the quantised model", default="NAME-int4")
@click.option("--adapter", type=PATH_OR_NAME, help="A LoRA adapter to merge, as PEFT saves it.")
@click.option(
    "--per-expert-awq", is_flag=True, help="Give every expert its own AWQ scales. This is the default."
)
@click.option("--shared-awq", is_flag=True, help="Share the gate and up scales among the experts of a layer.")
@click.option(
    "--rtn", is_flag=True, help="Round to nearest, with no calibration. This is quick, but less accurate."
)
@click.option(
    "--bits",
    type=float,
    metavar="N",
    help="The average width of the weights, from 2 to 8. The default is 4.2.",
)
@click.option(
    "--calibration",
    cls=ListOption,
    type=PATH_OR_NAME,
    metavar="PATH...",
    help="Files or folders of your own calibration text, as plain text, JSON or JSON Lines.",
)
@click.option(
    "--max-size", type=byte_size, metavar="SIZE", help="A limit on the result's size, such as 822MB or 4GiB."
)
@click.option(
    "--max-read", type=byte_size, metavar="SIZE", help="A limit on the weights read for each token."
)
@click.option(
    "--target",
    type=PATH_OR_NAME,
    metavar="NAME|FILE",
    help="A device, such as orin-nx. If the model would not fit there, it gets the most bits that do.",
)
@context_option
@reserve_option
@click.option(
    "--effort",
    type=click.Choice(["normal", "high"], case_sensitive=False),
    default="normal",
    help="High takes about twice as long, and is a little more accurate.",
)
@click.option(
    "--expert-tokens",
    type=int,
    metavar="N",
    help="Sample calibration text until an average expert has this many tokens. The default is 8192.",
)
@click.option(
    "--device", metavar="cpu|cuda|cuda:N", help="Where to compute. The default is a GPU if there is one."
)
@click.option(
    "--stream/--no-stream",
    default=None,
    help="Fetch each layer when it is needed, and then drop it. The default depends on the free disk.",
)
@json_option
def quantize(
    model: str | None,
    output: Path | None,
    adapter: str | None,
    per_expert_awq: bool,
    shared_awq: bool,
    rtn: bool,
    bits: float | None,
    calibration: tuple[str, ...],
    max_size: int | None,
    max_read: int | None,
    target: str | None,
    context: int | None,
    reserve: int | None,
    effort: str,
    expert_tokens: int | None,
    device: str | None,
    stream: bool | None,
    as_json: bool,
) -> None:
    """Quantise a Hugging Face model.

    MODEL is a Hugging Face name or a checkpoint's folder.
    """
    check_exclusive({"--per-expert-awq": per_expert_awq, "--shared-awq": shared_awq, "--rtn": rtn})
    if model is None:
        if len(calibration) < 2:
            raise MoeEdgeError("Name the model to quantise: a Hugging Face name or a checkpoint's folder.")
        # In `--calibration a.txt MODEL`, the option has taken the model as its last value.
        model = calibration[-1]
        calibration = calibration[:-1]
    result = moeedge.quantize(
        model,
        output,
        method="rtn" if rtn else "shared-awq" if shared_awq else "per-expert-awq",
        bits=bits,
        calibration=calibration,
        max_size=max_size,
        max_read=max_read,
        target=target,
        context=context,
        reserve=reserve,
        effort=effort,
        expert_tokens=expert_tokens,
        adapter=adapter,
        device=device,
        stream=stream,
    )
    if result is not None:  # Under torchrun, only the first rank has a result.
        print_result(result, _summarise(result), as_json)


def _summarise(result: QuantisedModel) -> str:
    widths = ", ".join(f"{count:,} at {bits} bits" for bits, count in result.widths.items())
    lines = [
        f"Wrote {result.output}: {megabytes(result.bytes)}, {result.bits:g} bits, {result.method}, "
        f"{result.calibration_tokens:,} calibration tokens.",
        f"Matrices: {widths}. A token reads about {megabytes(result.bytes_per_token)}.",
        f"Rounding changes a typical matrix's outputs by {result.rounding_error:.1%}.",
    ]
    if result.super_experts:
        lines.append(f"Super experts, kept at 8 bits: {_list_experts(result.super_experts)}.")
    if result.starved_experts:
        starved = _list_experts(result.starved_experts)
        lines.append(f"Experts with too few tokens, which used their layer's statistics: {starved}.")
    return "\n".join(lines)


def _list_experts(experts: list[tuple[int, int]]) -> str:
    listed = ", ".join(f"layer {layer} expert {expert}" for layer, expert in experts[:_MAX_LISTED_EXPERTS])
    more = len(experts) - _MAX_LISTED_EXPERTS
    return f"{listed} and {more} more (see --json)" if more > 0 else listed
