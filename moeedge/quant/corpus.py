"""Calibration text, as token sequences."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.files import LITTER, parse_json, read_text
from moeedge.model.template import ChatTemplate
from moeedge.model.text import TextSettings, encode_start

WINDOW = 512
MIN_TOKENS, MAX_TOKENS = 128, 1 << 19
MAX_FILES = 10_000
_SHORTEST_EXCERPT = 128

_LINE_FORM = 'Each line must be like {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


class _Message(Struct):
    role: str
    content: str


class _Document(Struct):
    text: str | None = None
    messages: list[_Message] | None = None


class Corpus(NamedTuple):
    sequences: list[list[int]]
    sources: list[tuple[str, int]]  # Each file's name and tokens.


class Batch(NamedTuple):
    sequences: list[list[int]]
    rows: slice  # Its tokens' place among those of all the sequences.


def read_corpus(paths: Sequence[Path], tokenizer: Tokenizer, settings: TextSettings) -> Corpus:
    """Every token of every document, cut into windows. Nothing is padded or dropped."""
    template, corpus, total = ChatTemplate(tokenizer, settings), Corpus([], []), 0
    for path in _list_files(paths) if paths else _default_files():
        before = total
        for where, document in _read_documents(path):
            tokens = _encode(document, where, tokenizer, template if settings.chat_template else None)
            total += len(tokens)
            if total > MAX_TOKENS:
                raise MoeEdgeError(f"{path} takes the text over {MAX_TOKENS:,} tokens. Use a part of it.")
            corpus.sequences.extend(tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW))
        corpus.sources.append((path.name, total - before))
    if total < MIN_TOKENS:
        named = ", ".join(map(str, paths))
        raise MoeEdgeError(
            f"The text in {named} holds {total} tokens. Give at least {MIN_TOKENS}, and better 25,000."
        )
    return corpus


def sample(sequences: list[list[int]], tokens: int) -> list[list[int]]:
    """Evenly spaced ones, of about this many tokens in all."""
    count = max(1, len(sequences) * tokens // max(tokens, sum(map(len, sequences))))
    return [sequences[index * len(sequences) // count] for index in range(count)]


def excerpts(sequences: list[list[int]], tokens: int) -> list[list[int]]:
    """The starts of as many sequences as can give a fair piece, and about this many tokens in all."""
    length = WINDOW
    while length > _SHORTEST_EXCERPT and sum(min(len(sequence), length) for sequence in sequences) > tokens:
        length -= 4
    return sample([sequence[:length] for sequence in sequences], tokens)


def cut_into_batches(sequences: list[list[int]], tokens: int) -> list[Batch]:
    batches: list[Batch] = []
    start = 0
    for sequence in sequences:
        stop = start + len(sequence)
        if batches and stop - batches[-1].rows.start <= tokens:
            batches[-1] = Batch([*batches[-1].sequences, sequence], slice(batches[-1].rows.start, stop))
        else:
            batches.append(Batch([sequence], slice(start, stop)))
        start = stop
    return batches


def default_prose() -> str:
    path = Path(str(files("moeedge.calibration") / "prose.jsonl"))
    return "\n\n".join(document.text or "" for _, document in _read_documents(path))


def _default_files() -> list[Path]:
    return sorted(Path(str(file)) for file in files("moeedge.calibration").iterdir() if _is_lines(file.name))


def _list_files(paths: Sequence[Path]) -> Iterable[Path]:
    """A file that is named twice counts once."""
    found: dict[Path, Path] = {}
    for path in paths:
        inside = list(islice(_walk(path), MAX_FILES + 1)) if path.is_dir() else [path]
        if not inside:
            raise MoeEdgeError(f"The folder {path} holds no files. Put text or .jsonl files in it.")
        found |= {file.resolve(): file for file in inside}
        if len(found) > MAX_FILES or len(inside) > MAX_FILES:
            raise MoeEdgeError(f"{path} takes the text over {MAX_FILES:,} files. Use fewer.")
    return found.values()


def _walk(folder: Path) -> Iterator[Path]:
    """In order, without hidden files and folders."""
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or path.name in LITTER):
            if path.is_file():
                yield path
            elif path.is_dir() and not path.is_symlink():
                yield from _walk(path)


def _encode(
    document: _Document, where: str, tokenizer: Tokenizer, template: ChatTemplate | None
) -> list[int]:
    if not (document.messages and template):
        text = document.text or "\n\n".join(message.content for message in document.messages or [])
        return encode_start(tokenizer, text, MAX_TOKENS + 1)
    messages = [{"role": message.role, "content": message.content} for message in document.messages]
    try:
        return template.encode(messages, MAX_TOKENS + 1, open_answer=False)
    except MoeEdgeError as error:
        raise MoeEdgeError(f"{where}: {error}") from None


def _is_lines(name: str) -> bool:
    return name.lower().endswith((".jsonl", ".ndjson"))


def _read_documents(path: Path) -> Iterator[tuple[str, _Document]]:
    """Each with its place, for errors."""
    text = read_text(path)
    if not _is_lines(path.name):
        if path.suffix.lower() == ".json" and re.match(r'[\s\[]*{\s*"(text|messages)"', text):
            raise MoeEdgeError(
                f"{path} looks like documents, not plain text. Save it as .jsonl. {_LINE_FORM}"
            )
        yield str(path), _Document(text.strip())
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            where = f"Line {number} of {path}"
            document = parse_json(line, _Document, where, _LINE_FORM)
            if (document.text is None) == (document.messages is None):
                raise MoeEdgeError(f"{where} needs either 'text' or 'messages'. {_LINE_FORM}")
            yield where, document
