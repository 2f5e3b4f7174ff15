"""Markov text from its definitions: square matrices, loops and fractions. No lmtheory, no JAX."""

import itertools
import math
from fractions import Fraction

import numpy as np


def words(size, length):
    return list(itertools.product(range(size), repeat=length))


def last(word, length):
    return word[len(word) - length :]


def follows(table, context, word):
    """The probability that `word` comes straight after `context`."""
    probability = 1.0
    for token in word:
        probability *= table[(*context, token)]
        context = last((*context, token), table.ndim - 1)
    return probability


def window_matrix(table, length):
    contexts, windows = words(len(table), table.ndim - 1), words(len(table), length)
    return np.array([[follows(table, s, w) for w in windows] for s in contexts])


def chain_matrix(table, stride=1):
    order = table.ndim - 1
    contexts = words(len(table), order)
    matrix = np.zeros((len(contexts),) * 2)
    for row, context in enumerate(contexts):
        for word in words(len(table), stride):
            column = contexts.index(last(context + word, order))
            matrix[row, column] += follows(table, context, word)
    return matrix


def classes(matrix):
    """Each recurrent class with its period, from the powers of the matrix of possible moves."""
    size = len(matrix)
    moves, powers = (matrix > 0).astype(int), [np.eye(size, dtype=int)]
    for _ in range(3 * size):
        powers.append(np.minimum(powers[-1] @ moves, 1))
    reaches, found = np.any(powers, axis=0), {}
    for state in range(size):
        reached = np.flatnonzero(reaches[state])
        if reaches[reached, state].all():
            returns = [t for t, power in enumerate(powers) if power[state, state]]
            found[tuple(reached.tolist())] = math.gcd(*returns)
    return found


def long_run(matrix):
    """Row s is the long-run share of each state from s. The lazy chain has it as its limit."""
    power = (matrix + np.eye(len(matrix))) / 2
    for _ in range(80):
        power = power @ power
        power /= power.sum(axis=1, keepdims=True)
    return power


def exact_law(matrix):
    """An irreducible chain's law in fractions, with each diagonal entry made from its row."""
    size = len(matrix)
    rates = [[Fraction(x) * (i != j) for j, x in enumerate(row)] for i, row in enumerate(matrix)]
    rows = [
        [rates[i][j] - (i == j) * sum(rates[i]) for i in range(size)] + [Fraction(0)]
        for j in range(size - 1)
    ] + [[Fraction(1)] * (size + 1)]
    for k in range(size):
        pivot = rows.pop(next(i for i in range(k, size) if rows[i][k]))
        pivot = [x / pivot[k] for x in pivot]
        rows = [[x - row[k] * y for x, y in zip(row, pivot, strict=True)] for row in rows]
        rows.insert(k, pivot)
    return np.array([float(row[-1]) for row in rows])


def window_law(table, length):
    return long_run(chain_matrix(table))[0] @ window_matrix(table, length)


def distance(table, n, time):
    later = np.linalg.matrix_power(chain_matrix(table), time) @ window_matrix(table, n + 1)
    return np.abs(later - window_law(table, n + 1)).sum(axis=1).max() / 2


def printed_distance(table, n, time):
    """Definition 3, from the joint law of every stationary text of time + n + 1 tokens."""
    texts, windows = words(len(table), time + n + 1), words(len(table), n + 1)
    joint = np.zeros((len(windows),) * 2)
    for text, probability in zip(texts, window_law(table, time + n + 1), strict=True):
        if table.ndim <= n + 2:  # A window fixes what follows, so an impossible one counts too.
            ends = range(n + 2, len(text) + 1)
            probability = np.prod([table[text[end - table.ndim : end]] for end in ends])
        joint[windows.index(text[: n + 1]), windows.index(text[time:])] += probability
    law = window_law(table, n + 1)
    return max(np.abs(row / row.sum() - law).sum() / 2 for row in joint if row.sum() > 1e-200)


def loss(name, guess, token, truth=None):
    if name == "brier":
        return ((guess - np.eye(len(guess))[token]) ** 2).sum()
    if len(guess) == 2:
        g = guess[1]
        return g * g - 2 * token * g if name == "shifted" else (truth[1] - g) ** 2
    return guess @ guess - 2 * guess[token] if name == "shifted" else ((truth - guess) ** 2).sum()


def mean_loss(name, table, hypothesis, windows, weights):
    total = 0.0
    for (*context, token), weight in zip(windows, weights, strict=True):
        guess = hypothesis[last(tuple(context), hypothesis.ndim - 1)]
        truth = table[last(tuple(context), table.ndim - 1)] if name == "distance" else None
        total += weight * loss(name, guess, token, truth)
    return total


def risk(name, table, hypothesis):
    length = max(table.ndim, hypothesis.ndim)
    return mean_loss(name, table, hypothesis, words(len(table), length), window_law(table, length))


def random_table(seed, size, order, zeros=0.0):
    rng = np.random.default_rng(seed)
    table = rng.dirichlet(np.ones(size), (size,) * order)
    table *= (rng.random(table.shape) >= zeros) | (table == table.max(axis=-1, keepdims=True))
    return table / table.sum(axis=-1, keepdims=True)


def copying(order, flip):
    """Two tokens. Each repeats the one `order` places back, but for a chance of `flip`."""
    rows = np.array([[1 - flip, flip], [flip, 1 - flip]])
    return np.broadcast_to(rows.reshape(2, *[1] * (order - 1), 2), (2,) * (order + 1))
