"""The ways in which a checkpoint may already be quantised, from its config. It needs no torch."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, NoReturn

from moeedge.errors import MoeEdgeError
from moeedge.model.config import Config

_GROUP = 64  # A scale must cover whole groups of this many inputs, for its codes to be kept.


class Scheme(NamedTuple):
    method: Literal["fp8", "mxfp4", "gptq", "awq", "compressed-tensors"]
    bits: int
    keeps_codes: bool = False  # Whether moeedge's format can hold the weights with no second rounding.
    symmetric: bool = True
    group: int = -1  # The inputs that share a scale. With -1, all do.
    block: tuple[int, int] | None = None  # The outputs and inputs that share an FP8 scale.
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus 1.

    @property
    def width(self) -> int:
        """The bits that hold a code minus its zero point."""
        return self.bits + (not self.symmetric)


def read_scheme(config: Config) -> Scheme | None:
    section = config.section("quantization_config")
    if not section:
        return None
    match method := section.get("quant_method", str, "unnamed").lower():
        case "mxfp4":
            return Scheme("mxfp4", 4)
        case "fp8":
            return Scheme("fp8", 8, block=section.get("weight_block_size", tuple[int, int], None))
        case "gptq":
            layout = section.get("checkpoint_format", str, section.get("format", str, "gptq")).lower()
            if layout not in ("gptq", "gptq_v2"):
                _refuse(f"gptq, as {layout}")
            # A rule that starts with "-:" only leaves modules unquantised.
            if not all(rule.startswith("-:") for rule in section.get("dynamic", dict[str, Any], {})):
                _refuse("gptq, with mixed settings")
            reordered = section.get("desc_act", bool, False) and not section.get("static_groups", bool, False)
            found = _integers("gptq", section, "bits", section.get("sym", bool, True), reordered)
            return found._replace(zeros_less_one=layout == "gptq")
        case "awq":
            if (layout := section.get("version", str, "gemm").lower()) != "gemm":
                _refuse(f"awq, as {layout}")
            return _integers("awq", section, "bits", symmetric=False)
        case "compressed-tensors":
            return _compressed_tensors(section)
    _refuse(method)


def _compressed_tensors(section: Config) -> Scheme:
    groups = section.get("config_groups", dict[str, dict[str, Any]], {}).values()
    weights = [group.get("weights") or {} for group in groups]
    if (
        not weights
        or any(each != weights[0] for each in weights)
        or section.get("transform_config", Any, None)
    ):
        _refuse("compressed-tensors, with mixed settings or transforms")
    own = Config(weights[0], "'weights' in 'quantization_config'")
    match layout := section.get("format", str, "dense"):
        case "float-quantized" | "naive-quantized" if own.get("type", str, "int") == "float":
            return Scheme("fp8", 8, block=own.get("block_structure", tuple[int, int], None))
        case "pack-quantized":
            reordered = own.get("actorder", Any, None) in (True, "group", "dynamic")
            return _integers(
                "compressed-tensors", own, "num_bits", own.get("symmetric", bool, True), reordered
            )
    _refuse(f"compressed-tensors, as {layout}")


def _integers(
    method: Any, section: Config, bits_key: str, symmetric: bool, reordered: bool = False
) -> Scheme:
    bits, group = section.get(bits_key, int), section.get("group_size", int, -1)
    if bits not in ((4,) if method == "awq" else (4, 8)):
        _refuse(f"{method}, with {bits} bits")
    keeps_codes = (group <= 0 or group % _GROUP == 0) and not reordered and (symmetric or bits == 4)
    return Scheme(method, bits, keeps_codes, symmetric, group)


def _refuse(what: str) -> NoReturn:
    raise MoeEdgeError(
        f"This model is already quantised ({what}), in a way that moeedge cannot read. Use the original "
        "model, or a release in FP8, or one of 4 or 8 bits from GPTQ, AWQ or compressed-tensors."
    )
