"""From a checkpoint's config.json to a spec, with no need for its weights or for torch."""

from pathlib import Path
from typing import Any

import msgspec

from moeedge.errors import MoeEdgeError
from moeedge.model.config import Config
from moeedge.model.families import find_family
from moeedge.model.files import read_json
from moeedge.model.schemes import read_scheme
from moeedge.model.spec import Spec


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    config = Config(read_json(path, dict[str, Any]), str(path))
    read_scheme(config)  # This refuses a scheme that cannot be read.
    return config


def read_spec(config: Config) -> Spec:
    try:
        spec = find_family(config).read_spec(config)
        msgspec.convert(msgspec.to_builtins(spec), Spec)  # msgspec checks ranges only on conversion.
    except ValueError as error:
        raise MoeEdgeError(f"config.json is not supported: {error}. Check it against the original.") from None
    config.refuse_unread()
    return spec
