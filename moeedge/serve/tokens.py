"""The replies to /tokenize and /detokenize, which serve both llama.cpp's clients and vLLM's."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, ClassVar

from msgspec import Meta

from moeedge.chat.options import ChatOptions
from moeedge.errors import TooLong
from moeedge.language_model import Model
from moeedge.model.text import encode_start
from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.fields import IGNORED, NEUTRAL_VALUES, ChatRequest, Messages
from moeedge.serve.reply import Json, Reply
from moeedge.serve.requests import Strict

# A text may be longer than the context, so that a client can learn by how much. This bounds the memory.
MAX_TEXT_BYTES = 128 << 10


class TokenizeRequest(ChatRequest, kw_only=True):
    """It has a chat's fields, so that the body of a chat request can be counted as it is."""

    messages: Messages | None = None  # type: ignore[assignment]
    # These are llama.cpp's.
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool = False
    # These are vLLM's.
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Strict):
    tokens: list[Annotated[int, Meta(ge=0)]]
    model: str | None = None


class TokenizeReply(Reply):
    REQUEST = TokenizeRequest
    IGNORED = IGNORED
    NEUTRAL_VALUES: ClassVar = NEUTRAL_VALUES | {"parse_special": True}

    def __init__(self, model: Model, name: str, request: TokenizeRequest) -> None:
        if sum(each is not None for each in (request.content, request.prompt, request.messages)) != 1:
            raise ApiError("Give exactly one of 'content', 'prompt' and 'messages'.")
        ids = _chat_tokens(model, request) if request.messages else _text_tokens(model, request)
        self._body: Json = {"tokens": ids, "count": len(ids), "max_model_len": model.context_length}
        if request.with_pieces:
            pieces = {each: {"id": each, "piece": _piece(model, each)} for each in set(ids)}
            self._body["tokens"] = [pieces[each] for each in ids]
        if request.return_token_strs:
            self._body["token_strs"] = [model.tokenizer.id_to_token(each) for each in ids]

    def whole(self) -> Json:
        return self._body


class DetokenizeReply(Reply):
    REQUEST = DetokenizeRequest

    def __init__(self, model: Model, name: str, request: DetokenizeRequest) -> None:
        size = max(model.spec.vocab, model.tokenizer.get_vocab_size())
        if max(request.tokens, default=0) >= size:
            raise ApiError(f"Token ids must be from 0 to {size - 1}.", param="tokens")
        # The text is measured first, because long tokens can spell a huge one from a small body.
        too_many = len(request.tokens) > model.context_length
        if too_many and _spelled_bytes(model, request.tokens) > MAX_TEXT_BYTES:
            raise _too_long(model)
        self._text = model.tokenizer.decode(request.tokens, skip_special_tokens=False)

    def whole(self) -> Json:
        return {"content": self._text, "prompt": self._text}


def tokenizer_info(model: Model) -> Json:
    """vLLM's /tokenizer_info, which lm-evaluation-harness reads before it uses /tokenize."""
    return model.text.template_tokens | {"chat_template": model.text.chat_template}


def _text_tokens(model: Model, request: TokenizeRequest) -> list[int]:
    text = request.content or request.prompt or ""
    # Each server's clients get its default: vLLM adds special tokens, and llama.cpp does not.
    said = request.add_special_tokens, request.add_special, request.prompt is not None
    add_special = next(each for each in said if each is not None)
    if len(text) <= MAX_TEXT_BYTES and len(text.encode()) <= MAX_TEXT_BYTES:
        return list(model.tokenizer.encode(text, add_special_tokens=add_special).ids)
    ids = encode_start(model.tokenizer, text, model.context_length + 1, add_special_tokens=add_special)
    if len(ids) > model.context_length:
        raise _too_long(model)
    return ids


def _chat_tokens(model: Model, request: TokenizeRequest) -> list[int]:
    if request.add_special_tokens or request.add_special:
        raise unsupported("add_special_tokens", "The chat template adds those that 'messages' need.")
    schema = request.schema()
    options = ChatOptions(**request.options())
    ids = model.prompts.make(request.conversation(), options, schema, model.context_length + 1).tokens
    if len(ids) > model.context_length:
        raise TooLong(
            f"The messages do not fit in the context of {model.context_length:,} tokens. Send fewer."
        )
    return ids


def _piece(model: Model, token: int) -> str | list[int]:
    """A token that is not whole characters is given as its bytes."""
    data = model.vocabulary.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _spelled_bytes(model: Model, tokens: list[int]) -> int:
    return sum(count * len(model.vocabulary.bytes_of(token)) for token, count in Counter(tokens).items())


def _too_long(model: Model) -> TooLong:
    return TooLong(
        f"The text is over {MAX_TEXT_BYTES >> 10} KiB, and too long for the context of "
        f"{model.context_length:,} tokens. Send it in parts."
    )
