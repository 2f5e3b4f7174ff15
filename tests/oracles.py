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


def accepted(rules, probs, moves):
    """The chance that a sentence takes an automaton from each state to each, by plain iteration.

    `moves[token]` are the automaton's matrices, and may have batch axes after the first.
    """
    one = np.broadcast_to(np.eye(moves.shape[-1]), moves.shape[1:])
    found = dict(enumerate(moves)) | dict.fromkeys(rules, 0 * one)
    for _ in range(10_000):
        old = dict(found)
        for (head, bodies), row in zip(rules.items(), probs, strict=True):
            terms = (functools.reduce(np.matmul, map(found.get, body), one) for body in bodies)
            found[head] = sum(p * x for p, x in zip(row, terms, strict=False))
        if all((found[x] <= old[x] * (1 + 1e-16)).all() for x in rules):
            return found[next(iter(rules))]
    raise AssertionError("The grammar is too near to losing mass.")


def grammar(rules, probs, size):
    """The last token ends a sentence. After it, or after an impossible one, a new one starts."""

    @functools.cache
    def within(task, text):
        # For each token, an automaton that accepts the text, that token and then anything.
        n, moves = len(text), np.zeros((size, size, len(text) + 2, len(text) + 2))
        moves[list(text), :, range(n), range(1, n + 1)] = moves[:, :, -1, -1] = 1
        moves[range(size), range(size), n, n + 1] = 1
        found = accepted(rules, probs[task], moves)[:, 0]
        weights = np.append(found[:-1, -1], found[-1, -2])
        return weights / weights.sum()

    def law(task, history):
        text = ()
        for token in history:
            text = (*text, token) if token < size - 1 and within(task, text)[token] else ()
        return within(task, text)

    return law


def product(*factors):
    """Each is an oracle with its numbers of tasks and of tokens."""
    each, tasks, sizes = zip(*factors, strict=True)

    def law(task, history):
        texts = np.unravel_index(np.array(history, int), sizes)
        own = zip(each, np.unravel_index(task, tasks), texts, strict=True)
        return functools.reduce(np.kron, (f(k, tuple(x.tolist())) for f, k, x in own))

    return law


def chain(initial, edges, led_initial, led_edges):
    """Two HMMs as one on pairs of states. The first one's token picks the second's edges."""
    joint = [[np.kron(a, b) for v, a in enumerate(own) for b in led_edges[v]] for own in edges]
    return edge_hmm(np.array([np.kron(x, led_initial[0]) for x in initial]), np.array(joint))


def recall(keys, values):
    def law(_, history):
        weights = np.zeros(keys + values)
        for entries in itertools.product(range(keys, keys + values), repeat=keys):
            pairs = zip(history[::2], history[1::2], strict=False)
            if all(k < keys for k in history[::2]) and all(entries[k] == v for k, v in pairs):
                weights[entries[history[-1]] if len(history) % 2 else slice(keys)] += 1
        return weights / max(weights.sum(), 1)

    return law


def automata(moves, lengths, strings):
    """The last two tokens part strings and end a text. A letter with no edge moves nothing."""
    part = moves.shape[2]

    def stops(number, bounds):
        left = [n for n in range(bounds[0], bounds[1] + 1) if n >= number]
        return left.count(number) / len(left) if left else 1.0

    def law(task, history):
        while part + 1 in history:
            history = history[history.index(part + 1) + 1 :]
        state, string = 0, list(itertools.takewhile(lambda x: x != part, history[::-1]))[::-1]
        for letter in string:
            state = state if moves[task, state, letter] < 0 else moves[task, state, letter]
        edges, stop = moves[task, state] >= 0, stops(len(string), lengths)
        end = stops(history.count(part) + 1, strings)
        return np.array([*((1 - stop) * edges / edges.sum()), stop * (1 - end), stop * end])

    return law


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


def tempered(inner, settings, prior):
    """Each setting is a temperature and a rate of forgetting."""

    def law(task, history):
        (temperature, rate), weights = settings[task], np.array(prior, float)
        for (place, token), own in itertools.product(enumerate(history), range(len(prior))):
            chance = inner(own, history[:place])[token] if weights[own] else 0
            power = (1 - rate) ** (len(history) - 1 - place) / temperature
            weights[own] *= chance**power if chance else 0
        laws = sum(w * inner(own, history) for own, w in enumerate(weights) if w)
        return laws / weights.sum() if weights.any() else inner(0, ())

    return law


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
