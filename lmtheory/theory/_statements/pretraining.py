"""Theorem 10, Corollary 11 and Equation 8 of Jiao et al. (2026)."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import _pretraining
from .._check import exp
from .._conjectures.draw import Draw
from .._conjectures.traced import Sides, search_trials
from .._trial import Evidence, Trial

_DELTA, _CORPORA = 0.1, 128
_SIZES = (2, 3), (3, 3), (4, 4)
_DOCUMENTS = 10**3, 10**5, 10**7, 10**9
_TOKENS, _RESPONSE = 2, 3


def theorem_10(seed: int) -> Evidence:
    """The count estimator of random languages, on corpora that are drawn as their counts.

    The paper's theorem is meant for languages, so it is vacuous if it is so for 4 tokens and
    documents of 4, up to 10^9 of them.
    """
    from scipy.stats import binom

    rng, printed, corrected = np.random.default_rng(seed), [], []
    for (size, length), documents in itertools.product(_SIZES, _DOCUMENTS):
        errors, visits = _estimate(rng, size, length, documents)
        bound = exp(_pretraining.log_printed_bound(size, length, documents, _DELTA))
        each = _pretraining.count_bound(visits, visits.shape[1], size, _DELTA)
        # A share delta may fail, so the case judged is the best of more than chance lets fail.
        rank = _CORPORA - 1 - int(binom.isf(1e-9, _CORPORA, _DELTA))
        one_pair = _pretraining.count_bound(visits, 1, 1, _DELTA)
        worst = [np.sort((errors / x).max(axis=1))[rank] for x in (1, each, one_pair)]
        second_term = math.sqrt(-math.log(_DELTA) / (documents * length))
        numbers = {"vocab_size": size, "length": length, "documents": documents}
        columns = {name: [value] for name, value in numbers.items()}
        mutants = {"without the term in V^(n+2)": (worst[0], second_term)}
        trial = Trial.of(worst[0], bound, mutants, **columns)
        trial = trial._replace(cases=_CORPORA, vacuous=bound >= 1)
        printed.append((trial, numbers | {"error": float(worst[0]), "bound": bound}))
        mutants = {"without H V": (worst[2], 1.0)}
        corrected.append(Trial.of(worst[1], 1.0, mutants, **columns)._replace(cases=_CORPORA))
    merged = Trial.merge(*(trial for trial, _ in printed))
    if not merged.violated and all(trial.vacuous for trial, _ in printed[-len(_DOCUMENTS) :]):
        merged = merged._replace(vacuous=True, witness=printed[-1][1])
    return Evidence([merged], Trial.merge(*corrected))


def _estimate(
    rng: np.random.Generator, size: int, length: int, documents: int
) -> tuple[Float[np.ndarray, "corpus history"], Float[np.ndarray, "corpus history"]]:
    """The estimator's largest error at each history, and its visits."""
    visits, errors, all_visits = np.full((_CORPORA, 1), documents), [], []
    for _ in range(length):
        laws = rng.dirichlet(np.full(size, 3.0), visits.shape)
        counts = rng.multinomial(visits, laws)
        estimate = np.where(
            visits[..., None] > 0, counts / np.maximum(visits, 1)[..., None], 1 / size
        )
        errors.append(np.abs(estimate - laws).max(axis=-1))
        all_visits.append(visits)
        visits = counts.reshape(_CORPORA, -1)
    return np.hstack(errors), np.hstack(all_visits)


def response_bound(token_error: Array, length: int) -> Array:
    return length * token_error


def corollary_11(seed: int) -> Evidence:
    """Two trees of next-token laws, near each other or not."""

    def generate(draw: Draw) -> list[Float[Array, "2 history token"]]:
        share, shapes = draw.uniform(), [(_TOKENS**n, _TOKENS) for n in range(_RESPONSE)]
        pairs = [(draw.law(shape), draw.law(shape)) for shape in shapes]
        return [jnp.stack([first, first + share * (other - first)]) for first, other in pairs]

    def inequalities(levels: list[Array]) -> dict[str, Sides]:
        laws = jnp.ones((2, 1))
        for level in levels:
            laws = (laws[..., None] * level).reshape(2, -1)
        token_error = jnp.max(jnp.stack([jnp.abs(x[0] - x[1]).max() for x in levels]))
        error = jnp.abs(laws[0] - laws[1]).max()
        return {
            "11": (error, response_bound(token_error, _RESPONSE)),
            "11: with r - 1 for r": (error, response_bound(token_error, _RESPONSE - 1)),
        }

    return Evidence([search_trials(generate, inequalities, 4096, 100, seed)["11"]])


def equation_8(seed: int) -> Evidence:
    """The member of a small class that fits a few tokens best, against the best member."""
    rng, shape = np.random.default_rng(seed), (4096, 3)
    truth, members = rng.dirichlet([2, 2], shape[0]), rng.dirichlet([2, 2], shape)
    sizes = rng.integers(1, 9, shape[0])
    seen = rng.multinomial(sizes, truth) / sizes[:, None]
    losses = np.log(truth[:, None] / members)
    risks, empirical = (np.einsum("ct,cmt->cm", x, losses) for x in (truth, seen))
    learned = np.take_along_axis(risks, empirical.argmin(axis=1)[:, None], 1)[:, 0]
    excess, deviation = learned - risks.min(axis=1), np.abs(risks - empirical).max(axis=1)
    mutants = {"without the factor 2": (excess, deviation)}
    return Evidence([Trial.of(excess, 2 * deviation, mutants, language=truth, members=members)])
