"""The sampling options, whose defaults come from the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import click

from moeedge.cli.options import F
from moeedge.runtime.settings import Settings

_HELP = {
    "temperature": "The sampling temperature. 0 always takes the most likely token.",
    "top_k": "Sample from the N most likely tokens. 0 keeps all.",
    "top_p": "Sample from the most likely tokens whose probabilities add up to N.",
    "min_p": "Leave out tokens whose probability is less than N times the highest.",
    "repetition_penalty": "A value above 1 makes tokens less likely if they have already appeared.",
    "presence_penalty": "Subtract N from the logit of each token that is already in the answer.",
}


def sampling_options(command: F) -> F:
    """Adds the options for which a model may have defaults. One that is not given has the value None."""
    for name, text in reversed(_HELP.items()):
        fallback = getattr(Settings, name)
        command = click.option(
            f"--{name.replace('_', '-')}",
            type=type(fallback),
            metavar="N",
            help=f"{text} The default is the model's own, or {fallback:g}.",
        )(command)
    return command


def describe_sampling(defaults: Mapping[str, float], given: Collection[str] = ()) -> str:
    """Names the model's `defaults`, except those that were `given`. Returns no text if none is left."""
    used = [f"{name} {defaults[name]:g}" for name in _HELP if name in defaults and name not in given]
    return f"Sampling defaults from the model: {', '.join(used)}." if used else ""
