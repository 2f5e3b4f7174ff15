"""The report's sections on the Bayes reader: each runs an experiment and puts it into words."""

import numpy as np

from .. import experiments
from .page import Chart, Section, cell, rows_where


def einstein(seed: int) -> Section:
    num, most, carry = 20_000, 6, 0.1
    table = experiments.einstein_demonstrations(
        carries=(0.0, carry), demonstrations=most, num=num, seed=seed
    )

    def at(column: str, carry: float, shown: int) -> str:
        return f"{cell(table, column, carry=carry, demonstrations=shown):.2g}"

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
        return f"{cell(table, 'accuracy', k=length, demonstrations=shown):.1%}"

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


def steps(seed: int) -> Section:
    num, leaks, shown = 4000, (0.0, 0.01, 1.0), (0, 1, 2, 4, 8)
    table = experiments.arithmetic_accuracy(leaks=leaks, demonstrations=shown, num=num, seed=seed)
    prompts = "answer only", "every step"

    def at(leak: float, prompt: str, m: int) -> str:
        return f"{cell(table, 'accuracy', leak=leak, prompt=prompt, demonstrations=m):.0%}"

    return Section(
        "What showing the steps buys",
        [
            "Each prompt composes three maps modulo 7, and the reader must give the final answer. "
            "Pretraining repeats one map, except that with probability leak it composes any three. "
            "Theorem 26 promises nothing for a composition that the reader's prior rules out: its "
            "prior-mismatch term is then at least the mass on such paths.",
            f"Over {num:,} prompts with no leak, {shown[-1]} demonstrations of every step give "
            f"{at(0, 'every step', shown[-1])}, where chance is {1 / 7:.0%}. With a leak of "
            f"{leaks[1]}, four demonstrations give {at(leaks[1], 'every step', 4)} with the steps "
            f"and {at(leaks[1], 'answer only', 4)} with the answers only, against "
            f"{at(leaks[1], 'zero-shot', 0)} for the query alone.",
        ],
        [
            Chart(
                f"steps_leak_{leak:g}",
                f"Leak {leak:g}: how often the reader's final answer is the true path's.",
                rows_where(table, leak=leak),
                "accuracy",
                f"accuracy, leak {leak:g}",
                by="prompt",
                y_range=(0, 1.04),
            )
            for leak in leaks
        ],
        [
            ["Accuracy", *(f"m = {m}" for m in shown)],
            *(
                [f"leak {leak:g}, {prompt}", *(at(leak, prompt, m) for m in shown)]
                for leak in leaks
                for prompt in prompts
            ),
        ],
    )


def separation(seed: int) -> Section:
    table, shells = experiments.separated_paths(seed=seed), experiments.hamming_shells(seed=seed)
    distances = np.unique(table["K"]).tolist()
    lines = [rows_where(table, K=distance) for distance in distances]
    slopes = [np.polyfit(x["demonstrations"][1:], x["log_ambiguity"][1:], 1)[0] for x in lines]
    true_path = rows_where(shells, distance=0)
    return Section(
        "Paths that are further apart are told apart faster",
        [
            "Each of five tasks emits its own token 60% of the time, a path has four steps, and "
            "the prior is a codebook whose paths differ in at least K steps. Theorem 26 gives an "
            "error that falls with the exponent mK, so the slope of the log ambiguity should grow "
            "in proportion to K.",
            f"From m = {lines[0]['demonstrations'][1]} on, the slope is {slopes[0]:.2f} nats for "
            f"each demonstration at K = {distances[0]}, and {slopes[-1] / slopes[0]:.1f} times "
            f"that at K = {distances[-1]}. With all paths allowed, the true path's mean posterior "
            f"goes from {true_path['mass'][0]:.2g} to {true_path['mass'][-1]:.3f} over "
            f"{true_path['demonstrations'][-1]} demonstrations.",
        ],
        [
            Chart(
                "separation_ambiguity",
                "The log of the posterior mass off the dominant path.",
                table,
                "log_ambiguity",
                "mean log ambiguity (nats)",
                by="K",
            ),
            Chart(
                "separation_shells",
                "The posterior mass at each Hamming distance from the true path.",
                shells,
                "mass",
                "mean posterior mass",
                by="distance",
            ),
        ],
        [
            ["", *(f"K = {distance}" for distance in distances)],
            ["Slope", *(f"{slope:.2f}" for slope in slopes)],
            ["Slope / K", *(f"{s / k:.2f}" for s, k in zip(slopes, distances, strict=True))],
        ],
    )
