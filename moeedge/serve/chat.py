"""The reply to /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from moeedge.chat.answer import Answer, ChatToken
from moeedge.chat.constraints import Vocabulary
from moeedge.language_model import Model
from moeedge.runtime.sampling import Logprobs
from moeedge.serve.choices import Choice, ChoicesReply
from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.fields import ChatRequest
from moeedge.serve.reply import Json


class ChatReply(ChoicesReply):
    REQUEST = ChatRequest
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: Model, name: str, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if request.reasoning_format not in ("auto", "deepseek") and model.prompts.format.reasoning:
            raise unsupported("reasoning_format", "Use 'auto', and read 'reasoning_content'.")
        messages = request.conversation()
        limit = request.token_limit(model.context_length, model.context_length)
        options = request.options() | {"logprobs": request.top_logprobs if request.logprobs else None}
        vocabulary = model.vocabulary if request.logprobs else None
        answers = (model.chat(messages, limit, **options, **each) for each in request.settings(model))
        super().__init__(name, request, (ChatChoice(answer, request, vocabulary) for answer in answers))

    @classmethod
    def count_choices(cls, request: ChatRequest) -> int:
        return request.choices_per_prompt


class ChatChoice(Choice):
    generation: Answer

    def __init__(self, answer: Answer, request: ChatRequest, vocabulary: Vocabulary | None) -> None:
        super().__init__(answer)
        self._stream = request.stream
        self._shows_reasoning = request.shows_reasoning
        self._vocabulary = vocabulary
        self._call_count = 0
        self._sent_role = False

    @property
    def reasoning_tokens(self) -> int:
        return self.generation.reasoning_tokens

    def _describe(self, tokens: Sequence[ChatToken], scores: Sequence[Logprobs] | None) -> Json:
        logprobs = None
        if scores is not None:
            logprobs = {
                "content": [self._scored(x.id, score) for x, score in zip(tokens, scores, strict=True)]
            }
        return {"delta" if self._stream else "message": self._message(tokens), "logprobs": logprobs}

    def _message(self, tokens: Sequence[ChatToken]) -> Json:
        calls = [call.as_dict() for token in tokens for call in token.tool_calls]
        if self._stream:
            calls = [call | {"index": index} for index, call in enumerate(calls, self._call_count)]
        self._call_count += len(calls)
        optional = {
            "content": "".join(token.text for token in tokens),
            "reasoning_content": "".join(token.reasoning for token in tokens if self._shows_reasoning),
            "tool_calls": calls,
        }
        message = {} if self._sent_role else {"role": "assistant", "content": None if calls else ""}
        self._sent_role = True
        return message | {name: value for name, value in optional.items() if value}

    def _finish_reason(self) -> str:
        reason = super()._finish_reason()
        return "tool_calls" if self._call_count and reason == "stop" else reason

    def _scored(self, token: int, score: Logprobs) -> msgspec.Raw:
        """It is encoded at once, because as objects it would take five times the memory."""
        likeliest = [self._entry(*each) for each in score.likeliest.items()]
        return msgspec.Raw(
            msgspec.json.encode(self._entry(token, score.chosen) | {"top_logprobs": likeliest})
        )

    def _entry(self, token: int, logprob: float) -> Json:
        assert self._vocabulary
        data = self._vocabulary.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
