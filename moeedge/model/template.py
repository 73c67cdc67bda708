"""Turning messages into tokens through the checkpoint's chat template."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError, TooLong
from moeedge.model.text import TextSettings, encode_start

Message = Mapping[str, Any]
MAX_DEPTH = 64
_PROBE_CHARACTERS = 200
_SPARE_CONTROLS = 4096
# Many templates skip a message whose role they do not know. These roles are then tried, until it is kept.
_OTHER_ROLES = {
    "tool": ("tool_response", "ipython", "user"),
    "function": ("tool", "tool_response", "ipython", "user"),
    "developer": ("system", "user"),
    "system": ("user",),
}


class TemplateFailed(MoeEdgeError):
    """The template refused the messages or the tools, or could not handle them."""


class Markup(str):
    """Text whose parts are in turn moeedge's own and a user's. Only moeedge's may hold special tokens."""

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> Markup:
        markup = super().__new__(cls, "".join(parts))
        markup.parts = parts
        return markup


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        added = tokenizer.get_added_tokens_decoder().items()
        self.controls: dict[int, str] = {id: token.content for id, token in added if token.special}
        self._control = re.compile("|".join(map(re.escape, self.controls.values())) or "(?!)")
        self._control_ids = {text: id for id, text in self.controls.items()}
        # A special token in a message passes through the template as this random text and the token's id.
        self._secret = secrets.token_hex(16)

    def encode(
        self,
        messages: Sequence[Message],
        limit: int,
        *,
        open_answer: bool = True,
        options: Mapping[str, Any] = {},
    ) -> list[int]:
        """Renders the messages, and returns the first `limit` tokens."""
        return self.tokenize(self.render(messages, limit, open_answer=open_answer, options=options), limit)

    def render(
        self,
        messages: Sequence[Message],
        limit: int,
        *,
        open_answer: bool = True,
        options: Mapping[str, Any] = {},
    ) -> str:
        """Returns text for `tokenize`.

        `open_answer` is transformers' `add_generation_prompt`. `options` are the template's other variables,
        such as its tools.
        """
        _check(messages)
        has_calls = any(each.get("tool_calls") for each in messages)
        if has_calls and "tool_calls" not in (self._settings.chat_template or ""):
            raise MoeEdgeError("The model's chat template would drop tool_calls. Write them in the content.")
        turns = [{**message, "role": message["role"].lower()} for message in messages]
        # transformers always defines `tools` and `documents`, and templates rely on that.
        variables = {"tools": None, "documents": None} | self.quoted({**options, "messages": turns}, limit)
        variables["add_generation_prompt"] = open_answer
        self._keep_every_message(variables)
        return self._render(variables)

    def quoted(self, value: Any, limit: int) -> Any:
        """Makes any special token that a user spelled out stay text, so it cannot end or forge a turn."""
        spelled_out = count()

        def stand_in(control: re.Match[str]) -> str:
            # Stand-ins take memory, and this many could not fit unless the template dropped nearly all.
            if next(spelled_out) > limit + _SPARE_CONTROLS:
                raise TooLong(f"The messages do not fit in {limit:,} tokens. Shorten them.")
            return f"{self._secret}{self._control_ids[control[0]]}x"

        def quote(value: Any, depth: int = 0) -> Any:
            if depth > MAX_DEPTH:
                raise MoeEdgeError(f"The messages or tools are nested over {MAX_DEPTH} deep. Flatten them.")
            if isinstance(value, Mapping):
                return {quote(key): quote(each, depth + 1) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [quote(each, depth + 1) for each in value]
            if isinstance(value, Markup):
                return "".join(quote(part) if index % 2 else part for index, part in enumerate(value.parts))
            return self._control.sub(stand_in, value) if isinstance(value, str) else value

        return quote(value)

    def tokenize(self, text: str, limit: int) -> list[int]:
        """Returns the first `limit` tokens."""
        check_unicode(text)
        ids: list[int] = []

        def encode(piece: str) -> list[int]:
            return encode_start(self._tokenizer, piece, limit - len(ids) + 2, add_special_tokens=False)

        for index, piece in enumerate(re.split(rf"{self._secret}(\d+)x", text)):
            if index % 2:
                ids += self._continued(self._encode_as_text, self.controls[int(piece)])
            else:
                ids += self._continued(encode, piece) if index else encode(piece)
            if len(ids) >= limit:
                break
        return ids[:limit]

    @staticmethod
    def _continued(encode: Callable[[str], list[int]], text: str) -> list[int]:
        """SentencePiece puts a space before a text. Here it goes before a newline, and both are removed."""
        newline = encode("\n")
        if len(newline) == 1:
            return encode(text)
        ids = encode(f"\n{text}")
        return ids[len(newline) :] if ids[: len(newline)] == newline else encode(text)

    def _keep_every_message(self, variables: dict[str, Any]) -> None:
        """Changes the role of each message that the template would drop. Raises if no role works."""
        turns = variables["messages"]
        untried: dict[int, Iterator[str]] = {}
        while dropped := self._dropped(variables):
            for index in dropped:
                turn = turns[index]
                role = next(untried.setdefault(index, iter(_OTHER_ROLES.get(turn["role"], ()))), None)
                if role is None:
                    raise TemplateFailed(
                        f"The model's chat template would drop message {index + 1}, whose role is "
                        f"'{turn['role']:.40}'. Use 'system', 'user' or 'assistant'."
                    )
                turn["role"] = role

    def _dropped(self, variables: dict[str, Any]) -> list[int]:
        """Returns the indices of the messages that the template leaves out.

        A template may rewrite a message's text, so this adds a mark to each message and looks for the marks.
        """
        mark = secrets.token_hex(8)
        turns = variables["messages"]
        marked = [
            turn | {"content": f"{turn['content'][-_PROBE_CHARACTERS:]}{mark}{index}x"}
            if _has_content(turn)
            else turn
            for index, turn in enumerate(turns)
        ]
        text = self._render(variables | {"messages": marked})
        if variables["tools"] and text == self._render(variables | {"messages": marked, "tools": None}):
            raise TemplateFailed("The model's chat template has no place for tools. Leave them out.")
        shown = set(map(int, re.findall(rf"{mark}(\d+)x", text)))
        # Some templates treat the text beside a tool call as reasoning, which they drop from old turns.
        return [
            index
            for index, turn in enumerate(turns)
            if index not in shown and _has_content(turn) and not turn.get("tool_calls")
        ]

    def _encode_as_text(self, text: str) -> list[int]:
        """Runs the tokenizer's own steps, except the one that looks for special tokens."""
        tokenizer = self._tokenizer
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        words = tokenizer.pre_tokenizer.pre_tokenize_str(text) if tokenizer.pre_tokenizer else [(text, None)]
        return [token.id for word, _ in words for token in tokenizer.model.tokenize(word)]

    def _render(self, variables: dict[str, Any]) -> str:
        if self._settings.chat_template is None:
            raise MoeEdgeError("This model has no chat template. Use `generate`, or `run --raw`.")
        try:
            return self._template.render(self._settings.template_tokens | variables)
        except Exception as error:  # A template is the model's own program, and can fail in any way.
            raise TemplateFailed(f"The model's chat template failed: {error}. Check the messages.") from None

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


def _has_content(message: Message) -> bool:
    return bool(message["content"]) and not message["content"].isspace()


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)
