"""The reply to /v1/chat/completions."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

import msgspec

from moeedge.runtime.generation import Token
from moeedge.runtime.model import Model
from moeedge.runtime.sampling import Logprobs
from moeedge.serve.chat_prompt import make_prompt
from moeedge.serve.dialect import END_CALL, Dialect, parse_calls
from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json, Reply
from moeedge.serve.requests import ChatRequest, ToolCall
from moeedge.serve.splitter import Splitter


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: Model, name: str, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        dialect = Dialect(model.text.chat_template or "")
        prompt = make_prompt(model, dialect, request)
        limits = (request.max_completion_tokens, request.max_tokens)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        if prompt.functions and not request.parallel_tool_calls:
            stops = [*stops, END_CALL]
        settings = request.settings(
            max_tokens=next((each for each in limits if each is not None), model.context_length),
            logprobs=request.top_logprobs if request.logprobs else None,
            stop=stops,
        )
        markers = dialect.markers(tools=bool(prompt.functions))
        self._splitter = Splitter(markers, prompt.state)
        self._functions = prompt.functions
        # The tokenizer drops special tokens when it decodes, so those that occur in markers are put back.
        all_markers = "".join(marker for transitions in markers.values() for marker in transitions)
        self._marker_tokens = {
            id: text for id, text in model.template.controls.items() if text in all_markers
        }
        self._vocabulary = model.vocabulary if request.logprobs else None
        self._call_count = 0
        self._sent_role = False
        super().__init__(model.start(prompt.tokens, settings, prompt.rule), name, stream=request.stream)

    def choice(self, tokens: Sequence[Token], last: bool) -> Json:
        text = "".join(token.text + self._marker_tokens.get(token.id, "") for token in tokens)
        fields = {"content": "", "reasoning_content": ""}
        calls = []
        for kind, piece in [*self._splitter.add(text), *(self._splitter.finish() if last else [])]:
            found = parse_calls(piece, self._functions) if kind == "tool" else []
            if not found:  # An incomplete or malformed tool call is returned as content.
                fields["reasoning_content" if kind == "reasoning" else "content"] += piece
            for call in found:
                entry = msgspec.to_builtins(ToolCall(call, f"call_{secrets.token_hex(12)}"))
                calls.append(entry | ({"index": self._call_count} if self.stream else {}))
                self._call_count += 1
        optional = {**fields, "tool_calls": calls}
        message = {} if self._sent_role else {"role": "assistant", "content": None if calls else ""}
        self._sent_role = True
        return {"delta" if self.stream else "message": message | {k: v for k, v in optional.items() if v}}

    def finish_reason(self) -> str:
        reason = super().finish_reason()
        return "tool_calls" if self._call_count and reason == "stop" else reason

    def logprobs(self, scored: Sequence[tuple[Token, Logprobs]]) -> Json:
        return {
            "content": [
                self._entry(token.id, each.chosen)
                | {"top_logprobs": [self._entry(*x) for x in each.likeliest.items()]}
                for token, each in scored
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        assert self._vocabulary
        data = self._vocabulary.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
