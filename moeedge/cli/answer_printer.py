"""Printing an answer while it is generated, and then its speed."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from moeedge.chat.answer import Answer, ChatToken
from moeedge.chat.tools import ToolCall
from moeedge.cli.output import megabytes, print_result
from moeedge.cli.terminal import is_terminal, notify, write
from moeedge.language_model import Model
from moeedge.runtime.generation import Generation, Token


class AnswerPrinter:
    """Prints one answer, which may come from several generations if the context filled up."""

    def __init__(self, model: Model, as_json: bool, limit_was_given: bool) -> None:
        self.text = ""
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.token_ids: list[int] = []
        self._model = model
        self._as_json = as_json
        self._limit_was_given = limit_was_given
        self._in_reasoning = False
        self._in_text = False

    def stream(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            if isinstance(token, ChatToken):
                self._add_reasoning(token.reasoning)
                self.tool_calls += token.tool_calls
            self._add_text(token.text)
            self.token_ids.append(token.id)

    def has_shown(self, answer: Answer) -> bool:
        """Returns whether the answer holds exactly what was printed."""
        held = answer.content, answer.reasoning, answer.tool_calls
        return held == (self.text, self.reasoning, self.tool_calls)

    def interject(self, message: str) -> None:
        """Gives a message a line of its own, and adds nothing to a redirected answer."""
        self._end_reasoning()
        self._break_line()
        notify(message)

    def start_again(self) -> None:
        self._end_reasoning()
        if self._in_text:
            write("\n")
        self._in_text = False
        self.text = ""
        self.reasoning = ""
        self.tool_calls = []
        self.token_ids = []

    def finish(self, generation: Generation[Any]) -> None:
        self._end_reasoning()
        timing = generation.timing
        rate = timing.decode_tokens / timing.decode_seconds if timing.decode_seconds else None
        steps = (
            timing.decode_tokens - timing.accepted_tokens
        )  # Accepted tokens share a pass over the weights.
        bandwidth = rate and steps / timing.decode_seconds * generation.bytes_per_token / 1e9
        calls = [call._asdict() for call in self.tool_calls]
        if self._as_json:
            result = {
                "text": self.text,
                "reasoning": self.reasoning,
                "tool_calls": calls,
                "token_ids": self.token_ids,
                "stop_reason": generation.stop_reason,
                "backend": self._model.backend,
                "tokens_per_second": rate,
                "gigabytes_per_second": bandwidth,
                **asdict(timing),
                **(generation.paging._asdict() if generation.paging else {}),
            }
            print_result(result, "", as_json=True)
        else:
            if self.text or not calls:
                write("\n")
            for call in calls:
                write(f"{json.dumps(call, ensure_ascii=False)}\n")

        count = len(self.token_ids)
        if generation.stop_reason == "closed":
            notify("Stopped.")
        elif generation.stop_reason == "context":
            notify(f"Stopped: the context of {self._model.context_length:,} tokens is full.")
        elif generation.stop_reason == "max_tokens" and not self._limit_was_given:
            notify(f"Stopped after {count:,} tokens. --max-tokens allows more.")
        elif generation.stop_reason == "max_tokens" and self.reasoning and not self.text:
            notify(
                "Stopped while the model was still thinking. Raise --max-tokens, or set --reasoning-budget."
            )
        speed = f" at {rate:,.1f} tokens/s, {bandwidth:,.1f} GB/s" if rate else ""
        notify(f"{self._model.backend}: {count:,} tokens{speed}{_details(generation)}")

    def _add_text(self, text: str) -> None:
        self.text += text
        if text and not self._as_json:
            self._end_reasoning()
            write(text)
            self._in_text = True

    def _add_reasoning(self, text: str) -> None:
        self.reasoning += text
        if text and not self._as_json:
            if not self._in_reasoning:
                self._break_line()
                _write_reasoning("Thinking...\n")
            _write_reasoning(text)
            self._in_reasoning = True

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            _write_reasoning("\n...done thinking.\n\n")
        self._in_reasoning = False

    def _break_line(self) -> None:
        if self._in_text and is_terminal():
            write("\n")
            self._in_text = False


def _write_reasoning(text: str) -> None:
    write(text, err=not is_terminal(), dim=True)


def _details(generation: Generation[Any]) -> str:
    """Describes the expert cache, drafts and the prefill, for the end of the line that follows an answer."""
    text = ""
    if paging := generation.paging:
        text += f"; expert hits {paging.hit_rate:.1%}, {megabytes(paging.fetched_per_token)} read a token"
    timing = generation.timing
    if timing.drafted_tokens:
        text += f"; {timing.accepted_tokens:,} of {timing.drafted_tokens:,} drafted tokens were right"
    if timing.prefill_tokens:
        rate = timing.prefill_tokens / timing.prefill_seconds
        text += f"; prompt {timing.prefill_tokens:,} tokens at {rate:,.0f} tokens/s"
    if timing.cached_tokens:
        text += f", {timing.cached_tokens:,} more from the cache"
    return text
