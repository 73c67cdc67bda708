"""From a checkpoint's config.json to a spec, with no need for its weights or for torch."""

from pathlib import Path
from typing import Any

import msgspec

from moeedge.errors import MoeEdgeError
from moeedge.model.config import Config
from moeedge.model.families import find_family
from moeedge.model.files import read_json
from moeedge.model.spec import Spec


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    config = Config(read_json(path, dict[str, Any]), str(path))
    method = config.get("quantization_config", dict[str, Any], None)
    if method and method.get("quant_method") != "mxfp4":  # gpt-oss is published in no other form.
        raise MoeEdgeError(
            f"{folder} is already quantised ({method.get('quant_method', 'see quantization_config')}). "
            "Use the original BF16, FP16 or FP32 model."
        )
    return config


def read_spec(config: Config) -> Spec:
    try:
        spec = find_family(config).read_spec(config)
        msgspec.convert(msgspec.to_builtins(spec), Spec)  # msgspec checks ranges only on conversion.
    except ValueError as error:
        raise MoeEdgeError(f"config.json is not supported: {error}. Check it against the original.") from None
    config.refuse_unread()
    return spec
