"""Inference against the fastest peers: python benchmarks/inference.py [--ginc FILE] [WORK ...].

lmtheory goes through its public call with NumPy input. Each peer gets its tables laid out as it
likes beforehand. A peer has no guard against underflow, so each row says what share of its numbers
are wrong. Ours must be those of float64. Each row is measured in fresh processes, with no cache.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import plain
from harness import (
    describe_machine,
    in_each_precision,
    in_fresh_process,
    peak_megabytes,
    print_row,
    race,
    random_hmms,
    tolerance,
)

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64

jax.config.update("jax_enable_compilation_cache", False)

LANGUAGES = {
    "ginc": lt.zoo.ginc,
    "dense": partial(random_hmms, 32, 32, 32),
    "peaked": partial(random_hmms, 24, 40, 40, 0.1),
    "small": partial(random_hmms, 64, 3, 3),
    "pool": partial(lt.zoo.markov_pool, 2048, 10),
    "peakedpool": partial(lt.zoo.markov_pool, 2048, 10, alpha=0.1),
}
ROWS = {"ginc": (48, 256), "dense": (64, 128), "peaked": (64, 128), "small": (256, 256)}
ROWS |= {"pool": (64, 512), "peakedpool": (64, 512)}
WHOLE_TEXTS = ROWS | {"ginc": (100, 1024), "dense": (128, 256), "peaked": (128, 256)}


def same(answer):
    return answer


def dynamax_scores(initial, transitions, emissions, tokens):
    from dynamax.hidden_markov_model import hmm_filter

    def one(initial, transitions, log_by_token, text):
        return hmm_filter(initial, transitions, log_by_token[text]).marginal_loglik

    every = jax.vmap(jax.vmap(one, (0, 0, 0, None)), (None, None, None, 0))
    return every(initial, transitions, jnp.log(emissions).swapaxes(1, 2), tokens)


# Each kind of work gives the calls, and what turns our answer into the peers' form.


def scores(language, tokens):
    import dynamax.hidden_markov_model  # noqa: F401  Before the clock starts.
    from with_hmmlearn import hmmlearn_scores

    tables = plain.tables(language)
    return same, {
        "lmtheory": partial(language.task_log_likelihoods, tokens),
        "plain JAX": partial(plain.scores, *tables, tokens),
        "dynamax": partial(jax.jit(dynamax_scores), *tables, tokens),
        "hmmlearn": partial(hmmlearn_scores, *map(np.array, tables), tokens),
    }


def predictions(language, tokens):
    return lambda rows: rows[:, 1:], {
        "lmtheory": partial(language.next_log_probs, tokens),
        "plain JAX": partial(plain.predictions, *plain.tables(language), tokens),
    }


def trajectory(language, tokens):
    # In linear space the peer loses the log of a task that is far behind, so probabilities it is.
    tables = plain.tables(language)
    return lambda path: path.probs[:, 1:], {
        "lmtheory": partial(language.posterior_trajectory, tokens),
        "plain JAX": lambda: plain.trajectory(*tables, tokens)[0],
    }


def beliefs(language, tokens):
    return lambda rows: rows[:, 1:], {
        "lmtheory": partial(language.beliefs, tokens),
        "plain JAX": partial(plain.beliefs, *plain.tables(language), tokens),
    }


def extend(language, tokens):
    stream, tables = language.condition(tokens[:, :0]), plain.tables(language)
    return lambda stream: stream.posterior.log_probs, {
        "lmtheory": partial(stream.extend, tokens),
        "plain JAX": lambda: jax.nn.log_softmax(plain.scores(*tables, tokens)),
    }


def gradient(language, tokens):
    """Of the texts' log-likelihood, with respect to the logits of the transitions."""
    import dynamax.hidden_markov_model  # noqa: F401

    initial, transitions, emissions = plain.tables(language)

    def ours(initial, transitions, emissions, tokens):
        tasks = lt.HMMTasks(initial, transitions, emissions)
        return lt.Language(tasks).task_log_likelihoods(tokens)

    def of(score):
        def total(logits, tokens):
            found = score(initial, jax.nn.softmax(logits), emissions, tokens)
            return jax.nn.logsumexp(found, axis=1).sum()

        return partial(jax.jit(jax.grad(total)), jnp.log(transitions), tokens)

    return same, {
        "lmtheory": of(ours),
        "plain JAX": of(plain.scores),
        "dynamax": of(dynamax_scores),
    }


def pool_scores(language, tokens):
    log_by_pair = np.log(language.tasks.transitions).transpose(1, 2, 0).copy()

    def gather():  # One sequence at a time keeps the gathered rows in the cache.
        return np.array([log_by_pair[x[:-1], x[1:]].sum(axis=0) for x in tokens]) - np.log(10)

    return same, {
        "lmtheory": partial(language.task_log_likelihoods, tokens),
        "plain JAX": partial(plain.chain_scores, jnp.asarray(log_by_pair), tokens),
        "NumPy": gather,
    }


