"""Where a predictor's loss comes from: the text's noise, the unknown task, and its own error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma
from jaxtyping import Array, Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_size, count, require, require_float64
from .._arguments.parameters import as_laws
from .._arguments.tables import Table
from .._execution.compiling import compiled
from .._interface.steps import State
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import bare
from .._language.language import Language
from .._numerics.logspace import log_normalize, logsumexp
from .._predictors.predictor import Predictor, kl, relative_entropy
from .._searches.histories import possible_histories
from .._statistics.intervals import with_intervals
from .._tasks.built_in import AbstractBuiltInTasks
from .._tasks.dirichlet import DirichletTasks
from .._tasks.generated import GeneratedTasks
from .._tasks.union import UnionTasks
from .._text.columns import Columns
from .._text.tokens import PAD, lengths
from ..extend import RunningSum, Solver, Steps
from . import _responses

_MOST_LISTED = 2**18


def split_loss(
    language: Language,
    length: int,
    predictor: Predictor | None = None,
    *,
    num: int | None = None,
    seed: int = 0,
) -> Columns:
    """Split the log-loss on a text into what no reader can avoid and what is a model's own.

    Args:
        language: The law of the texts. It need not have a delimiter. Under `DirichletTasks`, alone
            or in a union, a text's task includes its table. Other families that sum out what a
            text draws are refused. They include context trees, switches, change points, unlisted
            parities, and `DirichletTasks` in a wrapper.
        length: The most tokens in a text.
        predictor: The model, by default the Bayes reader.
        num: How many texts to sample. By default all are listed, up to 2^18, which is exact.
        seed: The seed of the sample.

    Returns:
        A table with a row for each number of `tokens`, and the mean nats summed over that many.
        `noise` is the loss of a reader who is told the task. `information` is what the Bayes reader
        loses beyond that, and `own` what the model loses beyond the Bayes reader. `entropy_drop` is
        the fall in the posterior's entropy, which equals `information` in the mean. With `num`,
        each also has a 95% interval, as `<name>_low` and `<name>_high`, which are NaN under 16.

    For example:

        table = lt.theory.split_loss(lt.zoo.markov_pool(8, 4), 64, model, num=1000)
        lt.plot.curves(table, ["information", "own"], x="tokens")
    """
    require_float64("lt.theory")
    require(language, Language, "language")
    length = count(length, "length", 1)
    _require_known_tasks(bare(language.tasks))
    if num is None:
        texts, weights = _all_texts(language, length)
    else:
        check_size((count(num, "num", 1), length, 8), "The table", "Lower num or the length.")
        key = jax.random.key(count(seed, "seed"))
        texts, weights = np.asarray(language.sample(key, num, length).tokens), None
    noise, information, entropy, of_tables, tables_drop = np.asarray(
        _along(bare(language.tasks), as_laws(language.log_prior), texts)
    )
    own = np.zeros(texts.shape)
    if predictor is not None:
        parts = np.array_split(texts[:, :-1], parts_of(texts, language))
        own = np.concatenate([kl(language, predictor, part).nats for part in parts])
    # For a reader who is told the table, what a token says of that table is not noise. So that part
    # moves from `noise` to `information`.
    rows = {
        "noise": (noise - of_tables)[:, :-1],
        "information": (information + of_tables)[:, :-1],
        "entropy_drop": tables_drop[:, :-1] - np.diff(entropy),
        "own": own,
    }
    table = {"tokens": np.arange(1, length + 1)}
    for name, values in rows.items():
        sums = np.cumsum(np.where(texts == PAD, 0.0, values), axis=1).T
        table |= with_intervals(name, sums) if weights is None else {name: sums @ weights}
    return table


def at_one_history(
    log_posterior: Float[Array, " task"], log_laws: Float[Array, "task vocab"]
) -> Float[Array, " 3"]:
    """The next token's entropy given the task, what it says of the task, and the task's entropy."""
    log_mixture = logsumexp(log_posterior[:, None] + log_laws, axis=0)[None]
    # Only a task of no weight can allow a token that the mixture does not.
    excess = relative_entropy(log_laws, jnp.where(jnp.isneginf(log_mixture), 0.0, log_mixture))
    weights = jnp.exp(log_posterior)
    return jnp.stack([weights @ _entropy(log_laws), weights @ excess, _entropy(log_posterior)])


def _of_tables(
    log_posterior: Float[Array, " task"],
    log_laws: Float[Array, "task vocab"],
    totals: Float[Array, " task"],
) -> tuple[Float[Array, ""], Float[Array, " vocab"]]:
    """What the next token says of a row with a Dirichlet law, and the fall in that law's entropy.

    The row's parameters are a = totals * law. A token y tells it ln(1 / law_y) + psi(a_y + 1) -
    psi(total + 1) in the mean, and takes ln(1 / law_y) + psi(a_y) - psi(total) + (V - 1) / total
    off its differential entropy. A task with an infinite total has no table to learn.
    """
    log_joint = log_posterior[:, None] + log_laws
    learns = jnp.isfinite(totals)[:, None] & (log_joint > -jnp.inf)
    total, log_laws = jnp.where(learns, totals[:, None], 1.0), jnp.where(learns, log_laws, 0.0)
    own = total * jnp.exp(log_laws)
    told = digamma(own + 1) - digamma(total + 1) - log_laws
    drop = digamma(own) - digamma(total) + (log_laws.shape[1] - 1) / total - log_laws
    before, after = (
        jnp.where(learns, jnp.exp(x), 0.0)
        for x in (log_joint, log_joint - logsumexp(log_joint, axis=0)[None])
    )
    return jnp.sum(before * told), jnp.sum(after * drop, axis=0)


def _concentrations(tasks: AbstractTasks, state: State) -> Float[Array, " task"]:
    if isinstance(tasks, UnionTasks):
        return jnp.concatenate(list(map(_concentrations, tasks.families, state.states)))
    if isinstance(tasks, DirichletTasks):
        return tasks.concentration(state).astype(float)
    return jnp.full(tasks.num_tasks, jnp.inf)


def _require_known_tasks(tasks: AbstractTasks, top: bool = True) -> None:
    """Else what the reader learns from the text would be booked as noise."""
    # `_concentrations` looks through unions, but through no other wrapper.
    if top and isinstance(tasks, DirichletTasks):
        return
    if isinstance(tasks, AbstractBuiltInTasks) and tasks.sums_out:
        raise ValueError(
            f"{type(tasks).__name__} sums out each text's {tasks.sums_out}, so here the loss of a "
            "reader who is told the task is not known. List the tasks in a pool, or use "
            "DirichletTasks with no wrapper. lt.kl gives a model's own loss for any language."
        )
    if isinstance(tasks, GeneratedTasks):
        _require_known_tasks(tasks.make(tasks.indices[:1]), False)
    # Any family that this one holds, in whatever field.
    parts = jax.tree.leaves(tasks, lambda x: x is not tasks and isinstance(x, AbstractTasks))
    for part in (x for x in parts if isinstance(x, AbstractTasks)):
        _require_known_tasks(part, top and isinstance(tasks, UnionTasks))


def _entropy(log_probs: Array) -> Table:
    return -relative_entropy(log_probs, jnp.zeros_like(log_probs))


@compiled
def _along(
    tasks: AbstractTasks, log_prior: Array, texts: Int[Table, "text time"]
) -> Float[Array, "5 text time+1"]:
    sized = tasks.sized_for(texts.shape[1] + 1)
    solver = Solver(sized)

    def at_one(log_joint: Array, state: State, log_laws: Array) -> tuple[Array, Array]:
        log_posterior = log_normalize(log_joint)
        told, drops = _of_tables(log_posterior, log_laws, _concentrations(sized, state))
        return jnp.append(at_one_history(log_posterior, log_laws), told), drops

    def observe(log_joint: RunningSum, state: State, law: Any) -> tuple[Array, Array]:
        return jax.vmap(at_one)(log_joint.split()[0], state, law.log_probs.astype(float))

    def read(text: Array) -> Array:
        # One more step, to observe the posterior's entropy after the last token.
        text = jnp.append(text, PAD)
        rows, drops = solver.along(Steps.of_tokens(text[None]), observe, log_prior)[2]
        return jnp.column_stack([rows[0], drops[0, jnp.arange(len(text)), text]])

    size = max(
        1,
        WORKING_ELEMENTS
        // (tasks.num_tasks * solver.memory("predictions", 1) + texts.shape[1] * tasks.vocab_size),
    )
    rows = lax.map(read, texts, batch_size=size)
    return rows.transpose(2, 0, 1)


def _all_texts(language: Language, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Every whole text, and its probability."""
    try:
        limit = _MOST_LISTED // language.vocab_size
        histories, log_weights, log_probs = possible_histories(language, length - 1, limit)
    except ValueError as error:
        raise ValueError(f"{error} Or sample the texts, with num=.") from None
    parents, tokens = np.nonzero(log_probs > -np.inf)
    texts = np.pad(histories[parents], ((0, 0), (0, 1)), constant_values=PAD)
    ends = lengths(texts)
    texts[np.arange(len(texts)), ends] = tokens
    whole = (ends == length - 1) | (tokens == language.eos)
    weights = np.exp(log_weights[parents] + log_probs[parents, tokens])[whole]
    _responses.require_whole(weights, length)
    return texts[whole], weights


def parts_of(texts: np.ndarray, language: Language) -> int:
    return min(len(texts), -(-texts.size * max(language.vocab_size, 64) // WORKING_ELEMENTS))
