"""`lt.fit` beside hmmlearn and plain JAX, and on English.

    python benchmarks/fitting.py [speed] [english] [--text FILE]

The English is by default Python's own language reference, from `pydoc_data`.
"""

import argparse
import re
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import plain
from harness import (
    describe_machine,
    in_each_precision,
    print_row,
    race,
    random_hmms,
    seconds,
    tolerance,
)
from hmmlearn.hmm import CategoricalHMM

import lmtheory as lt

STEPS = 50


def random_tables(seed, states, vocab):
    rng = np.random.default_rng(seed)
    shapes = (states, 1), (states, (1, states)), (vocab, (1, states))
    return [rng.dirichlet(np.ones(size), shape) for size, shape in shapes]


def by_hmmlearn(tables, tokens):
    options = {"n_iter": STEPS, "tol": -np.inf, "init_params": "", "implementation": "scaling"}
    model = CategoricalHMM(tables[0].shape[1], n_features=tables[2].shape[2], **options)
    model.startprob_, model.transmat_, model.emissionprob_ = (x[0] for x in tables)
    arguments = tokens.reshape(-1, 1), [tokens.shape[1]] * len(tokens)
    return -model.fit(*arguments).score(*arguments) / tokens.size


@jax.jit
def plain_step(tables, tokens):
    total, slopes = jax.value_and_grad(lambda x: plain.scores(*x, tokens).sum())(tables)
    counts = [x * slope for x, slope in zip(tables, slopes, strict=True)]
    return -total / tokens.size, [x / x.sum(axis=-1, keepdims=True) for x in counts]


def by_plain_jax(tables, tokens):
    for _ in range(STEPS + 1):
        loss, tables = plain_step(tables, tokens)
    return float(loss)


def compare(states, vocab, num, length):
    truth = random_hmms(1, states, vocab, alpha=0.2)
    tokens = np.asarray(truth.sample(jax.random.key(0), num, length).tokens)
    tables = random_tables(1, states, vocab)
    start, options = lt.Language(lt.HMMTasks(*tables)), {"max_steps": STEPS, "tolerance": 0}
    calls = {
        "lmtheory": lambda: lt.fit(start, tokens, progress=False, **options).loss,
        "hmmlearn": lambda: by_hmmlearn(tables, tokens),
        "plain JAX": lambda: by_plain_jax(tables, tokens),
    }
    with warnings.catch_warnings(action="ignore"):  # It is stopped before it has converged.
        times = race(calls, 3)
    first, own, loss = times.pop("lmtheory")
    gap = abs(loss - times["hmmlearn"][2])
    assert gap < tolerance(1e-9), gap
    ratios = (f"{x[1] / own:.1f}x" for x in times.values())
    name = f"{states} states, {num} x {length}"
    print_row(name, f"{1000 * own / STEPS:.1f} ms", f"{first:.1f} s", *ratios, f"{gap:.0e}")


def speed():
    print_row("Work", "A step", "First call", "Than hmmlearn", "Than plain JAX", "Loss differs by")
    for sizes in (16, 32, 256, 256), (4, 4, 256, 256), (64, 32, 64, 256), (16, 32, 1, 65_536):
        compare(*sizes)


def english(path):
    text = " ".join(topics.values()) if path is None else path.read_text("utf-8")
    text = re.sub("[^a-z]+", " ", text.lower())
    letters = sorted(set(text))
    texts = [text[i : i + 256] for i in range(0, min(len(text), 400 * 256), 256)]
    size, cut = len(letters), len(texts) * 4 // 5
    starts = {"Bigram": lt.NGramTasks(np.full((1, size, size), 1 / size))}
    starts |= {f"HMM, {n} states": lt.HMMTasks(*random_tables(1, n, size)) for n in (16, 32)}
    print_row("Language", "Held-out loss", "Steps", "Time")
    for name, tasks in starts.items():
        start = lt.Language(tasks, vocabulary=letters)
        options = {"held_out": texts[cut:], "pseudo_count": 0.1, "progress": False}
        spent, fit = seconds(lambda x=start, y=options: lt.fit(x, texts[:cut], **y))
        print_row(name, f"{fit.held_out:.3f}", fit.history["step"][-1], f"{spent:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "english"])
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_args()
    describe_machine("hmmlearn")
    if "speed" in arguments.parts:
        speed()
    if "english" in arguments.parts:
        english(arguments.text)


if __name__ == "__main__":
    in_each_precision(main)
