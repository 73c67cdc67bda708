"""One file per `model_type`. A family maps config keys and tensor names; it has no forward pass."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Container
from typing import Protocol, cast

from moeedge.errors import MoeEdgeError
from moeedge.model.config import Config
from moeedge.model.families._common import Source
from moeedge.model.spec import Spec


class Family(Protocol):
    def read_spec(self, config: Config) -> Spec: ...

    def layer_sources(
        self, config: Config, spec: Spec, index: int, stored: Container[str]
    ) -> dict[str, Source]: ...


def find_family(config: Config) -> Family:
    known = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    name = config.get("model_type", str)
    if name not in known:
        raise MoeEdgeError(f"The model family '{name}' is not supported. Use one of: {', '.join(known)}.")
    return cast(Family, importlib.import_module(f"{__name__}.{name}"))
