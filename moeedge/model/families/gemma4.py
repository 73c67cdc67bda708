"""Gemma 4 as published, with models for vision and audio that are left out."""

from collections.abc import Container

from moeedge.model.config import Config
from moeedge.model.families import gemma4_text as text
from moeedge.model.families._tensors import Sources
from moeedge.model.spec import Spec


def skipped(config: Config) -> tuple[str, ...]:
    return "model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."


def read_spec(config: Config) -> Spec:
    section = config.section("text_config")
    spec = text.read_spec(section, tied=config.get("tie_word_embeddings", bool, True))
    section.refuse_unread()
    return spec


def layer_sources(config: Config, spec: Spec, index: int, stored: Container[str]) -> Sources:
    return text.layer_sources(config.section("text_config"), spec, index, stored)
