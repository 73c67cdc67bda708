"""The terminal chat's line editor. This is the only module that imports prompt_toolkit."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from moeedge.cli.input_history import InputHistory
from moeedge.cli.terminal import is_terminal, printable

_QUOTES = '"""'
# A path such as /etc/hosts or /notes.txt does not match.
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)


def split_command(text: str) -> tuple[str, str] | None:
    """Returns a command's name and its argument, or None for a message."""
    found = _COMMAND.fullmatch(text.strip())
    return (found[1].lower(), found[2] or "") if found else None


def unquoted(text: str) -> str:
    """Removes the triple quotes around a text. The first line of pasted code keeps its indent."""
    bare = text.strip()
    if bare.startswith(_QUOTES) and bare.endswith(_QUOTES) and bare.count(_QUOTES) == 2:
        text = bare.removeprefix(_QUOTES).removesuffix(_QUOTES)
    return text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()


class LineEditor:
    def __init__(self, history: InputHistory, arguments: Mapping[str, Sequence[str] | None]) -> None:
        """`arguments` has the words that may follow each command, or None if a path follows."""
        self._history = history
        self._output = create_output(sys.stdout if is_terminal() else sys.stderr)
        self._session = PromptSession[str](
            history=InMemoryHistory(history.read()),
            completer=_CommandCompleter(arguments),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            key_bindings=_key_bindings(),
            multiline=True,
            prompt_continuation=lambda width, line, wrapped: "" if wrapped else "... ",
            enable_suspend=True,
            output=self._output,
        )

    def read(self, prompt: str, hint: str) -> str | None:
        """Returns None at Ctrl-D."""
        try:
            text = self._session.prompt(
                printable(prompt), placeholder=[("fg:ansibrightblack", hint)], handle_sigint=False
            )
        except EOFError:
            return None
        if text.strip():
            self._history.add(text)
        return text

    def confirm(self, question: str) -> bool:
        keys = KeyBindings()
        keys.add("c-c")(lambda event: event.app.exit(result=""))
        session = PromptSession[str](key_bindings=keys, output=self._output)
        try:
            answer = session.prompt(f"{printable(question)} [y/N] ", handle_sigint=False)
        except EOFError:
            return False
        return answer.strip().lower() in ("y", "yes")


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_or_add_line(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        command = split_command(text)
        body = command[1] if command else text.lstrip()
        is_quoting = body.startswith(_QUOTES) and body.count(_QUOTES) == 1
        # A terminal may not mark a paste. Its lines then show by coming all at once.
        is_pasting = any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue)
        if is_quoting or (is_pasting and not command):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching)
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset(append_to_history=True)  # The Up key brings the text back.

    return keys


class _CommandCompleter(Completer):
    def __init__(self, arguments: Mapping[str, Sequence[str] | None]) -> None:
        self._names = WordCompleter(list(arguments), ignore_case=True, sentence=True)
        self._arguments = {
            name: PathCompleter(expanduser=True)
            if words is None
            else WordCompleter(list(words), sentence=True)
            for name, words in arguments.items()
        }

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            yield from self._names.get_completions(document, complete_event)
        elif completer := self._arguments.get(name.lower()):
            yield from completer.get_completions(Document(argument.lstrip()), complete_event)
