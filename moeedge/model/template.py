"""Turning messages into tokens through the checkpoint's chat template."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.text import TextSettings, encode_start

Message = Mapping[str, Any]
MAX_DEPTH = 64


class Verbatim(str):
    """Text of moeedge's own making, whose control tokens are meant."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        added = tokenizer.get_added_tokens_decoder().items()
        self.controls: dict[int, str] = {id: token.content for id, token in added if token.special}
        self._control = re.compile("|".join(map(re.escape, self.controls.values())) or "(?!)")

    def encode(
        self,
        messages: Sequence[Message],
        limit: int,
        *,
        open_answer: bool = True,
        options: Mapping[str, Any] = {},
    ) -> list[int]:
        """The first `limit` tokens. A control token spelled out in a message stays text, so it cannot
        end or forge a turn. `options` are the template's other variables, such as its tools."""
        _check(messages)
        fence = secrets.token_hex(16)

        def fenced(value: Any, depth: int = 0) -> Any:
            if depth > MAX_DEPTH:
                raise MoeEdgeError(f"The messages or tools are nested over {MAX_DEPTH} deep. Flatten them.")
            if isinstance(value, Mapping):
                return {fenced(key): fenced(each, depth + 1) for key, each in value.items()}
            if isinstance(value, list):
                return [fenced(each, depth + 1) for each in value]
            plain = isinstance(value, str) and not isinstance(value, Verbatim)
            return self._control.sub(rf"{fence}\g<0>{fence}", value) if plain else value

        turns = [{**message, "role": message["role"].lower()} for message in messages]
        text = self._render(fenced({**options, "messages": turns}) | {"add_generation_prompt": open_answer})
        check_unicode(text)
        ids: list[int] = []
        for index, piece in enumerate(text.split(fence)):
            tokenizer = self._literal_tokenizer if index % 2 else self._tokenizer
            ids += encode_start(tokenizer, piece, limit - len(ids), add_special_tokens=False)
            if len(ids) == limit:
                break
        return ids

    def _render(self, variables: dict[str, Any]) -> str:
        if self._settings.chat_template is None:
            raise MoeEdgeError("This model has no chat template. Use `generate`, or `run --raw`.")
        try:
            return self._template.render(variables | self._settings.template_tokens)
        except Exception as error:  # A template is the model's own program, and can fail in any way.
            raise MoeEdgeError(f"The model's chat template failed: {error}. Check the messages.") from None

    @cached_property
    def _template(self) -> Template:
        """Templates are written for transformers, so these are its settings and helpers."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(
            value, **{"ensure_ascii": False} | style
        )
        helpers = {"raise_exception": _reject, "strftime_now": lambda form: datetime.now().strftime(form)}
        # The `generation` tag only marks what to train on.
        source = re.sub(
            r"({%-?\s*(?:end)?)generation(?=\s*-?%})", r"\1with", self._settings.chat_template or ""
        )
        return sandbox.from_string(source, helpers)

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise MoeEdgeError("The text is not valid Unicode. Pass it as UTF-8.") from None


def _check(messages: Sequence[Message]) -> None:
    def is_message(message: object) -> bool:
        return isinstance(message, Mapping) and all(
            isinstance(message.get(k), str) for k in ("role", "content")
        )

    if not messages or not all(map(is_message, messages)):
        raise MoeEdgeError('Messages must be a list like [{"role": "user", "content": "Hello"}].')
    for message in messages:
        if not re.fullmatch(r"\w+", message["role"]):
            raise MoeEdgeError(f"{message['role']!r} is not a role. Use 'system', 'user' or 'assistant'.")


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)
