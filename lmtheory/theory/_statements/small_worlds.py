"""Random worlds so small that every quantity of Sections 5 to 7 is a sum over a dense table.

There are two tokens, two steps or more, and a few tasks. A token's law depends on the task and on
the token before it in its example. After the first delimiter other laws take over, which gives phi.
Laws may have zeros, so a prompt may be impossible.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.logspace import log_normalize, logsumexp, safe_log
from ...paths._arrays import all_paths
from .._bounds import ChainTables, Shift, Sizes
from .._conjectures.draw import Draw
from .._conjectures.traced import Sides

TASKS, STEPS, ROWS, TOKENS = 3, 3, 3, 2

PATHS = all_paths(TASKS, STEPS)
STATIONARY = (PATHS[:, :1] == PATHS).all(axis=1)
DISTANCES = (PATHS[:, None] != PATHS[None]).sum(axis=-1, dtype=np.int32)
_RESPONSES = all_paths(TOKENS, STEPS)

Laws = Float[Array, "2 task tokens+1 tokens"]
"""Log-laws before and after the first delimiter. The last context is the start of an example."""


class Small(NamedTuple):
    """Two worlds and a prompt."""

    log_laws: Laws
    log_shifted: Laws
    """The inference world's, where there is evidence shift."""
    log_task_prior: Float[Array, " task"]
    log_path_prior: Float[Array, " path"]
    examples: Int[Array, "row+1 1+steps"]
    """A query and its steps. The last row has the prompt's own query."""
    shown: Bool[Array, " row"]
    asked: Bool[Array, ""]
    """Whether the queries have a token, or are empty."""
    tied: Bool[Array, ""]
    """Whether a query's task is that of the first step, or is drawn from the prior."""


def generate(draw: Draw) -> Small:
    def coin(shape: int | tuple[int, ...] = ()) -> Array:
        return draw.integers(0, 2, shape) == 1

    def nudged(log_laws: Array) -> Array:
        moves = jnp.exp(1.5 * draw.normal() - 3) * draw.normal((1, *log_laws.shape[1:]))
        # Adding to a log keeps every zero, so phi stays finite.
        return jnp.where(coin(), log_normalize(log_laws + moves), log_laws)

    def log_prior(size: int) -> Array:
        return jnp.where(coin(), draw.log_law(size, positive=True), -jnp.log(size))

    first = draw.log_law((1, TASKS, TOKENS + 1, TOKENS))
    # A traced case has fixed shapes, so fewer tasks or demonstrations are made by masks.
    log_laws, used = jnp.concatenate([first, nudged(first)]), draw.integers(2, TASKS + 1)
    log_task_prior = jnp.where(np.arange(TASKS, dtype=np.int32) < used, log_prior(TASKS), -jnp.inf)
    log_task_prior = log_normalize(log_task_prior)

    # All paths, or a random few, or those of a code with distance 2, or the stationary ones.
    few = (draw.integers(0, 6, len(PATHS)) == 0) | (PATHS.sum(axis=1) == 0)
    supports = [jnp.ones(len(PATHS), bool), few, PATHS.sum(axis=1) % TASKS == 0, STATIONARY]
    kind = draw.integers(0, len(supports) + 1)
    log_weights = jnp.where(
        jnp.stack(supports)[kind % len(supports)] & (PATHS.max(axis=1) < used),
        log_prior(len(PATHS)),
        -jnp.inf,
    )
    log_path_prior = jnp.where(
        kind == len(supports), stationary(log_task_prior), log_normalize(log_weights)
    )

    example = draw.integers(0, TOKENS, (1, 1 + STEPS))
    examples = jnp.where(coin(), example, draw.integers(0, TOKENS, (ROWS + 1, 1 + STEPS)))
    shown = jnp.arange(ROWS, dtype=jnp.int32) < draw.integers(0, ROWS + 1)
    return Small(
        log_laws, nudged(log_laws), log_task_prior, log_path_prior, examples, shown, coin(), coin()
    )


def stationary(log_task_prior: Float[Array, " task"]) -> Float[Array, " path"]:
    return jnp.where(STATIONARY, log_task_prior[PATHS[:, 0]], -jnp.inf)


def sizes(case: Small, *laws: Laws) -> Sizes:
    shown, asked = jnp.sum(case.shown, dtype=float), case.asked.astype(float)
    written = shown * (asked + STEPS) + asked
    later = jnp.where(shown > 0, written - asked - STEPS, 0.0)
    finite = (jnp.where(jnp.isneginf(each), 0.0, each) for each in laws)  # Both have its zeros.
    phi = jnp.max(jnp.stack([jnp.abs(each[1] - each[0]) for each in finite]))
    return Sizes(shown, written + shown + STEPS, jnp.float64(STEPS), later, written, phi)


