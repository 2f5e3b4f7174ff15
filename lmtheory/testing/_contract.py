"""Holding every method of a family to the law that its three abstract methods define."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import stats

from .._arguments.limits import check_size, count
from .._execution.compiling import compiled
from .._interface.process import has_log_beliefs
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._numerics.arrays import in_dtypes_of
from .._text.tokens import PAD

_TEXTS = 16
_DRAWS = 4096
_MOST_NUMBERS = 2**26
_FALSE_ALARM = 1e-6


def check_tasks(tasks: AbstractTasks, *, length: int = 8, seed: int = 0) -> None:
    """Test that a family keeps to `AbstractTasks`, and raise an error that names what does not.

    It reads random texts, possible and impossible, a token at a time. Each law must sum to 1. The
    optional methods, `text_structure()` and `Language` must agree with those laws, and samples must
    follow them. Beliefs must sum to 1, and the states of `sampler_hidden` must follow them. It
    cannot know whether the law is the one that you meant, so test a few probabilities by hand too.
    Use a small instance of the family:

        def test_urns():
            lt.testing.check_tasks(Urns(jnp.array([[1.0, 1.0], [9.0, 1.0]])))

    Args:
        tasks: The family.
        length: The tokens in each text. It should cover two examples, if there is a delimiter.
        seed: Fixes the texts and the samples.

    Raises:
        AssertionError: If two methods disagree, or a law is not one.
        ValueError: If a method returns the wrong shape, as `Language` would say.
    """
    language, length = Language(tasks), count(length, "length", 1)
    if tasks.length_limit():
        length = min(length, tasks.text_structure().max_length or length)
    shape = _TEXTS, length + 1, tasks.num_tasks, tasks.vocab_size
    check_size(shape, "The laws", "Test a smaller instance of the family.", _MOST_NUMBERS)
    rng = np.random.default_rng(count(seed, "seed"))
    walk = _walk(tasks, length, rng)
    _check_laws(tasks, walk)
    _check_structure(tasks, walk)
    _check_subfamily(tasks, walk, rng)
    _check_inference(language, walk, rng)
    _check_sampler(language, length, rng)
    if has_log_beliefs(tasks):
        _check_beliefs(language, walk, rng)


class _Walk(NamedTuple):
    tokens: Int[np.ndarray, "text time"]
    log_laws: Float[np.ndarray, "text time+1 task vocab"]
    log_columns: Float[np.ndarray, "text time task"]
    """What `token_log_probs` gave."""

    @property
    def log_taken(self) -> Float[np.ndarray, "text time task"]:
        taken = np.take_along_axis(self.log_laws[:, :-1], self.tokens[..., None, None], axis=3)
        return taken[..., 0]

    @property
    def log_prefixes(self) -> Float[np.ndarray, "text time+1 task"]:
        return np.pad(np.cumsum(self.log_taken, axis=1), ((0, 0), (1, 0), (0, 0)))


@compiled
def _read(tasks: AbstractTasks, tokens: Any) -> tuple[Array, Array]:
    def step(state: Any, token: Array) -> tuple[Any, tuple[Array, Array]]:
        after = in_dtypes_of(state, tasks.advance(state, token))
        return after, (tasks.next_log_probs(state), tasks.token_log_probs(state, token))

    start = jax.tree.map(jnp.asarray, tasks.initial_state())
    # Any extra token will do. It only makes the scan give the law after the last real one.
    return jax.vmap(lambda text: jax.lax.scan(step, start, jnp.append(text, text[0]))[1])(tokens)


def _along(tasks: AbstractTasks, tokens: np.ndarray) -> _Walk:
    log_laws, log_columns = (np.asarray(x, np.float64) for x in _read(tasks, tokens))
    return _Walk(tokens, log_laws, log_columns[:, :-1])


def _walk(tasks: AbstractTasks, length: int, rng: np.random.Generator) -> _Walk:
    """Texts that each follow a task for as long as it goes on. The last four follow none."""
    tokens = rng.integers(tasks.vocab_size, size=(_TEXTS, length), dtype=np.int32)
    authors = rng.integers(tasks.num_tasks, size=_TEXTS - 4)
    for t in range(length):
        log_laws = _along(tasks, tokens).log_laws[np.arange(len(authors)), t, authors]
        # The argmax of logs plus Gumbel noise is a draw. The family's sampler is itself under test.
        tokens[: len(authors), t] = np.argmax(log_laws + rng.gumbel(size=log_laws.shape), axis=1)
    return _along(tasks, tokens)


def _check_laws(tasks: AbstractTasks, walk: _Walk) -> None:
    if np.isnan(walk.log_laws).any():
        text, t, task, _ = np.argwhere(np.isnan(walk.log_laws))[0]
        raise AssertionError(
            f"next_log_probs has NaN for task {task} after {walk.tokens[text, :t].tolist()}. "
            "advance must keep a valid state, also for a task that a token rules out."
        )
    longest = tasks.text_structure().max_length
    ended = np.arange(walk.log_laws.shape[1])[:, None] >= (np.inf if longest is None else longest)
    totals = np.exp(walk.log_laws).sum(axis=3)
    wanted = np.where(np.isneginf(walk.log_prefixes), totals, 1.0 - ended)
    _agree(totals, wanted, "next_log_probs must sum to 1, and to 0 from max_length on", walk)
    _agree(walk.log_columns, walk.log_taken, "token_log_probs must match next_log_probs", walk)


def _check_structure(tasks: AbstractTasks, walk: _Walk) -> None:
    structure = tasks.text_structure()
    if (delimiter := structure.delimiter) is None:
        return
    if structure.reserved and delimiter != tasks.vocab_size - structure.kinds:
        raise AssertionError("text_structure() reserves a delimiter that is not the last id.")
    each = np.exp(walk.log_laws[..., delimiter : delimiter + structure.kinds])
    live, chance = walk.log_prefixes > -np.inf, each.sum(axis=-1)
    ends = structure.is_delimiter(walk.tokens)
    if structure.every is not None:
        due = np.arange(chance.shape[1]) % (structure.every + 1) == structure.every
        claimed = np.where(due[:, None], 1.0, 0.0 if structure.reserved else chance)
        _agree(chance, np.where(live, claimed, chance), "text_structure().every must hold", walk)
        ends &= due[:-1]
    if not structure.resets:
        return
    claim = "text_structure().resets must hold"
    if structure.every is None or structure.reserved:  # No delimiter may favour a task.
        common = np.max(each, axis=2, keepdims=True, where=live[..., None], initial=0)
        _agree(each, np.where(live[..., None], common, each), claim, walk)
    starts = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, 0)
    fresh = _along(
        tasks, np.stack([np.roll(x, -n) for x, n in zip(walk.tokens, starts, strict=True)])
    )
    wanted = walk.log_laws.copy()
    for rows, again, start in zip(wanted, fresh.log_laws, starts, strict=True):
        rows[start:] = again[: len(rows) - start]
    _agree(walk.log_laws, np.where(live[..., None], wanted, walk.log_laws), claim, walk)


def _check_subfamily(tasks: AbstractTasks, walk: _Walk, rng: np.random.Generator) -> None:
    # Out of order, perhaps repeated, and traced, as a tile's indices may be.
    indices = np.append(rng.integers(tasks.num_tasks, size=2), [tasks.num_tasks - 1, 0])
    part = eqx.filter_jit(lambda x, ids: x.subfamily(ids))(tasks, indices.astype(np.int32))
    if part is not None:
        found, claim = _along(part, walk.tokens).log_laws, "subfamily must keep each task's law"
        _agree(found, walk.log_laws[:, :, indices], claim, walk)


def _check_inference(language: Language, walk: _Walk, rng: np.random.Generator) -> None:
    texts, time = walk.tokens.shape
    lengths = np.append([0, time], rng.integers(time + 1, size=texts - 2))
    tokens = np.where(np.arange(time) < lengths[:, None], walk.tokens, PAD).astype(np.int32)
    wanted = walk.log_prefixes[np.arange(texts), lengths]
    own: Callable[..., Array] = eqx.filter_jit(lambda x, tokens: x.log_likelihoods(tokens))
    claim = "log_likelihoods must add up next_log_probs, and skip padding"
    _agree(own(language.tasks, tokens), wanted, claim, walk._replace(tokens=tokens))
    log_joint = walk.log_prefixes[..., None]
    with np.errstate(invalid="ignore"):
        wanted = np.logaddexp.reduce(log_joint + walk.log_laws, axis=2)
        wanted -= np.logaddexp.reduce(log_joint, axis=2)
    # A budget of one byte forces the smallest tiles, and so tests how they are merged.
    for run in (language, language.with_execution(memory_budget=1)):
        found = run.next_log_probs(walk.tokens, throw=False)
        _agree(found, wanted, "Language must predict the tasks' laws, weighed by Bayes' rule", walk)
    with np.errstate(invalid="ignore"):
        evidence = np.logaddexp.reduce(walk.log_prefixes, axis=2) - np.log(language.num_tasks)
    found = language.posterior_trajectory(walk.tokens, throw=False).log_evidence
    _agree(found, evidence, "The solver's trajectory must add up next_log_probs", walk)
    halves = np.array_split(walk.tokens, 2, axis=1)
    stream = language.condition(halves[0], throw=False).extend(halves[1], throw=False)
    _agree(stream.log_probs, wanted[:, -1], "The solver's states must be those of advance", walk)


def _check_sampler(language: Language, length: int, rng: np.random.Generator) -> None:
    tasks, longest = language.tasks, language.tasks.text_structure().max_length
    length = length if longest is None else min(length, longest)
    num = min(_DRAWS, _MOST_NUMBERS // ((length + 1) * tasks.num_tasks * tasks.vocab_size))
    drawn = language.sample(jax.random.key(rng.integers(2**31)), num, length)
    tokens, authors = np.asarray(drawn.tokens), np.asarray(drawn.tasks)
    claim = "sampler_step must draw from next_log_probs"
    if ((tokens < 0) | (tokens >= tasks.vocab_size)).any():
        raise AssertionError(f"{claim}, but it gave padding or an id out of range.")
    walk = _along(tasks, tokens)
    probs = np.exp(walk.log_laws[np.arange(num), :-1, authors])
    taken = np.exp(walk.log_taken[np.arange(num), :, authors])
    if not taken.all():
        raise AssertionError(
            f"{claim}, but it drew the impossible {tokens[taken.argmin() // length]}."
        )
    _check_draws(probs, tokens, tokens[:, :-1], authors, claim, rng)


def _check_beliefs(language: Language, walk: _Walk, rng: np.random.Generator) -> None:
    """The state that wrote a token must be a draw from what is believed after that token."""
    tasks, length = language.tasks, walk.tokens.shape[1]
    beliefs = np.exp(np.asarray(_believed(tasks, walk.tokens), np.float64))
    live = walk.log_prefixes[:, 1:] > -np.inf
    totals = np.where(live, beliefs.sum(axis=3), 1.0)
    _agree(totals, np.ones(totals.shape), "log_beliefs must sum to 1", walk)
    with contextlib.suppress(TypeError):  # It has no `hidden_moves`.
        texts = np.pad(walk.tokens, ((0, 0), (0, 1)), constant_values=PAD)
        last = (x(texts, throw=False)[:, -1] for x in (language.smoothed_beliefs, language.beliefs))
        _agree(*map(np.asarray, last), claim="hidden_moves must lead to log_beliefs", walk=walk)
    num = min(_DRAWS, max(1, _MOST_NUMBERS // beliefs[0].size))
    try:
        drawn = language.sample_states(jax.random.key(rng.integers(2**31)), num, length)
    except TypeError:  # It has no `sampler_hidden`.
        return
    tokens, authors, states = map(np.asarray, drawn)
    log_laws = np.asarray(_believed(tasks, np.maximum(tokens, 0)), np.float64)
    laws = np.exp(log_laws[np.arange(num), :, authors])
    claim = "log_beliefs must be the law of sampler_hidden's states"
    _check_draws(laws, states, tokens, authors, claim, rng)


@compiled
def _believed(tasks: AbstractTasks, tokens: Any) -> Float[Array, "text time task hidden"]:
    def step(state: Any, token: Array) -> tuple[Any, Array]:
        after = in_dtypes_of(state, tasks.advance(state, token))
        return after, tasks.log_beliefs(after)

    start = jax.tree.map(jnp.asarray, tasks.initial_state())
    return jax.vmap(lambda text: jax.lax.scan(step, start, text)[1])(tokens)


def _check_draws(
    laws: Float[np.ndarray, "text time outcome"],
    drawn: Int[np.ndarray, "text time"],
    cues: Int[np.ndarray, "text _"],
    authors: Int[np.ndarray, " text"],
    claim: str,
    rng: np.random.Generator,
) -> None:
    """Under its own law, each draw's place in the cumulative law is uniform.

    `cues` are the last tokens that the laws have seen, for the last positions.
    """
    outcomes, noise = np.arange(laws.shape[2]), rng.random(drawn.shape)
    below = np.sum(laws, axis=2, where=outcomes < drawn[..., None])
    taken = np.sum(laws, axis=2, where=outcomes == drawn[..., None])
    places = np.where(drawn == PAD, noise, below + taken * noise)  # A delimiter has no state.
    # Wrong laws can average out to the right one, so the places are also tested in groups.
    groups = [places.ravel(), *places.T, *(places[authors == k].ravel() for k in set(authors[:8]))]
    cued = places[:, places.shape[1] - cues.shape[1] :]
    groups += [cued[cues == token] for token in set(cues[:8, :1].ravel())]
    least = min(stats.ks_1samp(x, stats.uniform.cdf)[1] for x in groups if len(x))  # pyright: ignore[reportArgumentType]
    # Bonferroni's correction, so that the chance of any false alarm stays below that rate.
    if least * len(groups) < _FALSE_ALARM:
        raise AssertionError(f"{claim}, but {len(drawn):,} samples have the p-value {least:.1g}.")


def _agree(found: Any, wanted: np.ndarray, claim: str, walk: _Walk) -> None:
    """Arrays `[text, ...]`, which must be equal to the rounding of the current precision."""
    found = np.asarray(found, np.float64)
    if found.shape != wanted.shape:
        raise AssertionError(f"{claim}, but the shape is {found.shape} and not {wanted.shape}.")
    tolerance = 1e-9 if jnp.zeros(()).dtype == np.float64 else 1e-4
    wrong = ~np.isclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{claim}. For the text {walk.tokens[index[0]].tolist()}, entry {list(index[1:])} is "
            f"{found[index]:.9g} and not {wanted[index]:.9g}."
        )
