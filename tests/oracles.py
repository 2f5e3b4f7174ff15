"""Slow definitions of every family, by enumeration. Nothing here imports lmtheory or JAX.

An oracle is a function `law(task, history)` that gives the next token's probabilities.
"""

import functools
import itertools
import math

import numpy as np


def ngram(transitions, initial):
    order, size = transitions.ndim - 2, transitions.shape[-1]

    def law(task, history):
        if len(history) >= order:
            return transitions[task][history[len(history) - order :]]
        weights = np.array([initial[task][(*history, v)].sum() for v in range(size)])
        return weights / weights.sum() if weights.any() else np.full(size, 1 / size)

    return law


def table(tables):
    def law(task, history):
        if len(history) >= len(tables):
            return np.zeros(tables[0].shape[-1])
        return tables[len(history)][task][history]

    return law


class Paths:
    """An HMM as a list of all its hidden paths, each with its weight."""

    def __init__(self, initial, edges, state_emits):
        self.initial, self.edges, self.state_emits = initial, edges, state_emits
        self.paths = functools.cache(self._paths)

    def _paths(self, task, history):
        if not history:
            return {(state,): p for state, p in enumerate(self.initial[task]) if p > 0}
        edges = self.edges[task]
        for matrix in (edges[history[-1]], edges.sum(axis=0)):  # An impossible token is skipped.
            longer = {
                (*path, state): weight * p
                for path, weight in self.paths(task, history[:-1]).items()
                for state, p in enumerate(matrix[path[-1]])
                if p > 0
            }
            if longer:
                return longer
        raise AssertionError("Every state has an edge out.")

    def __call__(self, task, history):
        paths = self.paths(task, history)
        weights = sum(w * self.edges[task][:, path[-1]].sum(axis=1) for path, w in paths.items())
        return weights / sum(paths.values())

    def belief(self, task, history):
        place = -2 if self.state_emits and history else -1
        weights = np.zeros(self.initial.shape[1])
        for path, weight in self.paths(task, history).items():
            weights[path[place]] += weight
        return weights / weights.sum()


def hmm(initial, transitions, emissions):
    return Paths(initial, np.einsum("ksv,kst->kvst", emissions, transitions), state_emits=True)


def edge_hmm(initial, edges):
    return Paths(initial, edges, state_emits=False)


def urn(balls):
    def law(task, history):
        counts = balls[task] + np.bincount(history, minlength=balls.shape[1])
        return counts / counts.sum()

    return law


def delimited(inner, size, every=None, rate=None, carry=0.0, token=None, kinds=(1.0,)):
    delimiter = size if token is None else token

    def law(task, history):
        fresh, unreset = (), ()
        for position, t in enumerate(history):
            is_delimiter = t >= delimiter if every is None else position % (every + 1) == every
            if is_delimiter:
                fresh = ()
            else:  # A misplaced delimiter ends every task, so its stand-in does not matter.
                fresh, unreset = (*fresh, t % size), (*unreset, t % size)
        probs = np.zeros(max(size, delimiter + len(kinds)))
        chance = rate if every is None else float(len(fresh) == every)
        if chance < 1:
            probs[:size] = (1 - carry) * inner(task, fresh)
            if carry:
                probs[:size] += carry * inner(task, unreset)
        probs *= 1 - chance
        probs[delimiter : delimiter + len(kinds)] += chance * np.array(kinds)
        return probs

    return law


def dirichlet(orders, alphas, size):
    def law(task, history):
        order, counts = orders[task], np.full(size, alphas[task])
        for t in range(order, len(history)):
            counts[history[t]] += history[t - order : t] == history[len(history) - order :]
        return counts / counts.sum()

    return law


def context_tree(size, depth, alphas, splits):
    """The probability of a text is a sum over the trees, with gamma functions at their leaves."""

    @functools.cache
    def weighted(task, text, context=()):
        past, alpha = (0,) * depth + text, alphas[task]
        after = [
            x for t, x in enumerate(text) if past[: t + depth][::-1][: len(context)] == context
        ]
        leaf = math.gamma(size * alpha) / math.gamma(size * alpha + len(after))
        leaf *= math.prod(
            math.gamma(alpha + after.count(x)) / math.gamma(alpha) for x in range(size)
        )
        if len(context) == depth or not after:
            return leaf
        children = math.prod(weighted(task, text, (*context, x)) for x in range(size))
        return (1 - splits[task]) * leaf + splits[task] * children

    return lambda task, text: (
        np.array([weighted(task, (*text, x)) for x in range(size)]) / weighted(task, text)
    )


