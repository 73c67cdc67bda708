"""The chat at a terminal, and its slash commands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from moeedge.chat.options import EFFORT_BUDGETS
from moeedge.cli.chat import CANNOT_THINK, Chat
from moeedge.cli.conversation import ChatMessage, Conversation
from moeedge.cli.ctrl_c import CtrlC
from moeedge.cli.input_history import InputHistory, history_path
from moeedge.cli.line_editor import LineEditor, split_command, unquoted
from moeedge.cli.output import format_table
from moeedge.cli.saved_chat import ChatFiles
from moeedge.cli.terminal import notify
from moeedge.errors import MoeEdgeError, TooLong, explaining_os_errors
from moeedge.model.template import check_unicode

_EFFORTS = [effort for effort in EFFORT_BUDGETS if effort != "none"]
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}
_KEYS = [
    ('Alt-Enter, or """text"""', "Write several lines. A paste is one message"),
    ("Up, Down, Ctrl-R", "Find what you typed before"),
    ("Tab", "Complete a command or a path"),
    ("Ctrl-C", "Clear the line, or stop the answer"),
]


class _Command(NamedTuple):
    run: Callable[..., None]
    help: str
    argument: str = ""
    words: Sequence[str] | None = ()  # What completes the argument. None stands for a path.


class TerminalChat:
    def __init__(self, chat: Chat, keep_history: bool) -> None:
        self._chat = chat
        self._files = ChatFiles()
        self._ended = False
        self._commands = {
            "/system": _Command(self._system, "Show or set the system message. - removes it", "[TEXT]"),
            "/think": _Command(
                self._think,
                "Switch reasoning, or set its effort",
                "[on|off|EFFORT]",
                ["on", "off", *_EFFORTS],
            ),
            "/save": _Command(self._save, "Save the conversation as JSON", "FILE", None),
            "/load": _Command(self._load, "Go on from a saved conversation", "FILE", None),
            "/clear": _Command(self._clear, "Forget all but the system message"),
            "/help": _Command(self._help, "Show this list"),
            "/exit": _Command(self._exit, "End the chat, as Ctrl-D does"),
        }
        history = InputHistory(history_path() if keep_history else None)
        self._editor = LineEditor(history, {name: each.words for name, each in self._commands.items()})

    def run(self) -> None:
        notify(f"Chatting on {self._chat.model.backend}. /help lists the commands.")
        with CtrlC() as ctrl_c:
            while not self._ended and (text := self._read()) is not None:
                ctrl_c.pressed = False
                try:
                    if command := split_command(text):
                        self._run_command(*command)
                    elif message := unquoted(text):
                        self._chat.send(message, ctrl_c.until_pressed)
                except MoeEdgeError as error:
                    notify(str(error))

    def _read(self) -> str | None:
        if call := self._chat.conversation.open_call:
            return self._editor.read(f"{call['function']['name']:.40} returns> ", "Type the tool's result")
        return self._editor.read(">>> ", "Send a message, or Ctrl-D to exit")

    def _run_command(self, name: str, argument: str) -> None:
        command = self._commands.get(_ALIASES.get(name, name))
        if not command:
            similar = "".join(f" Did you mean {x}?" for x in get_close_matches(name, self._commands, 1, 0.7))
            raise MoeEdgeError(
                f"There is no command {name:.40}.{similar} /help lists them. "
                'To send it as a message, put """ around it.'
            )
        if command.argument:
            with explaining_os_errors():
                command.run(argument)
        elif argument:
            raise MoeEdgeError(f"{name} takes nothing after it. Type it alone.")
        else:
            command.run()

    def _system(self, argument: str) -> None:
        conversation = self._chat.conversation
        if not argument:
            notify(conversation.system or "There is no system message. /system TEXT sets one.")
            return
        check_unicode(argument)
        conversation.system = "" if argument == "-" else unquoted(argument)
        notify("Set the system message." if conversation.system else "Removed the system message.")

    def _think(self, argument: str) -> None:
        word = argument.lower() or "on"
        if word not in ("on", "off", *_EFFORTS):
            raise MoeEdgeError(f"/think takes on, off, or an effort: {', '.join(_EFFORTS)}.")
        if not self._chat.can_think:
            raise MoeEdgeError(CANNOT_THINK)
        keywords = self._chat.keywords
        keywords["thinking"] = word != "off"
        keywords["reasoning_effort"] = word if word in _EFFORTS else None
        # A budget would override the effort, and one of 0 would keep thinking off.
        if word in _EFFORTS or keywords.get("reasoning_budget") == 0:
            keywords["reasoning_budget"] = None
        notify(f"Thinking is on, with {word} effort." if word in _EFFORTS else f"Thinking is {word}.")

    def _save(self, argument: str) -> None:
        path = _path("/save", argument)
        messages = self._chat.conversation.messages
        if not messages:
            raise MoeEdgeError("There is nothing to save yet. Send a message first.")
        saved = self._files.save(path, messages, self._editor.confirm)
        notify(f"Saved {_count(messages)} in {path}." if saved else "Nothing was saved.")

    def _load(self, argument: str) -> None:
        path = _path("/load", argument)
        messages = self._files.load(path, self._check)
        self._chat.conversation = Conversation(messages)
        notify(f"Loaded {_count(messages)} from {path}.")

    def _check(self, messages: list[ChatMessage]) -> None:
        """Tries the chat template now, while the present conversation can still be kept."""
        trial = Conversation(messages)
        trial.add_input("Hello")
        with suppress(TooLong):  # The oldest turns are dropped when the time comes.
            self._chat.model.chat(trial.messages).close()

    def _clear(self) -> None:
        self._chat.conversation.clear()
        self._files.forget()
        notify("Cleared the conversation.")

    def _help(self) -> None:
        commands = [(f"{name} {each.argument}", each.help) for name, each in self._commands.items()]
        notify(format_table([*commands, (), *_KEYS]))

    def _exit(self) -> None:
        self._ended = True


def _path(command: str, argument: str) -> Path:
    # A file that is dragged into a terminal comes in quotes.
    is_quoted = len(argument) > 1 and argument[0] == argument[-1] and argument[0] in "'\""
    name = argument[1:-1] if is_quoted else argument
    if not name or "\n" in name or "\0" in name:
        raise MoeEdgeError(f"{command} needs a file's name, as in: {command} chat.json")
    try:
        return Path(name).expanduser()
    except RuntimeError:  # It starts with ~, and names no user.
        return Path(name)


def _count(messages: Sequence[ChatMessage]) -> str:
    return "1 message" if len(messages) == 1 else f"{len(messages):,} messages"
