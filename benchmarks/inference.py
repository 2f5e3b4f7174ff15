"""Scoring and prediction against the fastest peers: python benchmarks/inference.py [--ginc FILE].

lmtheory goes through its public call with NumPy input. Each peer gets its tables laid out as it
likes beforehand. The answers must agree before a time is printed.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import describe_machine, in_fresh_process, peak_megabytes, print_row, race, random_hmms

import lmtheory as lt

jax.config.update("jax_enable_x64", True)


def documents(language, num, length):
    return np.asarray(language.sample(jax.random.key(0), num, length).tokens)


def ours(language, method, tokens):
    """With JAX_NUM_CPU_DEVICES=2, also sharded, so that each core has tasks of its own."""
    each = {"lmtheory": language} | (
        {"sharded": lt.shard(language)} if jax.device_count() > 1 else {}
    )
    return {name: functools.partial(getattr(x, method), tokens) for name, x in each.items()}


def hmm_contestants(language, tokens):
    from dynamax.hidden_markov_model import hmm_filter
    from hmmlearn.hmm import CategoricalHMM

    hmm = language.tasks
    tables = [np.array(table) for table in (hmm.initial, hmm.transitions, hmm.emissions)]
    models = []
    for initial, transitions, emissions in zip(*tables, strict=True):
        model = CategoricalHMM(len(initial), n_features=hmm.vocab_size, implementation="scaling")
        model.startprob_, model.transmat_, model.emissionprob_ = initial, transitions, emissions
        models.append(model)

    def score(model, sequence):
        try:
            return model.score(sequence[:, None])
        except ValueError:  # How its scaling mode reports a sequence of probability zero.
            return -np.inf

    def filter_one(initial, transitions, log_by_token, sequence):
        return hmm_filter(initial, transitions, log_by_token[sequence]).marginal_loglik

    filter_all = jax.jit(jax.vmap(jax.vmap(filter_one, (0, 0, 0, None)), (None, None, None, 0)))
    prepared = jnp.asarray(tables[0]), jnp.asarray(tables[1]), hmm.log_emissions.swapaxes(1, 2)
    return {
        **ours(language, "task_log_likelihoods", tokens),
        "dynamax": lambda: filter_all(*prepared, tokens),
        "hmmlearn": lambda: np.array([[score(model, x) for model in models] for x in tokens]),
    }


def ginc(options):
    language = lt.zoo.ginc()
    if options.ginc is None:
        return hmm_contestants(language, documents(language, 100, 1024))
    lines = options.ginc.read_text().splitlines()
    return hmm_contestants(language, language.encode([json.loads(line)["text"] for line in lines]))


def hmms(tasks, states, vocab, num, length):
    language = random_hmms(tasks, states, vocab)
    return hmm_contestants(language, documents(language, num, length))


def pool():
    language = lt.zoo.markov_pool(2048, 10)
    chains = np.array(language.tasks.transitions)
    return language, documents(language, 64, 512), chains, np.log(chains).transpose(1, 2, 0).copy()


def pool_scores(options):
    language, tokens, _, log_by_pair = pool()

    def gather():  # One sequence at a time keeps the gathered rows in the cache.
        return np.array([log_by_pair[x[:-1], x[1:]].sum(axis=0) for x in tokens]) - np.log(10)

    return {**ours(language, "task_log_likelihoods", tokens), "NumPy": gather}


def pool_predictions(options):
    language, tokens, chains, log_by_pair = pool()
    all_rows = chains.reshape(len(chains), -1)

    def loop():  # One matmul for every context is faster than gathering each sequence's own.
        rows = np.full((len(tokens), tokens.shape[1] + 1, 10), 0.1)
        log_weights = np.zeros((len(tokens), len(chains)))
        for t, token in enumerate(tokens.T):
            if t:
                log_weights += log_by_pair[tokens[:, t - 1], token]
            weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
            rows[:, t + 1] = (weights @ all_rows).reshape(-1, 10, 10)[np.arange(len(token)), token]
        return np.log(rows / rows.sum(axis=2, keepdims=True))

    return {**ours(language, "next_log_probs", tokens), "NumPy": loop}


WORK = {
    "ginc": ginc,
    "dense-hmms": lambda options: hmms(32, 32, 32, 128, 256),
    "small-hmms": lambda options: hmms(64, 3, 3, 256, 256),
    "pool-scores": pool_scores,
    "pool-predictions": pool_predictions,
}


def check_equal(peer, theirs, ours):
    theirs, ours = np.asarray(theirs), np.asarray(ours)
    if peer == "dynamax":  # It lifts small probabilities to 1e-15, so it cannot say -inf.
        possible = np.isfinite(ours)
        np.testing.assert_allclose(theirs[possible], ours[possible], rtol=1e-6)
    else:
        np.testing.assert_allclose(theirs, ours, rtol=1e-10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ginc", type=Path, help="GINC's val.json; by default, sampled documents")
    parser.add_argument("--only", choices=WORK, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-memory", action="store_true", help="skip the fresh processes")
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory:
        call = WORK[options.memory[0]](options)[options.memory[1]]
        before = peak_megabytes()
        jax.block_until_ready(call())
        print(peak_megabytes() - before)
        return

    describe_machine("dynamax", "hmmlearn")
    print_row("Work", "Library", "Time (ms)", "First call (s)", "Added peak (MB)", "Times slower")
    print_row(*["---"] * 6)
    for work in options.only or WORK:
        results = race(WORK[work](options), options.rounds)
        _, our_time, expected = results["lmtheory"]
        for name, (first, time, answer) in results.items():
            check_equal(name, answer, expected)
            memory = np.nan if options.no_memory else in_fresh_process("--memory", work, name)
            figures = f"{1e3 * time:.1f}", f"{first:.1f}", f"{memory:.0f}", f"{time / our_time:.1f}"
            print_row(work, name, *figures)


if __name__ == "__main__":
    main()
