"""Calibration text, as token sequences."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path

from msgspec import Struct
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.files import parse_json, read_text
from moeedge.model.template import ChatTemplate
from moeedge.model.text import TextSettings, encode_start

WINDOW = 512
MIN_TOKENS, MAX_TOKENS = 128, 1 << 19

_LINE_FORM = 'Each line must be like {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


class _Message(Struct):
    role: str
    content: str


class _Document(Struct):
    text: str | None = None
    messages: list[_Message] | None = None


def default_files() -> list[Path]:
    return sorted(Path(str(file)) for file in files("moeedge.calibration").iterdir() if _is_lines(file.name))


def read_sequences(paths: list[Path], tokenizer: Tokenizer, settings: TextSettings) -> list[list[int]]:
    """Every token of every document, cut into windows. Nothing is padded or dropped."""
    template = ChatTemplate(tokenizer, settings)
    sequences, total = [], 0
    for path in paths:
        for document in _read_documents(path):
            if document.messages and settings.chat_template:
                messages = [{"role": m.role, "content": m.content} for m in document.messages]
                tokens = template.encode(messages, MAX_TOKENS + 1, open_answer=False)
            else:
                text = document.text or "\n\n".join(message.content for message in document.messages or [])
                tokens = encode_start(tokenizer, text, MAX_TOKENS + 1)
            total += len(tokens)
            if total > MAX_TOKENS:
                raise MoeEdgeError(f"{path} is over the limit of {MAX_TOKENS:,} tokens. Use a part of it.")
            sequences += [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]
    if total < MIN_TOKENS:
        raise MoeEdgeError(
            f"{paths[0]} holds {total} tokens, and calibration needs at least {MIN_TOKENS}. "
            "Give it about 25,000, or leave out --calibration."
        )
    return sequences


def _is_lines(name: str) -> bool:
    return name.lower().endswith((".jsonl", ".ndjson"))


def _read_documents(path: Path) -> list[_Document]:
    text = read_text(path)
    if not _is_lines(path.name):
        return [_Document(text.strip())]
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            document = parse_json(line, _Document, f"Line {number} of {path}", _LINE_FORM)
            if (document.text is None) == (document.messages is None):
                raise MoeEdgeError(f"Line {number} of {path} needs either 'text' or 'messages'. {_LINE_FORM}")
            documents.append(document)
    return documents