def pool_predictions(language, tokens):
    chains = np.array(language.tasks.transitions)
    log_by_pair, all_rows = np.log(chains).transpose(1, 2, 0).copy(), chains.reshape(-1, 100)

    def loop():  # One matmul for every context is faster than gathering each sequence's own.
        rows, log_weights = [], np.zeros((len(tokens), len(chains)))
        for last, token in zip(tokens.T[:-1], tokens.T[1:], strict=True):
            log_weights += log_by_pair[last, token]
            weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
            rows.append((weights @ all_rows).reshape(-1, 10, 10)[np.arange(len(token)), token])
        rows = np.stack(rows, axis=1)
        return np.log(rows / rows.sum(axis=2, keepdims=True))

    return lambda rows: rows[:, 2:], {
        "lmtheory": partial(language.next_log_probs, tokens),
        "plain JAX": partial(plain.chain_predictions, jnp.asarray(log_by_pair), tokens),
        "NumPy": loop,
    }


WORK = {
    f"{name}-{kind.__name__}": (name, kind, WHOLE_TEXTS if kind is scores else ROWS)
    for kind in (scores, predictions, trajectory, beliefs, extend, gradient)
    for name in ("ginc", "dense", "peaked", "small")
    if (name, kind) != ("ginc", gradient)  # The peers' is NaN beside an impossible task.
}
for name in "pool", "peakedpool":
    WORK[f"{name}-scores"] = name, pool_scores, ROWS
    WORK[f"{name}-predictions"] = name, pool_predictions, ROWS


def prepare(work, ginc):
    name, kind, sizes = WORK[work]
    language, (num, length) = LANGUAGES[name](), sizes[name]
    if name == "ginc" and ginc:
        texts = [json.loads(line)["text"] for line in ginc.read_text().splitlines()]
        tokens = language.encode(texts)[:num, :length]
    else:
        tokens = np.asarray(language.sample(jax.random.key(0), num, length).tokens)
    return tokens, *kind(language, tokens)


def measure(work, options):
    """Each contestant's first and later seconds, and the share of its numbers that are wrong."""
    tokens, convert, calls = prepare(work, options.ginc)
    results = race(calls, options.rounds)
    answers = {
        name: np.asarray(result[2]) for name, result in results.items() if name != "lmtheory"
    }
    exact = answers["lmtheory"] = np.asarray(convert(results["lmtheory"][2]))
    if not jax.config.jax_enable_x64:
        name, kind, _ = WORK[work]
        with with_x64(True):
            exact = np.asarray(convert(kind(LANGUAGES[name](), tokens)[1]["lmtheory"]()))
    close = tolerance(1e-6 if "dynamax" in calls else 1e-10)
    wrong = {name: np.mean(~np.isclose(x, exact, close, close)) for name, x in answers.items()}
    assert not wrong["lmtheory"], f"{work} differs from float64"
    # Only underflow may part us from plain JAX, and only GINC's predictions suffer it in float64.
    if jax.config.jax_enable_x64:
        back = np.exp if work == "ginc-predictions" else same
        np.testing.assert_allclose(back(answers["plain JAX"]), back(exact), 1e-9, 1e-11)
    return {name: (*result[:2], wrong[name]) for name, result in results.items()}


def added_peak(work, name, options):
    call, before = prepare(work, options.ginc)[-1][name], peak_megabytes()
    jax.block_until_ready(call())
    return peak_megabytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any part of these names: {', '.join(WORK)}")
    parser.add_argument("--ginc", type=Path, help="GINC's val.json; by default, sampled documents")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="also what one call adds to the peak")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps((measure, added_peak)[len(options.child) - 1](*options.child, options)))
        return
    chosen = [work for work in WORK if any(part in work for part in options.work or [""])]
    if not chosen:
        parser.error(f"no such work: choose from {', '.join(WORK)}")

    describe_machine("dynamax", "hmmlearn")
    print_row("Work", "By", "Time (ms)", "First (s)", "Times slower", "Range", "Wrong", "Peak (MB)")
    print_row(*["---"] * 8)
    for work in chosen:
        runs = [in_fresh_process("--child", work) for _ in range(options.processes)]
        for name in runs[0]:
            first, later, wrong = np.median([run[name] for run in runs], axis=0)
            ratios = [run[name][1] / run["lmtheory"][1] for run in runs]
            times = f"{1e3 * later:.1f}", f"{first:.1f}", f"{statistics.median(ratios):.1f}"
            peak = f"{in_fresh_process('--child', work, name):.0f}" if options.memory else ""
            spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
            print_row(work, name, *times, spread, f"{wrong:.1%}", peak)


if __name__ == "__main__":
    in_each_precision(main)
