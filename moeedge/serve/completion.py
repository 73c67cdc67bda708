"""The reply to /v1/completions."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from itertools import accumulate

from moeedge.language_model import Model
from moeedge.runtime.generation import Generation, Token
from moeedge.runtime.sampling import Logprobs
from moeedge.serve.choices import Choice, ChoicesReply
from moeedge.serve.fields import CompletionRequest
from moeedge.serve.reply import Json

_DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class CompletionReply(ChoicesReply):
    REQUEST = CompletionRequest
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, model: Model, name: str, request: CompletionRequest) -> None:
        super().__init__(name, request, _start_choices(model, request))

    @classmethod
    def count_choices(cls, request: CompletionRequest) -> int:
        return len(request.prompts) * request.choices_per_prompt


def _start_choices(model: Model, request: CompletionRequest) -> Iterator[Choice]:
    limit = request.token_limit(_DEFAULT_MAX_TOKENS, model.context_length)
    scoring = {"logprobs": request.logprobs, "prompt_logprobs": request.logprobs if request.echo else None}
    kind = CompletionChoice
    settings = request.settings(model)
    if scoring["prompt_logprobs"] is not None:
        _ = model.vocabulary  # Offsets need it, and it is too slow to make on the event loop.
        if limit == 1 and not request.ignore_eos:
            kind = ScoringChoice
            settings = [each | {"ignore_eos": True} for each in settings]
    for prompt in request.prompts:
        tokens = model.encode(prompt)
        for keywords in settings:
            yield kind(model.generate(tokens, limit, **scoring, **keywords), model, prompt, echo=request.echo)


class CompletionChoice(Choice):
    def __init__(self, generation: Generation[Token], model: Model, prompt: object, *, echo: bool) -> None:
        super().__init__(generation)
        self._model = model
        text = prompt if isinstance(prompt, str) else self._decode(*self._prompt_tokens) if echo else ""
        self._echo = text if echo else None  # It goes out with the first part.
        self._offset = len(text)

    @property
    def _prompt_tokens(self) -> list[int]:
        return self.generation.tokens[: self.generation.prompt_tokens]

    def _describe(self, tokens: Sequence[Token], scores: Sequence[Logprobs] | None) -> Json:
        echo, self._echo = self._echo, None
        text = (echo or "") + "".join(token.text for token in tokens)
        if scores is None:
            return {"text": text, "logprobs": None}
        ids = [token.id for token in tokens]
        *offsets, self._offset = accumulate((len(token.text) for token in tokens), initial=self._offset)
        known: Sequence[Logprobs | None] = scores
        if echo is not None:
            ids = self._prompt_tokens + ids
            offsets = self._prompt_offsets(len(echo)) + offsets
            known = [None, *self.generation.prompt_logprobs, *scores]  # Nothing predicts the first token.
        logprobs = {
            "tokens": [self._decode(each) for each in ids],
            "token_logprobs": [each and each.chosen for each in known],
            "top_logprobs": [each and self._likeliest(each) for each in known],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _likeliest(self, score: Logprobs) -> dict[str, float]:
        """Of tokens that have the same text, the likeliest is kept."""
        return {self._decode(token): logprob for token, logprob in reversed(score.likeliest.items())}

    def _prompt_offsets(self, length: int) -> list[int]:
        """They are counted from the end, as a tokenizer may have put a token or a space before the text."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = map(self._model.vocabulary.bytes_of, self._prompt_tokens)
        *starts, end = accumulate((len(decoder.decode(piece)) for piece in pieces), initial=0)
        end += len(decoder.decode(b"", final=True))
        return [max(0, start + length - end) for start in starts]

    def _decode(self, *tokens: int) -> str:
        return str(self._model.tokenizer.decode(tokens, skip_special_tokens=False))


class ScoringChoice(CompletionChoice):
    """An echoed prompt and one token, which is listed even if it is a stop token.

    Evaluation harnesses always drop the last entry, so without it they would drop the prompt's last token.
    """

    def _describe(self, tokens: Sequence[Token], scores: Sequence[Logprobs] | None) -> Json:
        return super()._describe([Token(x.id, "") for x in tokens] if self._stopped else tokens, scores)

    def _finish_reason(self) -> str:
        return "stop" if self._stopped else super()._finish_reason()

    @property
    def _stopped(self) -> bool:
        return self.generation.tokens[-1] in self._model.prompts.stop_tokens
