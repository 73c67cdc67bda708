"""Qwen3.5 and Qwen3.6 MoE as published, with a vision model that is left out."""

from collections.abc import Collection, Container

from moeedge.model.config import Config
from moeedge.model.families import qwen3_5_moe_text as text
from moeedge.model.families._tensors import Sources
from moeedge.model.spec import Layer, Spec

OUTER_SOURCES, skipped = text.OUTER_SOURCES, text.skipped


def read_spec(config: Config) -> Spec:
    section = config.section("text_config")
    spec = text.read_spec(section, tied=config.get("tie_word_embeddings", bool, False))
    section.refuse_unread()
    return spec


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    return text.layer_sources(config.section("text_config"), spec, index, stored)


def read_mtp(config: Config, spec: Spec, stored: Collection[str]) -> tuple[Layer, Sources] | None:
    return text.read_mtp(config.section("text_config"), spec, stored)
