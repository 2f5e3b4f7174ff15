"""Generalised hidden Markov models, whose matrices may have negative entries."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.digits import rearranged
from .._arguments.module import replaced
from .._arguments.tables import (
    SUM_TOLERANCE,
    Table,
    TableLike,
    as_parameter,
    as_table,
    check_shape,
    is_traced,
    namespace,
)
from .._numerics.arrays import take
from .._numerics.fast_log import fast_log
from .._numerics.logspace import HIGHEST, float_dtype
from .._numerics.loops import long_scan
from .._text.axes import Order, with_saved_labels
from ..extend import AbstractRowsSolver, Categorical, Execution, Request, Solution, Solver, saved_as
from .labelled import AbstractLabelledTasks, lined_up

_ROUNDINGS = 64
"""A probability within so many rounding errors of the terms that make it is 0."""
_NEGATIVE = 1e-3
"""One that is further below 0 than this share of those terms is no rounding error."""
_DEPTH, _WIDTH, _WORK = 48, 512, 2**25
"""How far, how widely and for how many operations a negative probability is looked for."""


class _Made(NamedTuple):
    readout: Float[Array, "task state vocab"]
    """From a state to the next token's probabilities."""
    sizes: Float[Array, "task vocab"]
    """How large the terms of each can be. It is 0 in a task where nothing can cancel."""
    any_token: Float[Array, "task state state"]


@saved_as("signed", arrays=["initial", "edges", "final"], optional=["_labels"])
@final
class SignedTasks(AbstractLabelledTasks):
    """q(x1 ... xt | task) = initial @ edges[x1] @ ... @ edges[xt] @ final, over initial @ final.

    The entries may be negative, so a few states can write what no finite HMM can. The belief is
    the row vector after the text, scaled so that its product with `final` is 1. It is no law, so
    there is no smoothing and no true hidden state. A probability within rounding of 0 counts as 0.

    Terms that cancel leave a rounding error where the truth is 0. So "within rounding" means within
    64 rounding errors of the terms. `Language.beliefs` weighs each belief by its task's posterior.

    The constructor searches for a text that gives a negative probability, unless the matrices are
    traced. If such a text turns up later, its law is NaN and it counts as impossible.

    Unlike other families, this one stores its matrices as they are. After an optimiser has moved
    them, only the laws that they give are normalised.

    Args:
        initial: `[task, state]`.
        edges: `[task, token, state, next state]`.
        final: `[task, state]`, which the sum of the edges must leave as it is. By default it is the
            nearest such vector to all ones.

    Example:
        ```python
        edges = [[[0.5, 0.25], [0.25, 0]], [[0.5, -0.25], [-0.25, 0]]]
        print(lt.Language(lt.SignedTasks([[1, 0]], [edges])).beliefs([1])[-1])
        # [[ 1.  -0.5]]
        ```
    """

    initial: Float[Array, "task state"]
    edges: Float[Array, "task vocab state state"]
    final: Float[Array, "task state"]
    _made: _Made | None = eqx.field(repr=False)

    def __init__(
        self, initial: TableLike, edges: TableLike, final: TableLike | None = None
    ) -> None:
        given: dict[str, Any] = {
            "initial": (initial, ["task", "state"]),
            "edges": (edges, ["task", "token", "state", "state"]),
        } | ({} if final is None else {"final": (final, ["task", "state"])})
        tables, self._labels = lined_up(given)
        tables = _checked(**dict(zip(given, tables, strict=True)))
        if not is_traced(tables):
            _require_laws(*map(np.asarray, tables.values()))
        self.initial, self.edges, self.final = map(as_parameter, tables.values())
        self._made = None

    @classmethod
    def from_saved(cls, labels: Any = (), **saved: Any) -> "SignedTasks":
        # Training may have moved the tables to where the constructor would refuse them.
        tables = {name: as_parameter(x) for name, x in _checked(**saved).items()}
        return with_saved_labels(replaced(cls([[1.0]], [[[[1.0]]]]), **tables), labels)

    @property
    def num_tasks(self) -> int:
        return self.edges.shape[0]

    @property
    def vocab_size(self) -> int:
        return self.edges.shape[1]

    def initial_state(self) -> Float[Array, "task state"]:
        return self._scaled(self.initial.astype(float_dtype()))

    def next_log_probs(self, state: Float[Array, "task state"]) -> Float[Array, "task vocab"]:
        # Scaled again, since rounding or an optimiser may have moved the sum off 1.
        probs = self._probs(state)
        return fast_log(probs / probs.sum(axis=1, keepdims=True))

    def advance(
        self, state: Float[Array, "task state"], token: Int[Array, ""]
    ) -> Float[Array, "task state"]:
        # After an impossible token the state could not be scaled. So it moves by the sum of all the
        # edges, as if the token had not been seen.
        possible = take(self._probs(state), slice(None), token)[:, None] > 0
        seen = _times(state, take(self.edges, slice(None), token))
        return self._scaled(jnp.where(possible, seen, _times(state, self._tables().any_token)))

    def belief_vectors(self, state: Float[Array, "task state"]) -> Float[Array, "task state"]:
        return state

    def log_beliefs(self, state: Any) -> Any:
        raise TypeError(
            "The beliefs of SignedTasks may be negative, so no hidden state stands behind a token. "
            "Use beliefs. For hindsight, give matrices with no negative entry to lt.EdgeHMMTasks."
        )

    def sampler_hidden(self, task: Any, carry: Any) -> Any:
        return self.log_beliefs(carry)

    def with_tables(self) -> "SignedTasks":
        return replaced(self, _made=self._tables())

    def choose_solver(self, execution: Execution) -> Solver:
        return _Filter(self, execution)

    def _with_tokens(self, order: Order) -> "SignedTasks":
        return replaced(self, edges=rearranged(self.edges, lambda x: x[:, order]))

    def _tables(self) -> _Made:
        if self._made is not None:
            return self._made
        first, edges, end = (
            x.astype(float_dtype()) for x in (self.initial, self.edges, self.final)
        )
        terms = edges * end[:, None, None]
        signed = (first < 0).any(axis=1) | (end < 0).any(axis=1) | (edges < 0).any(axis=(1, 2, 3))
        sizes = jnp.where(signed[:, None], jnp.abs(terms).sum(axis=(2, 3)), 0.0)
        return _Made(terms.sum(axis=3).swapaxes(1, 2), sizes, edges.sum(axis=1))

    def _probs(self, state: Float[Array, "task state"]) -> Float[Array, "task vocab"]:
        made = self._tables()
        # An entry that should be 0 is off by a share of the largest one, and not of itself.
        probs, size = _times(state, made.readout), abs(state).max(axis=1)[:, None] * made.sizes
        zero = probs <= _ROUNDINGS * jnp.finfo(probs.dtype).eps * size
        return jnp.where(probs < -_NEGATIVE * size, jnp.nan, jnp.where(zero, 0.0, probs))

    def _scaled(self, state: Float[Array, "task state"]) -> Float[Array, "task state"]:
        return state / jnp.sum(state * self.final.astype(state.dtype), axis=1, keepdims=True)


