"""The report's sections on the Bayes reader."""

import numpy as np

from ..._text.columns import cell, distinct, rows_where
from .page import Chart, Section
from .results import Result


def einstein(result: Result) -> Section:
    table = result.table
    most, carry = max(table["demonstrations"]), max(table["carry"])

    def at(column: str, carry: float, shown: int) -> str:
        return f"{cell(table, column, carry=carry, demonstrations=shown):.2g}"

    return Section(
        "Demonstrations remove ambiguity",
        "By Theorem 17, the error of a few-shot prediction falls geometrically with the number of "
        "demonstrations, down to a floor set by the history that is carried past each delimiter.",
        f"{most} demonstrations take the mean error from {at('error', 0, 0)} to "
        f"{at('error', 0, most)}, but only to {at('error', carry, most)} if some history is "
        "carried.",
        "“Einstein was” may ask for a profession, a nationality or a trait. Each point is a mean "
        f"over the same {result.settings['num']:,} queries.",
        [
            Chart(result, "The posterior mass off the dominant task.", {"y": "ambiguity"}),
            Chart(
                result,
                "The largest gap between the reader's law of the answer and the true task's.",
                {"y": "error"},
            ),
        ],
        figures={
            f"Mean {column}, {shown} demonstrations, carry {each:g}": at(column, each, shown)
            for column in ("ambiguity", "error")
            for each, shown in ((0, 0), (0, most), (carry, most))
        },
    )


def ginc(result: Result) -> Section:
    table = result.table
    most, lengths = max(table["demonstrations"]), distinct(table, "k")

    def at(length: int, shown: int) -> str:
        return f"{cell(table, 'accuracy', k=length, demonstrations=shown):.1%}"

    return Section(
        "The Bayes reader on GINC",
        "Xie et al. (2022) argue that a Bayesian reader grows more accurate with both the number "
        "of examples and their length k.",
        f"Examples of only {lengths[0]} tokens take the accuracy from {at(lengths[0], 0)} to "
        f"{at(lengths[0], most)}. With {lengths[1]} tokens, the query alone gives "
        f"{at(lengths[1], 0)}.",
        "GINC mixes five hidden Markov models. A prompt shows examples of k tokens from one of "
        "them, and the label is the query's most likely last token. The reader starts afresh at "
        "each example. It infers the concept, but is not told the start property that the label "
        f"also uses, so it can stay below 100%. Each k has {result.settings['num']:,} prompts.",
        [Chart(result, "How often the reader's most likely token is the label.")],
        [
            ["Accuracy", *(f"k = {length}" for length in lengths)],
            *([f"m = {shown}", *(at(k, shown) for k in lengths)] for shown in (0, 1, 4, most)),
        ],
    )


def steps(result: Result) -> Section:
    table = result.table
    leaks, shown = distinct(table, "leak"), distinct(table, "demonstrations")

    def at(leak: float, prompt: str, m: int) -> str:
        return f"{cell(table, 'accuracy', leak=leak, prompt=prompt, demonstrations=m):.0%}"

    return Section(
        "What showing the steps buys",
        "By Theorem 26, demonstrations of every step identify a composition of tasks, but nothing "
        "is promised for one that the reader's prior rules out.",
        f"If pretraining has a few compositions, four demonstrations give "
        f"{at(leaks[1], 'every step', 4)} with the steps and {at(leaks[1], 'answer only', 4)} "
        f"without. If it has none, the steps give {at(0, 'every step', 4)}, where chance is "
        f"{1 / 7:.0%}.",
        f"Each of {result.settings['num']:,} prompts composes three maps modulo 7, and the reader "
        "must give the final answer. Pretraining repeats one map, except that with probability "
        "leak it composes any three.",
        [
            Chart(result, f"Leak {leak:g}: how often the final answer is right.", {"leak": leak})
            for leak in leaks
        ],
        [
            ["Demonstrations", *map(str, shown)],
            *(
                [f"Accuracy, leak {leak:g}, {prompt}", *(at(leak, prompt, m) for m in shown)]
                for leak in leaks
                for prompt in ("answer only", "every step")
            ),
        ],
    )


def separation(codebooks: Result, shells: Result) -> Section:
    distances = distinct(codebooks.table, "K")
    lines = [rows_where(codebooks.table, K=distance) for distance in distances]
    slopes = [np.polyfit(x["demonstrations"][1:], x["log_ambiguity"][1:], 1)[0] for x in lines]
    true_path = rows_where(shells.table, distance=0)
    return Section(
        "Paths that are further apart are told apart faster",
        "If paths differ in at least K steps, the error of Theorem 26 falls with the exponent mK, "
        "so the slope of the log ambiguity should grow in proportion to K.",
        f"Paths {distances[-1] / distances[0]:g} times as far apart are told apart "
        f"{slopes[-1] / slopes[0]:.1f} times as fast.",
        "Each of five tasks emits its own token 60% of the time, and a path has four steps. The "
        f"first figure has {codebooks.settings['num']:,} prompts under a codebook for each K, and "
        f"the slopes are fitted from m = {lines[0]['demonstrations'][1]} on. The second has "
        f"{shells.settings['num']:,} prompts under a uniform prior.",
        [
            Chart(codebooks, "The log of the posterior mass off the dominant path."),
            Chart(shells, "The posterior mass at each Hamming distance from the true path."),
        ],
        [
            ["", *(f"K = {distance}" for distance in distances)],
            ["Slope", *(f"{slope:.2f}" for slope in slopes)],
            ["Slope / K", *(f"{s / k:.2f}" for s, k in zip(slopes, distances, strict=True))],
        ],
        figures={
            f"The true path's posterior with all paths allowed, m = {m}": f"{mass:.3g}"
            for m, mass in zip(
                true_path["demonstrations"][1::2], true_path["mass"][1::2], strict=True
            )
        },
    )
