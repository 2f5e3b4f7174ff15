"""The statements that go beyond the two papers, which docs/bounds.md proves."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.logspace import log_normalize, logsumexp
from ...markov import Source
from ...markov._all_windows import Martingale, coarse_martingale, martingale
from ...paths._arrays import all_paths
from .. import _certificates, _chernoff, _information
from .._conjectures.draw import Draw
from .._conjectures.traced import Sides, search_trials
from .._trial import Evidence, Trial

_TASKS, _SHOWN, _WINDOWS = 3, 3, 12
_PAIRS = np.transpose(np.triu_indices(_TASKS, 1))


class Chains(NamedTuple):
    """Tasks whose examples are two binary tokens: a step, and an answer that depends on it."""

    log_prior: Float[Array, " task"]
    log_steps: Float[Array, "task 2"]
    log_answers: Float[Array, "task 2 2"]
    tilts: Float[Array, " 2"]

    @property
    def log_examples(self) -> Float[Array, "task 2 2"]:
        return self.log_steps[..., None] + self.log_answers


def generate(draw: Draw) -> Chains:
    log_prior = draw.log_law(_TASKS, positive=True)
    return Chains(
        log_prior, draw.log_law((_TASKS, 2)), draw.log_law((_TASKS, 2, 2)), draw.uniform(shape=2)
    )


def mean_ambiguities(log_prior: Array, log_examples: Float[Array, "task example"]) -> Array:
    """After 0, 1, ... examples, by listing every text."""
    joint, found = jnp.exp(log_prior)[:, None], []
    for _ in range(_SHOWN + 1):
        found.append(jnp.sort(joint, axis=0)[:-1].sum())
        joint = (joint[..., None] * jnp.exp(log_examples)[:, None]).reshape(_TASKS, -1)
    return jnp.stack(found)


def demonstrations(case: Chains) -> dict[str, Sides]:
    def each_pair(log_probs: Array, successors: np.ndarray) -> _chernoff.Tilted:
        return jax.vmap(
            lambda pair: _chernoff.tilted(log_probs[..., pair], jnp.asarray(successors), case.tilts)
        )(_PAIRS)

    graph = jnp.stack([jnp.stack([case.log_steps.T] * 2), case.log_answers.transpose(1, 2, 0)])
    log_answers = logsumexp(case.log_examples, axis=1)
    by_steps = each_pair(graph, np.array([[[0, 1]] * 2, [[0, 0]] * 2], np.int32))
    by_answers = each_pair(log_answers.T[None, None], np.zeros((1, 1, 2), np.int32))
    bounds = jax.vmap(partial(_chernoff.log_bounds, case.log_prior, jnp.asarray(_PAIRS), by_steps))
    lower, upper = jnp.exp(bounds(jnp.arange(_SHOWN + 1.0))).T
    truth = mean_ambiguities(case.log_prior, case.log_examples.reshape(_TASKS, -1))
    with_answers = mean_ambiguities(case.log_prior, log_answers)
    return {
        "lower": (lower, truth),
        "lower: with the lower bound of one example fewer": (lower[:-1], truth[1:]),
        "upper": (truth, upper),
        "upper: with the upper bound of one example more": (truth[:-1], upper[1:]),
        "steps": steps_against_answers(truth[1:], with_answers[1:]),
        "steps: the other way round": (with_answers[1:], truth[1:]),
        "steps, Z": (jnp.exp(by_steps.log_total), jnp.exp(by_answers.log_total)),
    }


def steps_against_answers(with_steps: Array, with_answers: Array) -> Sides:
    return with_steps, with_answers


def ambiguity(seed: int) -> dict[str, Evidence]:
    trials = search_trials(generate, demonstrations, 2048, 60, seed)
    return {
        "lmtheory/ambiguity-bounds": Evidence.ours(trials["lower"], trials["upper"]),
        "lmtheory/steps-and-answers": Evidence.ours(trials["steps"], trials["steps, Z"]),
    }


def information(seed: int) -> Evidence:
    """The reader's summed excess loss is the fall in the posterior's entropy, from both sides."""

    def inequalities(case: Chains) -> dict[str, Sides]:
        at = _information.at_one_history
        log_joint = case.log_prior[:, None] + case.log_steps
        log_whole = (log_joint[..., None] + case.log_answers).reshape(_TASKS, -1).T
        first = at(case.log_prior, case.log_steps)
        second = jax.vmap(at)(log_normalize(log_joint.T), case.log_answers.swapaxes(0, 1))
        last = jax.vmap(at, (0, None))(log_normalize(log_whole), case.log_steps)
        excess = first[1] + _mean(logsumexp(log_joint, axis=0), second[:, 1])
        drop = first[2] - _mean(logsumexp(log_whole), last[:, 2])
        return {
            "sum": (jnp.stack([excess, drop, excess]), jnp.stack([drop, excess, first[2]])),
            "sum: without the last token's excess": (drop, first[1]),
        }

    return Evidence.ours(search_trials(generate, inequalities, 1024, 0, seed)["sum"])


def _mean(log_weights: Array, values: Array) -> Array:
    return jnp.exp(log_weights) @ jnp.where(jnp.isneginf(log_weights), 0.0, values)


def exponent(seed: int) -> Evidence:
    """From m to 2 m examples, the log of the exact mean ambiguity falls by m times the exponent.

    An example is one bit. A thousand nats are lost on the way, so terms of order 1 are under 1%.
    """
    from scipy.stats import binom

    rng = np.random.default_rng(seed)
    heads = np.sort(rng.uniform(size=(256, 2)) ** 3, axis=1) * 0.3 + [[1e-3, 0.65]]
    log_laws, nodes = np.log([1 - heads, heads]).transpose(1, 0, 2), np.zeros((1, 1, 2), np.int32)

    def exponents(table: Array) -> Array:
        own = table[None, None], jnp.asarray(nodes)
        return -_chernoff.tilted(*own, jnp.append(_chernoff.best_tilt(*own), 0.5)).log_total

    best, halfway = np.asarray(jax.jit(jax.vmap(exponents))(log_laws)).T
    slopes = []
    for chances, shown in zip(heads, np.ceil(1000 / best).astype(int), strict=True):
        early, late = (
            np.logaddexp.reduce(binom.logpmf(np.arange(m + 1)[:, None], m, chances).min(axis=1))
            for m in (shown, 2 * shown)
        )
        slopes.append((early - late) / shown)
    mutants = {"with the tilt 1/2": (np.abs(slopes - halfway), 0.01 * halfway)}
    return Evidence.ours(Trial.of(np.abs(slopes - best), 0.01 * best, mutants, heads=heads))


def carry(seed: int) -> Evidence:
    """The certificate under `Delimited(carry=g)`, for a response of two tokens.

    The unreset state may give any law, and another after the prompt than after the query alone.
    As when the query holds a delimiter, a token may also be a delimiter, which is certain.
    """
    rng, num = np.random.default_rng(seed), 4096
    share, weights = rng.uniform(size=(num, 1, 1, 1)) ** 2, rng.dirichlet([0.3, 0.3], num)
    # [fresh, after the prompt or after the query; case; task; first token or start; token]
    tables = rng.dirichlet([0.2, 0.2], (3, num, 2, 3))
    tables[:, rng.random(num) < 0.5, :, 2] = [1, 0]
    fresh, whole, alone = (
        (x[..., 2, :, None] * x[..., :2, :]).reshape(num, 2, 4)
        for x in (1 - share) * tables[0] + share * tables
    )

    def mixture(laws: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (weights * _certificates.total_variation(laws - targets[:, :1])).sum(axis=1)

    kept, certificate = (1 - share.ravel()) ** 2, mixture(whole, alone)
    right, wrong = (1 - kept + kept * mixture(x, x) for x in (fresh, alone))
    mutants = {"with D_t from laws that have the carry": (certificate, wrong)}
    return Evidence.ours(Trial.of(certificate, right, mutants, carry=share.ravel()))


def two_states(up: Array, down: Array) -> Martingale:
    """`martingale` in closed form, for a binary chain and windows of one token."""
    step, variance = 1 / (up + down), jnp.maximum(up * (1 - up), down * (1 - down))
    return Martingale(step, variance * step**2, jnp.abs(1 - up - down) * step)


def all_windows(seed: int) -> Evidence:
    """If a count of k or more has probability e^-c, then k is within the deviation for that c.

    The tails are exact: by search for two states, and for drawn sources, some of them periodic.
    """

    def inequalities(flips: Array) -> dict[str, Sides]:
        up, down = flips
        moves, share = jnp.array([[1 - up, up], [down, 1 - down]]), up / (up + down)

        def step(laws: Array, _: None) -> tuple[Array, None]:  # [start, count, state]
            laws = laws @ moves
            return jnp.stack([laws[..., 0], jnp.pad(laws[:, :-1, 1], ((0, 0), (1, 0)))], 2), None

        start = jnp.pad(jnp.eye(2)[:, None], ((0, 0), (0, _WINDOWS), (0, 0)))
        counts = lax.scan(step, start, length=_WINDOWS)[0].sum(axis=2)
        tails = lax.cumsum(counts, axis=1, reverse=True).max(axis=0)[1:]
        excess, constants = jnp.arange(1.0, _WINDOWS + 1) / _WINDOWS - share, two_states(up, down)
        return {
            name: (excess, each.deviation(_WINDOWS, jnp.maximum(-jnp.log(tails), 0.0)))
            for name, each in {
                "two": constants,
                "two: without beta": constants._replace(ends=0.0),
                "two: with kappa = 1, as for independent windows": constants._replace(step=1.0),
            }.items()
        }

    found = search_trials(lambda draw: draw.uniform(shape=2), inequalities, 1024, 60, seed)["two"]
    rng = np.random.default_rng(seed)
    shapes = rng.integers([2, 0, 0], [4, 3, 3], (60, 3)).tolist()
    return Evidence.ours(found, *(_exact_tails(rng, *shape) for shape in shapes))


def _exact_tails(
    rng: np.random.Generator, size: int, order: int, n: int, total: int = 200
) -> Trial:
    """For a random set of windows, from the worst start."""
    table = 0.01 + rng.dirichlet(np.full(size, 0.5), (size,) * order)
    if order and size == 3 and rng.random() < 0.5:  # Every other token is a 0.
        table *= np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0]])
    source, length = Source(table / table.sum(axis=-1, keepdims=True)), max(order, n)
    counted = rng.random((size,) * (n + 1)) < 0.5
    longer = all_paths(size, length + 1)
    chances = source.transitions[tuple(longer[:, length - order :].T)]
    hits, after = counted[tuple(longer[:, length - n :].T)], np.arange(len(longer)) % size**length
    laws = np.tile(np.arange(total + 1) == 0, (size**length, 1)).astype(float)
    for _ in range(total):
        later = np.where(hits[:, None], np.roll(laws[after], 1, axis=1), laws[after])
        laws = (chances[:, None] * later).reshape(len(laws), size, -1).sum(axis=1)
    tails = np.cumsum(laws[:, ::-1], axis=1)[:, ::-1].max(axis=0)
    # Rarer tails are near float64's underflow, so their logs are not trusted.
    (reached,) = np.nonzero(tails > math.exp(-600))
    constants, logs = martingale(source, n), np.maximum(-np.log(tails[reached]), 0)
    excess = reached / total - source.window_law(n + 1)[counted].sum()
    independent = constants._replace(step=1.0, variance=0.25).deviation(total, logs)
    trial = Trial.of(
        excess - 1e-12,
        constants.deviation(total, logs),
        {"with the constants of independent windows, on drawn sources": (excess, independent)},
        transitions=[source.transitions] * len(reached),
    )
    # The bounds for a large n must cover the constants that have just been tried.
    mutants = {"without z": (constants.ends - 1e-12, n)}
    coarse = Trial.of(np.array(constants) - 1e-12, np.array(coarse_martingale(source, n)), mutants)
    return Trial.merge(trial, coarse)._replace(cases=1)