class _Filter(AbstractRowsSolver):
    """The loop only moves the states. The texts are on their last axis, where that is fastest."""

    def rows(self, request: Request) -> Solution:
        tasks, tokens = self.process, jnp.maximum(request.steps.y, 0)
        advance, start = jax.vmap(tasks.advance, (2, 0), 2), tasks.initial_state()
        start = jnp.broadcast_to(start[..., None], (*start.shape, len(tokens)))
        states = long_scan(lambda now, token: (advance(now, token), now), start, tokens.T, 0)[1]
        laws = jax.vmap(jax.vmap(tasks.next_log_probs, 2, 2))(states)
        return Solution(law=Categorical(laws.transpose(3, 0, 1, 2)))

    def memory(self, want: Any, length: int) -> int:
        return super().memory(want, length) + (length + 2 * self.state_size) * self.state_size


def _checked(**given: Any) -> dict[str, Table]:
    tables = {name: as_table(x, name) for name, x in given.items()}
    for name, x in tables.items():
        if isinstance(x, np.ndarray) and not np.isfinite(x).all():
            raise ValueError(f"{name} holds nan or inf.")
    check_shape(tables["initial"], "initial", task=None, state=None)
    tasks, states = tables["initial"].shape
    check_shape(tables["edges"], "edges", task=tasks, token=None, state=states, state_=states)
    if "final" not in tables:
        tables["final"] = _fixed_vector(tables["edges"].sum(axis=1))
    check_shape(tables["final"], "final", task=tasks, state=states)
    return tables


def _times(x: Float[Array, "task row"], table: Float[Array, "task row column"]) -> Array:
    if x.shape[1] <= 8:  # XLA fuses this, where a product of such small matrices is a call.
        return sum(x[:, i, None] * table[:, i].astype(x.dtype) for i in range(x.shape[1]))  # pyright: ignore[reportReturnType]
    return jnp.einsum("ki,kij->kj", x, table.astype(x.dtype), precision=HIGHEST)