class Text(NamedTuple):
    """The log-probability of each token of the prompt and of each response, under each task."""

    examples: Float[Array, "row+1 1+steps task"]
    """Zero for what is not in the prompt."""
    responses: Float[Array, "response steps task"]

    @classmethod
    def of(cls, case: Small, log_laws: Laws, *, alone: bool = False) -> "Text":
        """With `alone`, each example is read as if it came first."""
        later = jnp.append(np.arange(ROWS) > 0, case.shown[0]) & (not alone)
        laws = jnp.where(later[:, None, None, None], log_laws[1][None], log_laws[0][None])

        def read(laws: Array, tokens: Array) -> Array:
            query = jnp.where(case.asked, tokens[:1], TOKENS)
            contexts = jnp.concatenate([jnp.full_like(query, TOKENS), query, tokens[1:-1]])
            return laws[:, contexts, tokens].T

        responses = jnp.column_stack([jnp.full(len(_RESPONSES), case.examples[-1, 0]), _RESPONSES])
        written = jnp.append(case.shown, True)[:, None] & jnp.where(
            np.arange(1 + STEPS)[None] == 0, case.asked, np.arange(ROWS + 1)[:, None] < ROWS
        )
        return cls(
            jnp.where(written[..., None], jax.vmap(read)(laws, case.examples), 0.0),
            jax.vmap(read, (None, 0))(laws[-1], responses)[:, 1:],
        )

    def task_laws(self) -> Float[Array, "task response"]:
        return jnp.exp(self.responses.sum(axis=1)).T

    def path_laws(self) -> Float[Array, "path response"]:
        return jnp.exp(jax.vmap(_along)(self.responses)).T

    def log_query_factors(self, case: Small) -> Float[Array, " path"]:
        queries = self.examples[:, 0]
        drawn = jnp.where(case.asked, logsumexp(case.log_task_prior[None] + queries), 0.0)
        return jnp.where(case.tied, queries.sum(axis=0)[PATHS[:, 0]], drawn.sum())

    def log_path_likelihoods(self, case: Small) -> Float[Array, " path"]:
        return _along(self.examples[:, 1:].sum(axis=0)) + self.log_query_factors(case)


def steps(case: Small) -> ChainTables:
    text, supported = Text.of(case, case.log_laws, alone=True), case.log_path_prior > -jnp.inf
    rivals = supported[:, None] & supported[None] & (DISTANCES > 0)
    return ChainTables(
        case.log_task_prior,
        text.examples[:, 0],
        text.examples[:-1, 1:],
        case.shown,
        jnp.asarray(PATHS),
        case.log_path_prior,
        text.log_query_factors(case),
        supported,
        jnp.min(jnp.where(rivals, DISTANCES, STEPS)).astype(float),
    )


def shift(case: Small, log_laws: Laws) -> tuple[Shift, Float[Array, "2 path"]]:
    """From pretraining to the inference world with these laws; and each world's posterior."""
    log_priors = jnp.stack([stationary(case.log_task_prior), case.log_path_prior])
    log_likelihoods = jnp.stack(
        [Text.of(case, each).log_path_likelihoods(case) for each in (case.log_laws, log_laws)]
    )
    log_joints = log_priors + log_likelihoods
    gaps = jnp.abs(jnp.exp(log_priors[0]) - jnp.exp(log_priors[1]))
    gaps = jnp.where(jnp.isneginf(log_likelihoods[0]), 0.0, gaps)  # As in Definition 18.
    token_shift = jnp.abs(jnp.exp(case.log_laws) - jnp.exp(log_laws)).sum(axis=-1).max() / 2
    weighted = safe_log(gaps @ jnp.exp(log_likelihoods[0]))
    found = Shift(logsumexp(log_joints), safe_log(gaps.sum()), weighted, token_shift)
    return found, jnp.exp(log_normalize(log_joints))


def only_if(possible: Array, inequalities: Mapping[str, Sides]) -> dict[str, Sides]:
    """Elsewhere they are not tried."""
    return {
        name: (jnp.where(possible, left, 0.0), jnp.where(possible, right, jnp.inf))
        for name, (left, right) in inequalities.items()
    }


def _along(table: Float[Array, "steps task"]) -> Float[Array, " path"]:
    return table[np.arange(STEPS)[None], PATHS].sum(axis=1)
