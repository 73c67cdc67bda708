"""Answering the turns of a chat, within the model's context."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from moeedge.chat.answer import Answer
from moeedge.cli.answer_printer import AnswerPrinter
from moeedge.cli.conversation import ChatMessage, Conversation
from moeedge.cli.piped import read_piped_line
from moeedge.errors import MoeEdgeError, TooLong
from moeedge.language_model import Model
from moeedge.runtime.generation import Token
from moeedge.runtime.settings import Settings

CANNOT_THINK = "This model has no reasoning mode, so it answers without thinking."

Watch = Callable[[Iterator[Token]], Iterable[Token]]


class Chat:
    def __init__(self, model: Model, system: str, keywords: dict[str, Any], as_json: bool) -> None:
        self.model = model
        self.conversation = Conversation()
        self.conversation.system = system
        self.keywords = keywords  # Those of `Model.chat`.
        self._as_json = as_json

    @property
    def can_think(self) -> bool:
        return self.model.prompts.format.reasoning is not None

    def check(self) -> None:
        """Raises if no question could be answered, such as with tools that the model cannot call."""
        messages = [*self.conversation.messages, {"role": "user", "content": "Hi"}]
        self.model.chat(messages, **self.keywords).close()

    def send(self, text: str, watch: Watch = iter) -> None:
        """Adds a question or a tool's result, and prints the answer once no call waits for a result.

        `watch` may end the answer early. If this fails before any answer, the conversation is as it was.
        """
        conversation = self.conversation
        dropped = conversation.dropped
        conversation.add_input(text)
        if conversation.open_call:
            return
        printer = AnswerPrinter(self.model, self._as_json, "max_tokens" in self.keywords)
        try:
            conversation.messages.append(self._answer(printer, watch))
        except MoeEdgeError:
            if printer.token_ids:
                conversation.messages.append(_message_shown(printer))
                printer.interject("The answer is incomplete.")
            else:
                conversation.messages.pop()
                conversation.dropped = dropped
            raise

    def read_piped_turns(self) -> None:
        """Only /clear and /exit are commands here, so that piped text cannot read or write a file."""
        while (line := read_piped_line()) is not None and line.lower() != "/exit":
            if line.lower() == "/clear":
                self.conversation.clear()
            elif line:
                self.send(line)

    def _answer(self, printer: AnswerPrinter, watch: Watch) -> ChatMessage:
        if self._older_turns and self._is_nearly_full():
            self._make_room(printer, answered=0)
        answer = self._start(self.conversation.dropped)
        printer.stream(watch(answer))
        while answer.stop_reason == "context" and self._older_turns:
            # Only plain text can be taken up in the middle. Reasoning, a call or a schema starts again.
            is_plain = printer.text and not printer.tool_calls and not self._is_forced
            answer = self._continue(answer, printer) if is_plain else self._restart(printer)
            printer.stream(watch(answer))
        answer.close()
        printer.finish(answer)
        return answer.message if printer.has_shown(answer) else _message_shown(printer)

    def _is_nearly_full(self) -> bool:
        """Keeps a usual answer's room free, but at most a quarter of what dropping could give."""
        context = self.model.context_length
        free = context - self._prompt_size(self.conversation.dropped)
        usual = min(self.keywords.get("max_tokens", Settings.max_tokens), Settings.max_tokens)
        return free <= usual and 4 * free <= context - self._prompt_size(self.conversation.turns - 1)

    def _continue(self, answer: Answer, printer: AnswerPrinter) -> Answer:
        self._make_room(printer, answered=len(printer.token_ids))
        left = answer.sampler.settings.max_tokens - answer.completion_tokens
        begun = {"role": "assistant", "content": printer.text}
        return self._start(self.conversation.dropped, begun, max_tokens=left, continue_final_message=True)

    def _restart(self, printer: AnswerPrinter) -> Answer:
        answered = len(printer.token_ids)
        printer.start_again()
        self._make_room(printer, answered)
        printer.interject("The answer starts again, with more room.")
        return self._start(self.conversation.dropped)

    def _make_room(self, printer: AnswerPrinter, answered: int) -> None:
        """Drops old turns until they have at most half of the room that the newest turn leaves.

        Dropping a turn makes the whole cache useless, so it is better to drop many at once.
        """
        conversation = self.conversation
        context = self.model.context_length
        newest = conversation.turns - 1
        needed = self._prompt_size(newest)
        if needed >= context:  # No turn is dropped in vain, and the model then refuses the prompt.
            return
        spare = context - needed - answered
        # A question often refers to the turn before it, so that one stays while an answer can still start.
        keeps_previous = not answered and self._prompt_size(newest - 1) < context - spare // 16
        candidates = range(conversation.dropped + 1, newest + 1 - keeps_previous)
        if not candidates:
            return
        enough = bisect_left(candidates[:-1], True, key=lambda n: self._prompt_size(n) <= needed + spare // 2)
        turns = f"the {enough + 1} oldest turns" if enough else "the oldest turn"
        printer.interject(f"The context of {context:,} tokens is nearly full. Dropped {turns}.")
        conversation.dropped = candidates[enough]

    def _prompt_size(self, dropped: int) -> int:
        """A prompt that does not fit counts as the whole context."""
        try:
            answer = self._start(dropped)
        except TooLong:
            return self.model.context_length
        answer.close()  # It has computed nothing yet.
        return answer.prompt_tokens

    def _start(self, dropped: int, *begun: ChatMessage, **changes: Any) -> Answer:
        messages = [*self.conversation.without_turns(dropped), *begun]
        keywords: dict[str, Any] = self.keywords | {"tool_choice": self._tool_choice} | changes
        return self.model.chat(messages, **keywords)

    @property
    def _older_turns(self) -> int:
        return max(0, self.conversation.turns - 1 - self.conversation.dropped)

    @property
    def _tool_choice(self) -> str:
        """After a result the model is free to answer, as a forced call would otherwise repeat for ever."""
        choice: str = self.keywords.get("tool_choice", "auto")
        return "auto" if choice != "none" and self.conversation.messages[-1]["role"] == "tool" else choice

    @property
    def _is_forced(self) -> bool:
        return "json_schema" in self.keywords or self._tool_choice not in ("auto", "none")


def _message_shown(printer: AnswerPrinter) -> ChatMessage:
    """Takes the place of `Answer.message` when no single answer holds exactly what the user saw."""
    calls = [call.as_dict() for call in printer.tool_calls]
    optional = {"reasoning_content": printer.reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": printer.text} | {k: v for k, v in optional.items() if v}
