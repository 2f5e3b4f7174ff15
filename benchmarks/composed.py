"""The composed families and looking back, beside plain JAX, NumPy, hmmlearn and dynamax.

python benchmarks/composed.py [speed | blocks]
"""

import json
import math
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import (
    TABLES,
    describe_machine,
    in_each_precision,
    in_fresh_process,
    peak_megabytes,
    print_row,
    race,
    random_hmms,
)

import lmtheory as lt

BATCH, TIME, RNG = 64, 256, np.random.default_rng(0)


def both(reader, tokens):
    """One reader, written once as `start, step = reader(xp)`, run by `lax.scan` and by a loop."""
    padded = np.pad(tokens, ((0, 0), (0, 1))).T

    @jax.jit
    def plain(padded):
        start, step = reader(jnp)
        return jnp.log(jax.lax.scan(step, start, padded)[1]).swapaxes(0, 1)

    def numpy():
        (state, step), rows = reader(np), []
        for token in padded:
            state, law = step(state, token)
            rows.append(law)
        return np.log(np.stack(rows, axis=1))

    return {"plain JAX": lambda: plain(padded), "NumPy": numpy}


def added(table, index, values):
    if isinstance(table, np.ndarray):
        table[index] += values
        return table
    return table.at[index].add(values)


def dirichlet(size, order):
    def reader(xp):
        def step(state, token):
            counts, context, seen = state
            row = counts[np.arange(BATCH), context] + 1.0
            counts = added(counts, (np.arange(BATCH), context, token), 1.0 * (seen >= order))
            after = counts, (context * size + token) % size**order, seen + 1
            return after, row / row.sum(axis=1, keepdims=True)

        return (xp.zeros((BATCH, size**order, size)), xp.zeros(BATCH, int), 0), step

    return reader


def pool(chains, rate):
    """Chains that may switch."""
    size, prior = chains.shape[-1], 1 / len(chains)
    rows = np.concatenate([chains.swapaxes(0, 1), np.full((1, len(chains), size), 1 / size)])

    def reader(xp):
        def step(state, token):
            weights, last = state
            laws = xp.asarray(rows)[last]
            after = weights * laws[np.arange(BATCH), :, token]
            after = (1 - rate) * after / after.sum(axis=1, keepdims=True) + rate * prior
            return (after, token), (weights[:, None] @ laws)[:, 0]

        return (xp.full((BATCH, len(chains)), prior), xp.full(BATCH, size)), step

    return reader


def union(first, second, share):
    def reader(xp):
        (one, step_one), (other, step_other) = first(xp), second(xp)

        def step(state, token):
            (one, p), (other, q), weight = (
                step_one(state[0], token),
                step_other(state[1], token),
                state[2],
            )
            law = weight[:, :1] * p + weight[:, 1:] * q
            weight = weight * xp.stack([x[np.arange(BATCH), token] for x in (p, q)], axis=1)
            return (one, other, weight / weight.sum(axis=1, keepdims=True)), law

        return (one, other, xp.tile(xp.asarray([share, 1 - share]), (BATCH, 1))), step

    return reader


def change_points(hazards):
    hazards, held = np.append(hazards, 1), np.arange(len(hazards) + 1)

    def reader(xp):
        def step(state, token):
            weights, ones = state
            heads = (ones + 0.5) / (held + 1)
            p = (weights * heads).sum(axis=1)
            after = weights * xp.where(token[:, None] == 1, heads, 1 - heads)
            after = after / after.sum(axis=1, keepdims=True)
            after = xp.hstack([(after @ hazards)[:, None], (after * (1 - hazards))[:, :-1]])
            ones = xp.hstack([0 * ones[:, :1], ones[:, :-1] + token[:, None]])
            return (after, ones), xp.stack([1 - p, p], axis=1)

        return (xp.tile(1.0 * (held == 0), (BATCH, 1)), xp.zeros((BATCH, len(held)))), step

    return reader


def context_tree_in_python(tokens, depth):
    """A dict of nodes, each with two counts and its log-odds of being a leaf."""
    rows = []
    for text in tokens.tolist():
        nodes, past = {}, (0,) * depth
        for token in [*text, 0]:
            p = None
            for length in range(depth, -1, -1):
                node = nodes.setdefault(past[:length], [0, 0, 0.0])
                own = (node[token] + 0.5) / (node[0] + node[1] + 1)
                deeper, leaf = p or own, 0.5 + 0.5 * math.tanh(node[2] / 2)
                p = leaf * own + (1 - leaf) * deeper
                node[token], node[2] = node[token] + 1, node[2] + math.log(own / deeper)
            rows.append((1 - p, p) if token else (p, 1 - p))
            past = (token, *past[:-1])
    return np.log(rows).reshape(len(tokens), -1, 2)