def _fixed_vector(total: Float[Table, "task state state"]) -> Float[Table, "task state"]:
    """All ones, projected on the vectors that `total` leaves as they are."""
    xp, size = namespace(total), total.shape[1]
    # One more state sets the scale against which a singular value is small.
    change = xp.eye(size + 1, dtype=total.dtype)[None] - xp.pad(total, ((0, 0), (0, 1), (0, 1)))
    cutoff: Any = 1e-4
    if xp is np:  # The entries may have been typed to a few digits.
        values = np.linalg.svd(change, compute_uv=False)
        cutoff = np.clip(2 * values[:, -1], 1e-9, 2 * SUM_TOLERANCE) / values[:, 0]
    found = 1 - (xp.linalg.pinv(change, cutoff)[:, :size, :, None] * change[:, None]).sum((2, 3))
    if xp is np:
        for task in np.flatnonzero(abs(found).max(axis=1) < 1e-6):
            raise ValueError(
                f"No final vector was found for task {task}. The sum of its edges over the tokens "
                "must have the eigenvalue 1. If it has, pass the right eigenvector as final."
            )
        # Whole entries are made exact. Adding 0.0 turns a -0.0 into 0.0.
        found = np.where(abs(found - found.round()) < 1e-12, found.round() + 0.0, found)
    return found


@np.errstate(all="ignore")
def _require_laws(initial: np.ndarray, edges: np.ndarray, final: np.ndarray) -> None:
    """No test can cover all texts. This one follows those that come nearest to a negative law."""
    tasks, vocab, size = edges.shape[:3]
    totals = np.sum(initial * final, axis=1)
    for task in np.flatnonzero(abs(totals) <= 1e-9 * np.sum(abs(initial * final), axis=1)):
        raise ValueError(f"initial @ final is 0 in task {task}, so it gives no probabilities.")
    terms = edges * final[:, None, None]
    readout, sizes = terms.sum(axis=3).swapaxes(1, 2), abs(terms).sum(axis=(2, 3))[:, None]
    width = int(np.clip(_WORK // (_DEPTH * tasks * vocab * size * max(size, vocab)), 1, _WIDTH))
    # A fixed seed, so that the same matrices are always accepted or always refused.
    rng, each = np.random.default_rng(0), np.arange(tasks)[:, None]
    # Along some texts, rounding errors grow. So each state has a twin that is given errors, and
    # the most that the two have been apart says how far the state can be trusted.
    states = np.stack([(initial / totals[:, None])[:, None]] * 2)
    texts, apart = np.zeros((tasks, 1, 0), int), np.zeros((tasks, 1, 1))
    for _ in range(_DEPTH):
        largest = abs(states[0]).max(axis=2, keepdims=True)
        states[1] += 1e-7 * largest * rng.normal(size=states[1].shape)
        apart = np.maximum(apart, abs(states[1] - states[0]).max(axis=2, keepdims=True))
        probs, doubt = states[0] @ readout, (1e-6 * largest + 100 * apart) * sizes
        for task, text in np.argwhere(abs(probs.sum(axis=2) - 1) > SUM_TOLERANCE + doubt.sum(2)):
            raise ValueError(
                f"In task {task}, the probabilities after the text {texts[task, text].tolist()} "
                f"sum to {probs[task, text].sum():.6g}, not 1. The sum of the edges over the "
                "tokens must leave final as it is."
            )
        for task, text, token in np.argwhere(probs < -doubt):
            raise ValueError(
                f"In task {task}, the token {token} has the probability "
                f"{probs[task, text, token]:.3g} after the text {texts[task, text].tolist()}. "
                "These matrices are no process. Check the signs, and that edges[token] has a row "
                "for the state before the token."
            )
        # The likeliest token is taken in the place of each that may be impossible.
        tokens = np.where(probs > doubt, np.arange(vocab), probs.argmax(axis=2)[..., None])
        after = (states[:, :, None] @ edges).swapaxes(2, 3)
        after = np.take_along_axis(after, tokens[None, ..., None], 3).reshape(2, tasks, -1, size)
        after /= after @ final[..., None]
        # The rank is blurred, so that texts which are safe as yet are followed too.
        least = (after[0] @ readout).min(axis=2).argsort(axis=1).argsort(axis=1) + 1
        kept = (least * rng.random(least.shape) ** 2).argsort(axis=1)[:, :width]
        states, apart = after[:, each, kept], apart[each, kept // vocab]
        last = tokens.reshape(tasks, -1)[each, kept, None]
        texts = np.concatenate([texts[each, kept // vocab], last], axis=2)