def union(*parts):
    """Each part is a law and its number of tasks."""
    tasks = [(law, task) for law, size in parts for task in range(size)]
    return lambda task, history: tasks[task][0](tasks[task][1], history)


class Changing:
    """A list of every way to give each token an inner task and the place where that task began.

    `moves(task, path)` gives the options for the next token, with their probabilities.
    """

    def __init__(self, inner, moves):
        self.inner, self.moves, self.paths = (
            functools.cache(inner),
            moves,
            functools.cache(self._paths),
        )

    def ahead(self, task, history):
        for path, weight in self.paths(task, history).items():
            for (which, since), p in self.moves(task, path).items():
                yield (*path, (which, since)), weight * p, self.inner(which, history[since:])

    def _paths(self, task, history):
        if not history:
            return {(): 1.0}
        ahead = list(self.ahead(task, history[:-1]))
        seen = {path: w * law[history[-1]] for path, w, law in ahead if w * law[history[-1]] > 0}
        return seen or {path: w for path, w, _ in ahead if w > 0}  # An impossible token is skipped.

    def __call__(self, task, history):
        total = sum(self.paths(task, history).values())
        return sum(w * law for _, w, law in self.ahead(task, history)) / total


def switching(inner, rates, prior):
    def moves(task, path):
        rate = rates[task] if path else 1
        same = [bool(path) and path[-1][0] == k for k in range(len(prior))]
        return {(k, 0): rate * p + (1 - rate) * same[k] for k, p in enumerate(prior)}

    return Changing(inner, moves)


def change_points(inner, hazards, prior):
    def moves(task, path):
        hazard = hazards[task][len(path) - path[-1][1] - 1] if path else 1
        new = {(k, len(path)): hazard * p for k, p in enumerate(prior)}
        return new | ({path[-1]: 1 - hazard} if path else {})

    return Changing(inner, moves)


def likelihood(law, task, tokens, start=0):
    """The probability of `tokens[start:]` after `tokens[:start]`."""
    tokens = tuple(int(t) for t in tokens if t >= 0)
    return math.prod(law(task, tokens[:i])[tokens[i]] for i in range(start, len(tokens)))


def joint(law, prior, tokens):
    return np.array([p * likelihood(law, task, tokens) for task, p in enumerate(prior)])


def prediction(law, prior, tokens):
    tokens = tuple(int(t) for t in tokens if t >= 0)
    weights = joint(law, prior, tokens)
    with np.errstate(invalid="ignore"):
        return sum(w * law(task, tokens) for task, w in enumerate(weights)) / weights.sum()


def all_sequences(size, length):
    return list(itertools.product(range(size), repeat=length))


def forward_in_logs(initial, transitions, emissions, tokens):
    """The textbook forward recursion, for sequences whose paths are too many to list."""
    with np.errstate(divide="ignore"):
        alpha, log_t, log_e = np.log(initial), np.log(transitions), np.log(emissions)
    for token in tokens[tokens >= 0]:
        alpha = np.logaddexp.reduce((alpha + log_e[:, :, token])[..., None] + log_t, axis=1)
    return np.logaddexp.reduce(alpha, axis=1)


def filter_in_logs(initial, edges, tokens, state_emits, rate=None):
    """log q(task, state, prefix) and log q(prefix, next token) for each prefix, by a uniform prior.

    With a `rate`, one more token is a delimiter that starts every task again.
    """
    add = np.logaddexp.reduce
    with np.errstate(divide="ignore"):
        start, moves = (np.log(np.asarray(x, np.longdouble)) for x in (initial, edges))
    moves, emits = moves + np.log1p(-(rate or 0)), add(moves, axis=3) + np.log1p(-(rate or 0))
    seen = ahead = start - np.log(np.longdouble(len(start)))
    joints, masses = [], []
    for token in [*tokens, -1]:
        joints.append(seen)
        masses.append(add(ahead[:, None] + emits, axis=2))
        if token == len(moves[0]):
            seen = ahead = add(ahead, axis=1)[:, None] + np.log(rate) + start
        elif token >= 0:
            after = add(ahead[..., None] + moves[:, token], axis=1)
            seen, ahead = ahead + emits[:, token] if state_emits else after, after
    joints, masses = np.array(joints), add(np.array(masses), axis=1)
    if rate:
        masses = np.c_[masses, add(add(joints, axis=2), axis=1) + np.log(rate)]
    return joints, masses