def context_tree(depth):
    """Each position's nodes are found by the length of its common suffix with earlier ones."""
    depths, places, texts = np.arange(depth + 1), np.arange(TIME + 1), np.arange(BATCH)[:, None]

    def reader(xp):
        def step(state, token):
            nodes, history, matched, t = state
            same = (matched[:, None] >= depths[:, None]) & (places < t)
            first = xp.where(same.any(axis=2), same.argmax(axis=2), t)
            node = nodes[texts, first, depths]
            own = (node[..., :2] + 0.5) / (node[..., :2].sum(axis=2, keepdims=True) + 1)
            leaf, laws = 0.5 + 0.5 * xp.tanh(node[..., 2:] / 2), [own[:, -1]]
            for d in depths[::-1]:
                laws.append(leaf[:, d] * own[:, d] + (1 - leaf[:, d]) * laws[-1])
            seen = xp.broadcast_to((token[:, None] == np.arange(2))[:, None], own.shape)
            gain = xp.log((seen * own / xp.stack(laws[-2::-1], axis=1)).sum(axis=2, keepdims=True))
            nodes = added(nodes, (texts, first, depths), xp.concatenate([seen, gain], axis=2))
            history = xp.where(places == t, token[:, None], history)
            before = xp.hstack([0 * history[:, :1], history[:, :-1]]) == token[:, None]
            longer = xp.hstack([matched[:, :1], matched[:, :-1]]) + 1
            return (nodes, history, xp.where(before, longer, 0), t + 1), laws[-1]

        empty = xp.zeros((BATCH, TIME + 1), int)
        return (xp.zeros((BATCH, TIME + 1, depth + 1, 3)), empty, empty + depth, 0), step

    return reader


def predictions():
    chains, hazards = lt.zoo.markov_pool(64).tasks, 0.5 / np.arange(1, TIME + 1)
    peaked = lt.zoo.markov_pool(64, alpha=0.1).tasks
    table, counts = np.asarray(chains.transitions), lt.DirichletTasks(10, 1, 1.0)
    return {
        "Dirichlet, order 2 on 10 tokens": (lt.DirichletTasks(10, 2, 1.0), dirichlet(10, 2)),
        "Union of 64 chains and Dirichlet": (
            lt.UnionTasks(chains, counts),
            union(pool(table, 0), dirichlet(10, 1), 64 / 65),
        ),
        "Switching among 64 chains": (lt.SwitchingTasks(chains, 0.02), pool(table, 0.02)),
        "Switching among 64 peaked chains": (
            lt.SwitchingTasks(peaked, 0.02),
            pool(np.asarray(peaked.transitions), 0.02),
        ),
        "Change points in bits": (
            lt.ChangePointTasks(lt.DirichletTasks(2, 0, 0.5), hazards),
            change_points(hazards),
        ),
        "Context trees of depth 24": (lt.ContextTreeTasks(2, 24, max_length=512), context_tree(24)),
    }


def looking_back(alpha):
    from dynamax.hidden_markov_model import hmm_posterior_mode, hmm_smoother
    from hmmlearn.hmm import CategoricalHMM

    language = random_hmms(1, 32, 16, alpha)
    tasks, tokens = language.tasks, np.asarray(language.sample(jax.random.key(0), 128, TIME).tokens)
    tables = [np.asarray(x[0], float) for x in (tasks.initial, tasks.transitions, tasks.emissions)]
    peer = CategoricalHMM(32, n_features=16, implementation="scaling")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = tables
    flat = tokens.reshape(-1, 1), [TIME] * 128

    def by_dynamax(function):
        run = jax.jit(jax.vmap(lambda x: function(*tables[:2], jnp.log(tables[2].T)[x])))
        return lambda: run(tokens)

    yield (
        "Smoothing",
        {
            "lmtheory": lambda: np.asarray(language.smoothed_beliefs(tokens))[:, 1:, 0],
            "hmmlearn": lambda: peer.predict_proba(*flat).reshape(128, TIME, 32),
            "dynamax": by_dynamax(lambda *x: hmm_smoother(*x).smoothed_probs),
        },
    )
    yield (
        "Decoding",
        {
            "lmtheory": lambda: language.most_likely_states(tokens).states,
            "hmmlearn": lambda: peer.predict(*flat).reshape(128, TIME),
            "dynamax": by_dynamax(hmm_posterior_mode),
        },
    )


