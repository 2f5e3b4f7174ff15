"""`lmtheory posterior`."""

import json
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._language.language import Language
from .._reader.bayes import core_of
from .._reader.cursor import possible_rows
from .._storage.text import one_line
from .._text.batch import bucket
from .._text.tokens import PAD
from .inputs import open_language, open_sequences
from .output import finite

_TOKENS_PER_CALL = 2**17
_SHOWN_CHARACTERS = 60


def run(source: str, file: str, as_json: bool) -> None:
    language = open_language(source)
    sequences = open_sequences(file, language)
    answers = _answers(language, sequences)
    if as_json:
        for answer in answers:
            print(json.dumps(answer, allow_nan=False))
    else:
        _print_table(language, sequences, answers)


def _answers(language: Language, sequences: list[np.ndarray]) -> list[dict[str, Any]]:
    """Sequences of like length go together, so that one long line does not pad all the others."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, tokens in enumerate(sequences):
        groups[max(128, 1 << (len(tokens) - 1).bit_length())].append(index)
    answers: dict[int, dict[str, Any]] = {}
    for indices in groups.values():
        length = bucket(max(len(sequences[index]) for index in indices))
        size = min(len(indices), max(1, _TOKENS_PER_CALL // max(length, language.num_tasks)))
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            tokens = np.full((size, length), PAD, np.int32)
            for row, index in zip(tokens, part, strict=False):
                row[: len(sequences[index])] = sequences[index]
            for index, answer in zip(part, _answer_batch(language, tokens), strict=False):
                answers[index] = {"index": index, "length": len(sequences[index]), **answer}
    return [answers[index] for index in range(len(sequences))]


def _answer_batch(language: Language, tokens: np.ndarray) -> list[dict[str, Any]]:
    result = jax.device_get(language.posterior(tokens, throw=False))
    rows = None
    if not result.possible.all():
        rows = np.asarray(possible_rows(core_of(language), jax.device_put(tokens)))
    names, answers = language.task_names, []
    for i, possible in enumerate(result.possible.tolist()):
        dominant = int(result.dominant[i])
        answer = {
            "possible": possible,
            "dominant": dominant,
            "task": names[dominant] if possible else None,
            "probs": result.probs[i].tolist() if possible else None,
            "ambiguity": finite(float(result.ambiguity[i])),
            "log_ambiguity": finite(float(result.log_ambiguity[i])),
            "entropy": finite(float(result.entropy[i])),
            "log_evidence": finite(float(result.log_evidence[i])),
        }
        if rows is not None and not possible:
            position = int(np.argmin(rows[i])) - 1
            token = language.vocabulary[tokens[i, position]]
            answer["error"] = f"impossible: no task can produce {token!r} at position {position}"
        answers.append(answer)
    return answers


def _print_table(
    language: Language, sequences: list[np.ndarray], answers: list[dict[str, Any]]
) -> None:
    table = Table(box=None, header_style="bold", pad_edge=False)
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("text", overflow="fold")
    table.add_column("task", overflow="fold")
    for heading in ("prob", "ambiguity", "log evidence"):
        table.add_column(heading, justify="right", no_wrap=True, min_width=len(heading))
    console = Console(highlight=False)
    room = min(_SHOWN_CHARACTERS, max(20, console.width - 54))
    for tokens, answer in zip(sequences, answers, strict=True):
        text = one_line(language.decode(tokens[:room]))
        cells = [str(answer["index"]), text if len(text) <= room else text[: room - 3] + "..."]
        if answer["possible"]:
            cells += [
                answer["task"],
                f"{answer['probs'][answer['dominant']]:.4f}",
                f"{answer['ambiguity']:.3g}",
                f"{answer['log_evidence']:.4f}",
            ]
        else:
            cells += [answer["error"], "-", "-", "-inf"]
        table.add_row(*map(Text, cells))  # Text is shown as it is, never read as markup.
    console.print(table)
