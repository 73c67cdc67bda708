"""An answer as a series of blocks, which is how the Responses API and Anthropic's API both give it."""

from __future__ import annotations

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from moeedge.chat.answer import Answer, ChatToken
from moeedge.chat.tools import ToolCall
from moeedge.serve.reply import Json, Reply, server_sent_event

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class AnswerBlock:
    index: int
    kind: BlockKind
    call: ToolCall | None = None
    text: str = ""  # For a call, its arguments.
    cut_short: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class BlockReply(Reply):
    """A subclass gives the events for each moment of the answer, and the body once it has ended."""

    def _follow(self, answer: Answer, *, stream: bool) -> None:
        self.answer = answer
        self.generations = [answer]
        self.stream = stream
        self.blocks: list[AnswerBlock] = []
        self._open: AnswerBlock | None = None
        self._begun = False

    @property
    def cut_short(self) -> bool:
        return self.answer.stop_reason not in ("end", "stop")

    def whole(self) -> Json:
        for _ in self._advance(last=True):  # The blocks are made as for a stream, so the two cannot differ.
            pass
        return self._body()

    def events(self, last: bool) -> bytes:
        return b"".join(map(self._encode, self._advance(last)))

    def _encode(self, event: Json) -> bytes:
        return server_sent_event(event, event["type"])

    def _advance(self, last: bool) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._answer_started()
        for (kind, call), pieces in groupby(_pieces(self.answer.take()), lambda piece: piece[:2]):
            yield from self._add(kind, call, "".join(text for _, _, text in pieces))
        if last:
            if not self.cut_short and all(block.kind == "reasoning" for block in self.blocks):
                yield from self._add("text", None, "")  # Clients take an answer with no text as unfinished.
            yield from self._close(cut_short=self.cut_short)
            yield from self._answer_ended()

    def _add(self, kind: BlockKind, call: ToolCall | None, text: str) -> Iterator[Json]:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = AnswerBlock(len(self.blocks), kind, call)
            self.blocks.append(self._open)
            yield from self._block_started(self._open)
        text = self._call_text(call) if call else text
        self._open.text += text
        yield from self._block_grew(self._open, text)
        if call:  # A call comes whole, and a client may start on it as soon as it is closed.
            yield from self._close()

    def _close(self, *, cut_short: bool = False) -> Iterator[Json]:
        if self._open:
            self._open.cut_short = cut_short
            yield from self._block_ended(self._open)
        self._open = None

    def _call_text(self, call: ToolCall) -> str:
        return str(call.as_dict()["function"]["arguments"])

    @abstractmethod
    def _body(self) -> Json: ...

    @abstractmethod
    def _answer_started(self) -> Iterator[Json]: ...

    @abstractmethod
    def _block_started(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _block_grew(self, block: AnswerBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _block_ended(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _answer_ended(self) -> Iterator[Json]: ...


def _pieces(tokens: Iterable[ChatToken]) -> Iterator[tuple[BlockKind, ToolCall | None, str]]:
    for token in tokens:
        if token.reasoning:
            yield "reasoning", None, token.reasoning
        if token.text:
            yield "text", None, token.text
        for call in token.tool_calls:
            yield "call", call, ""
