"""The report's sections: each runs an experiment and puts its numbers into words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import experiments
from .page import Chart, Section


def _value(table: Mapping[str, np.ndarray], column: str, **where: Any) -> float:
    rows = np.all([table[name] == value for name, value in where.items()], axis=0)
    return table[column][rows].item()


def einstein(seed: int) -> Section:
    num, most, carry = 20_000, 6, 0.1
    table = experiments.einstein_demonstrations(
        carries=(0.0, carry), demonstrations=most, num=num, seed=seed
    )

    def at(column: str, carry: float, shown: int) -> str:
        return f"{_value(table, column, carry=carry, demonstrations=shown):.2g}"

    return Section(
        "Demonstrations remove ambiguity",
        [
            "“Einstein was” may ask for a profession, a nationality or a trait. Theorem 17 of Jiao "
            "et al. (2026) bounds the error of a few-shot prediction by a term that falls "
            "geometrically with the number of demonstrations, plus a term for the history that "
            "leaks past each delimiter, which carry controls.",
            f"Over {num:,} prompts with no leak, the mean ambiguity goes from "
            f"{at('ambiguity', 0, 0)} with no demonstration to {at('ambiguity', 0, most)} with "
            f"{most}, and the mean error from {at('error', 0, 0)} to {at('error', 0, most)}. With "
            f"carry = {carry} the ambiguity ends at {at('ambiguity', carry, most)} and the error "
            f"at {at('error', carry, most)}: the leak is an error that more demonstrations do not "
            "remove.",
        ],
        [
            Chart(
                "einstein_ambiguity",
                "The posterior mass off the dominant task.",
                table,
                "ambiguity",
                "mean ambiguity",
                by="carry",
                log_y=True,
            ),
            Chart(
                "einstein_error",
                "The largest gap between the reader's law of the answer and the true task's.",
                table,
                "error",
                "mean error in probability",
                by="carry",
                log_y=True,
            ),
        ],
    )


def ginc(seed: int) -> Section:
    num, most, lengths = 2500, 64, (3, 5, 8, 10)
    table = experiments.ginc_accuracy(lengths=lengths, demonstrations=most, num=num, seed=seed)

    def at(length: int, shown: int) -> str:
        return f"{_value(table, 'accuracy', k=length, demonstrations=shown):.1%}"

    return Section(
        "The Bayes reader on GINC",
        [
            "GINC (Xie et al., 2022) mixes five hidden Markov models. A prompt shows examples of k "
            "tokens from one of them, and the reader must give the query's most likely last token. "
            "This reader starts afresh at each example. It infers the concept, but is not told the "
            "start property that the label also uses, so it can stay below 100%.",
            f"Over {num:,} prompts for each k, its accuracy with k = {lengths[0]} goes from "
            f"{at(lengths[0], 0)} with no example to {at(lengths[0], most)} with {most}. With "
            f"k = {lengths[1]} the query alone gives {at(lengths[1], 0)}.",
        ],
        [
            Chart(
                "ginc_accuracy",
                "How often the reader's most likely token is the label.",
                table,
                "accuracy",
                "accuracy",
                by="k",
            )
        ],
        [
            ["Accuracy", *(f"k = {length}" for length in lengths)],
            *([f"m = {shown}", *(at(k, shown) for k in lengths)] for shown in (0, 1, 4, most)),
        ],
    )
