"""`lmtheory posterior`."""

import json
from typing import Any

import jax
import numpy as np
from rich.console import Console

from .._language.language import Language
from .._reader.bayes import core_of
from .._reader.cursor import possible_rows
from .._storage.text import one_line
from .._text.batch import Batch, by_length
from .._text.tokens import Ragged, Tokens, pad_to, stack
from .inputs import open_language, open_sequences
from .output import as_table, finite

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
    """A few calls for each group of like length, so that a large file takes bounded memory."""
    texts, answers = Ragged(sequences), {}
    for group in by_length(texts)[0]:
        length = int(texts.lengths[group].max())
        size = max(1, _TOKENS_PER_CALL // max(length, language.num_tasks))
        for start in range(0, len(group), size):
            part = group[start : start + size].tolist()
            tokens = pad_to(stack([sequences[index] for index in part]), length)
            for index, answer in zip(part, _answer_batch(language, tokens), strict=True):
                answers[index] = {"index": index, "length": len(sequences[index]), **answer}
    return [answers[index] for index in range(len(sequences))]


def _answer_batch(language: Language, tokens: Tokens) -> list[dict[str, Any]]:
    result = jax.device_get(language.posterior(tokens, throw=False))
    rows = None
    if not result.possible.all():
        rows = np.asarray(possible_rows(core_of(language), jax.device_put(Batch(tokens).tokens)))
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
    rows = [["#", "text", "task", "prob", "ambiguity", "log evidence"]]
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
        rows.append(cells)
    console.print(as_table(rows, right=(0, 3, 4, 5)))
