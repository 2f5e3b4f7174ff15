"""Files of sequences: one on each line, JSON Lines, or a JSON array."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Int

from .._language.language import Language
from .._storage.text import one_line, read_text
from .._text.names import canonical, suggest
from .._text.records import json_records

MAX_BYTES = 256 * 2**20
MAX_SEQUENCES = 2**22

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*("|\]\s*$)')
_LATER_JSON = re.compile(r'\n[ \t]*+[\[{][\s{]{0,80}+"')
_EXPECTED = 'Write a sequence as {"text": "its tokens"}.'
_LINE = re.compile(r"\S.*")
_WHOLE_LINE = re.compile(r".+")


def read_sequences(file: BinaryIO, name: str, language: Language) -> list[Int[np.ndarray, " time"]]:
    """The tokens of every sequence in the file. Blank lines are skipped."""
    text = read_text(file, name, MAX_BYTES)
    found = _records(text, name) if _is_json(text, name, language) else _lines(text, language)
    # One more than the limit shows that it is passed, without listing all the rest.
    texts = list(islice(found, MAX_SEQUENCES + 1))
    if len(texts) > MAX_SEQUENCES:
        raise ValueError(f"{name} holds more than the limit of {MAX_SEQUENCES:,} sequences.")
    sequences = []
    for place, words in texts:
        try:
            sequences.append(language.vocabulary.encode_part(words))
        except ValueError as error:
            raise ValueError(f"{name}, {place}: {one_line(error)}") from None
    if not sequences:
        raise ValueError(f"{name} holds no sequences.")
    return sequences


def _is_json(text: str, name: str, language: Language) -> bool:
    """The content decides, as JSON may come through a pipe. But a token may be "[" or "{"."""
    first = _LINE.search(text)
    if first is None:
        return False
    opens = text[first.start()] in "[{"
    if opens and PurePath(name).suffix.lower() in (".json", ".jsonl"):
        return True
    # A vocabulary of characters may well spell the JSON itself, so it is no sign of plain text.
    if language.unit == "words" and set(canonical(first[0]).split()) <= set(language.vocabulary):
        return False
    # After a comment or a code fence too, so that the error is about that line.
    return bool(_LOOKS_LIKE_JSON.match(text, first.start()) or _LATER_JSON.search(text))


def _lines(text: str, language: Language) -> Iterator[tuple[str, str]]:
    number, counted = 1, 0
    for line in (_WHOLE_LINE if language.vocabulary.keeps_spaces else _LINE).finditer(text):
        # Blank lines give no sequence, but an error must name the line as an editor counts it.
        number += text.count("\n", counted, line.start())
        counted = line.end()
        yield f"line {number}", line[0]


def _records(text: str, name: str) -> Iterator[tuple[str, str]]:
    for place, record in json_records(text, name, _EXPECTED):
        yield place, _text_of(record, f"{name}, {place}")


def _text_of(record: Any, place: str) -> str:
    if isinstance(record, dict):
        if "text" not in record:
            nearest = one_line(suggest("text", record))
            raise ValueError(f'{place}: there is no "text" field. {nearest}')
        record = record["text"]
    if not isinstance(record, str):
        raise ValueError(f"{place}: this is not text. {_EXPECTED}")
    return record
