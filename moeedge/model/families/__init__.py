"""One file per `model_type`. A family maps config keys and tensor names; it has no forward pass."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Protocol, cast

from moeedge.errors import MoeEdgeError
from moeedge.model.config import Config
from moeedge.model.families._tensors import Shapes, Sources
from moeedge.model.spec import Spec


class Family(Protocol):
    """A family's module. Besides these two functions, it may define:

    - OUTER_SOURCES: its own sources for the embedding, the final norm or the head.
    - skipped: a function of the config that gives the prefixes of tensors that are not read.
    - read_mtp: a function that finds an MTP head among the tensors whose names start with "mtp.".
    - EXPERTS_HAVE_INPUTS_FIRST: true if stacked experts are stored as [experts, inputs, outputs].
    """

    def read_spec(self, config: Config) -> Spec: ...

    def layer_sources(self, config: Config, spec: Spec, index: int, stored: Shapes) -> Sources: ...


def known_families() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def find_family(config: Config) -> Family:
    name, known = config.get("model_type", str), known_families()
    if name.startswith("qwen4"):
        raise MoeEdgeError(
            f"The model family '{name}' is not supported. It needs four residual streams, sparse attention "
            "and an n-gram table, which moeedge lacks. The newest Qwen that runs is qwen3_5_moe."
        )
    if name not in known:
        raise MoeEdgeError(f"The model family '{name}' is not supported. Use one of: {', '.join(known)}.")
    return cast(Family, importlib.import_module(f"{__name__}.{name}"))