def report(name, calls, rounds=3):
    times = race(calls, rounds)
    first, ours, result = times.pop("lmtheory")
    gaps = [np.abs(np.asarray(result) - np.asarray(x[2])) for x in times.values()]
    agreement = f"{max(map(np.max, gaps)):.0e}"
    if result.dtype.kind == "i":  # Paths that tie may be broken either way.
        agreement = f"{max(np.mean(x > 0) for x in gaps):.1%} of states"
    ratios = ", ".join(f"{x[1] / ours:.1f}x {peer}" for peer, x in times.items())
    print_row(name, f"{1000 * ours:.1f} ms", f"{first:.1f} s", ratios, agreement)


MEMORY = {
    "Context trees of depth 24": lambda: lt.Language(lt.ContextTreeTasks(2, 24, max_length=TIME)),
    "Dirichlet, order 5 on 50 tokens": lambda: lt.Language(lt.DirichletTasks(50, 5, 1.0)),
    "GINC with 10,000 concepts": lambda: lt.zoo.ginc(concepts=10_000),
}


def memory(name):
    language = MEMORY[name]()
    tokens = language.sample(jax.random.key(0), BATCH, TIME).tokens
    jax.block_until_ready(
        (language.posterior if "GINC" in name else language.next_log_probs)(tokens)
    )
    return peak_megabytes()


def generated(size):
    def chains(indices):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), indices)
        logits = jax.vmap(lambda key: jax.random.normal(key, (10, 10)))(keys)
        return lt.NGramTasks(jax.nn.softmax(logits))

    return lt.GeneratedTasks(chains, size)


def blocks():
    """What a union or a mixture costs, over the sum of what its parts cost alone."""
    tokens, pool = RNG.integers(10, size=(BATCH, TIME)), lt.zoo.markov_pool(64).tasks
    unions = {
        "64 chains and a Dirichlet task": (pool, lt.DirichletTasks(10, 1, 1.0)),
        "64 chains and 8 HMMs": (pool, random_hmms(8, 16, 10).tasks),
        "Twice 2,048 generated chains": (generated(2048), generated(2048)),
    }
    cases = {
        (name, method): [
            partial(getattr(lt.Language(x), method), tokens)
            for x in (lt.UnionTasks(*parts), *parts)
        ]
        for name, parts in unions.items()
        for method in ("posterior", "next_log_probs")
    }
    priors = [lt.regression.Pool(RNG.normal(size=(4096, 8)), 0.5), lt.regression.Gaussian(8, 0.5)]
    pairs = jax.device_get(priors[0].sample(jax.random.key(0), 256, 16)[:2])
    for method in "posterior", "predict":
        cases["A pool of 4,096 and ridge", method] = [
            partial(getattr(x, method), *pairs) for x in (lt.regression.Mixture(priors), *priors)
        ]
    print_row("Parts", "Method", "Together", "Over the parts alone")
    for key, calls in cases.items():
        whole, *parts = (x[1] for x in race(dict(enumerate(calls)), 5).values())
        print_row(*key, f"{1000 * whole:.1f} ms", f"{whole / sum(parts):.2f}")


def main():
    if len(sys.argv) > 2:
        print(json.dumps(memory(sys.argv[2])))
        return
    describe_machine("hmmlearn", "dynamax")
    if sys.argv[1:] != ["speed"]:
        blocks()
    if sys.argv[1:] == ["blocks"]:
        return
    print_row("Work", "lmtheory", "First call", "Faster than", "Largest difference")
    for name, (tasks, reader) in predictions().items():
        language = lt.Language(tasks)
        tokens = np.asarray(language.sample(jax.random.key(0), BATCH, TIME).tokens, int)
        calls = {
            "lmtheory": lambda x=language, y=tokens: x.next_log_probs(y),
            **both(reader, tokens),
        }
        if "trees" in name:
            calls["Python"] = lambda y=tokens: context_tree_in_python(y, 24)
        report(name, calls)
    for kind, alpha in TABLES.items():
        for name, calls in looking_back(alpha):
            report(f"{name}, {kind}", calls)
    for size, time in ((64, 256), (512, 256), (64, 2048)):
        language = lt.Language(lt.SwitchingTasks(lt.zoo.markov_pool(size).tasks, 0.02))
        tokens = RNG.integers(10, size=(BATCH, time))
        seconds = race({"": lambda x=language, y=tokens: x.next_log_probs(y)}, 1)[""][1]
        print_row(f"Switching among {size} chains, {time} tokens", f"{1000 * seconds:.0f} ms")
    for name in MEMORY if sys.argv[1:] != ["speed"] else ():
        sys.argv[1:] = []
        print_row(name, f"{in_fresh_process('--memory', name):.0f} MB at the peak")


if __name__ == "__main__":
    in_each_precision(main)
