"""Inputs that could take a slow route, each beside its easy twin.

python benchmarks/hard_cases.py
"""

from functools import partial

import jax
import numpy as np
from harness import describe_machine, in_each_precision, print_row, race, random_hmms

import lmtheory as lt

KEY = jax.random.key(0)


def one_rare_token():
    """One text of 256 holds a token to which every state gives 1e-290."""
    usual = random_hmms(32, 32, 31)
    tasks, easy = usual.tasks, np.asarray(usual.sample(KEY, 256, 256).tokens)
    emissions = np.pad(
        np.float64(tasks.emissions), ((0, 0), (0, 0), (0, 1)), constant_values=1e-290
    )
    language = lt.Language(lt.HMMTasks(tasks.initial, tasks.transitions, emissions))
    hard = easy.copy()
    hard[100, 100] = 31
    return [partial(language.task_log_likelihoods, tokens) for tokens in (hard, easy)]


def peaked_predictions():
    languages = [random_hmms(24, 40, 40, alpha) for alpha in (0.1, 1.0)]
    return [partial(x.next_log_probs, np.asarray(x.sample(KEY, 64, 128).tokens)) for x in languages]


def context_tree(length):
    language = lt.Language(lt.ContextTreeTasks(2, 8, max_length=length))
    text = np.asarray(language.sample(KEY, 1, length).tokens)[0]
    return [partial(call, text) for call in (language.condition, language.log_prob)]


CASES = {
    "Scores with one token of probability 1e-290, against none": one_rare_token,
    "Predictions from peaked tables, against flat ones": peaked_predictions,
    "A context tree's `condition` against `log_prob`, 4,096 tokens": partial(context_tree, 4096),
    "The same, 32,768 tokens": partial(context_tree, 32_768),
}


def main():
    describe_machine()
    print_row("Work", "Time (ms)", "The twin's (ms)", "Share of the twin's speed", "First call (s)")
    for name, calls in CASES.items():
        (first, hard, _), (_, easy, _) = race(dict(enumerate(calls())), 5).values()
        print_row(
            name, f"{1e3 * hard:.1f}", f"{1e3 * easy:.1f}", f"{easy / hard:.2f}", f"{first:.1f}"
        )


if __name__ == "__main__":
    in_each_precision(main)
