"""/v1/chat/completions"""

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
    PREFIX, OBJECT, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, name: str, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        dialect = Dialect(model.text.chat_template or "")
        prompt = make_prompt(model, dialect, request)
        limits = (request.max_completion_tokens, request.max_tokens)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        settings = request.settings(
            max_tokens=next((each for each in limits if each is not None), model.context_length),
            logprobs=request.top_logprobs if request.logprobs else None,
            stop=stops + [END_CALL] * (bool(prompt.functions) and not request.parallel_tool_calls),
        )
        markers = dialect.markers(tools=bool(prompt.functions))
        self._splitter, self._functions = Splitter(markers, prompt.state), prompt.functions
        # Decoding drops control tokens, and some markers are made of them.
        spelled = "".join(marker for ends in markers.values() for marker in ends)
        self._controls = {id: text for id, text in model.template.controls.items() if text in spelled}
        self._vocabulary = model.vocabulary if request.logprobs else None
        self._calls, self._begun = 0, False
        super().__init__(model.start(prompt.tokens, settings, prompt.rule), name, stream=request.stream)

    def choice(self, tokens: Sequence[Token], last: bool) -> Json:
        text = "".join(token.text + self._controls.get(token.id, "") for token in tokens)
        said, calls = {"content": "", "reasoning": ""}, []
        for kind, piece in [*self._splitter.add(text), *(self._splitter.finish() if last else [])]:
            found = parse_calls(piece, self._functions) if kind == "tool" else []
            if not found:  # A call that is cut short or malformed is still the model's answer.
                said["reasoning" if kind == "reasoning" else "content"] += piece
            for call in found:
                made = msgspec.to_builtins(ToolCall(call, f"call_{secrets.token_hex(12)}"))
                calls.append(made | ({"index": self._calls} if self.stream else {}))
                self._calls += 1
        optional = {"content": said["content"], "reasoning_content": said["reasoning"], "tool_calls": calls}
        message = {} if self._begun else {"role": "assistant", "content": None if calls else ""}
        self._begun = True
        return {"delta" if self.stream else "message": message | {k: v for k, v in optional.items() if v}}

    def finish_reason(self) -> str:
        reason = super().finish_reason()
        return "tool_calls" if self._calls and reason == "stop" else reason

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
