"""Calibration text, as token sequences."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError
from moeedge.model.files import FILE_MANAGER_FILES
from moeedge.model.template import ChatTemplate
from moeedge.model.text import TextSettings, encode_start
from moeedge.quant.documents import CalibrationSample, read_documents, read_prose

logger = logging.getLogger(__name__)

WINDOW = 512
MIN_TOKENS, MAX_TOKENS = 128, 1 << 19
MAX_FILES = 10_000
_SHORTEST_EXCERPT = 128


class Corpus(NamedTuple):
    sequences: list[list[int]]
    sources: list[tuple[str, int]]  # Each file's name, and its number of tokens.

    def with_sampled(self, sampled: list[list[int]]) -> Corpus:
        source = "sampled by the model", sum(map(len, sampled))
        return Corpus(self.sequences + sampled, [*self.sources, source]) if sampled else self


class SequenceBatch(NamedTuple):
    sequences: list[list[int]]
    rows: slice  # Where the batch's tokens lie when all sequences are joined end to end.


def read_corpus(paths: Sequence[Path], tokenizer: Tokenizer, settings: TextSettings) -> Corpus:
    """Tokenises every sample and cuts it into windows. No token is padded or dropped."""
    template = ChatTemplate(tokenizer, settings)
    corpus = Corpus([], [])
    total = 0
    for path in _list_files(paths) if paths else _default_files():
        before = total
        for each in read_documents(path):
            tokens = _encode(each, tokenizer, template if settings.chat_template else None)
            total += len(tokens)
            if total > MAX_TOKENS:
                raise MoeEdgeError(f"{path} takes the text over {MAX_TOKENS:,} tokens. Use a part of it.")
            corpus.sequences.extend(tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW))
        corpus.sources.append((path.name, total - before))
    if total < MIN_TOKENS:
        named = ", ".join(map(str, paths))
        raise MoeEdgeError(
            f"The text in {named} holds {total} tokens. Give at least {MIN_TOKENS}, ideally 25,000."
        )
    return corpus


def sample(sequences: list[list[int]], tokens: int) -> list[list[int]]:
    """Returns evenly spaced sequences that hold about `tokens` tokens in all."""
    count = max(1, len(sequences) * tokens // max(tokens, sum(map(len, sequences))))
    return [sequences[index * len(sequences) // count] for index in range(count)]


def excerpts(sequences: list[list[int]], tokens: int) -> list[list[int]]:
    """Returns the starts of as many sequences as possible, with about `tokens` tokens in all."""
    length = WINDOW
    while length > _SHORTEST_EXCERPT and sum(min(len(sequence), length) for sequence in sequences) > tokens:
        length -= 4
    return sample([sequence[:length] for sequence in sequences], tokens)


def cut_into_batches(sequences: list[list[int]], tokens: int) -> list[SequenceBatch]:
    batches: list[SequenceBatch] = []
    start = 0
    for sequence in sequences:
        stop = start + len(sequence)
        if batches and stop - batches[-1].rows.start <= tokens:
            batches[-1] = SequenceBatch(
                [*batches[-1].sequences, sequence], slice(batches[-1].rows.start, stop)
            )
        else:
            batches.append(SequenceBatch([sequence], slice(start, stop)))
        start = stop
    return batches


def default_prose() -> str:
    return read_prose(Path(str(files("moeedge.calibration") / "prose.jsonl")))


def _default_files() -> list[Path]:
    return sorted(
        Path(str(file)) for file in files("moeedge.calibration").iterdir() if file.name.endswith(".jsonl")
    )


def _list_files(paths: Sequence[Path]) -> Iterable[Path]:
    """Lists the given files, and the files in the given folders. A file that is named twice counts once."""
    found: dict[Path, Path] = {}
    for path in paths:
        inside = list(islice(_walk(path), MAX_FILES + 1)) if path.is_dir() else [path]
        if not inside:
            raise MoeEdgeError(f"The folder {path} holds no files. Put text or .jsonl files in it.")
        found |= {Path(os.path.realpath(file)): file for file in inside}
        if len(found) > MAX_FILES or len(inside) > MAX_FILES:
            raise MoeEdgeError(f"{path} takes the text over {MAX_FILES:,} files. Use fewer.")
    return found.values()


def _walk(folder: Path) -> Iterator[Path]:
    """Yields a folder's files in sorted order, and skips hidden files and folders."""
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or path.name in FILE_MANAGER_FILES):
            if path.is_file():
                yield path
            elif path.is_dir() and not path.is_symlink():
                yield from _walk(path)
            else:
                logger.warning(
                    f"Leaving out {path}: it is not a file or a folder, or it is a link to a folder."
                )


def _encode(document: CalibrationSample, tokenizer: Tokenizer, template: ChatTemplate | None) -> list[int]:
    if not (document.messages and template):
        text = document.text or "\n\n".join(message["content"] for message in document.messages)
        return encode_start(tokenizer, text, MAX_TOKENS + 1)
    options = {"tools": document.tools} if document.tools else {}
    try:
        return template.encode(document.messages, MAX_TOKENS + 1, open_answer=False, options=options)
    except MoeEdgeError as error:
        raise MoeEdgeError(f"{document.where}: {error}") from None
