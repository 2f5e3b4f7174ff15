"""Running products of some of a query's tokens, in a group: parities, or composed permutations."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._arguments.limits import count, require
from .._arguments.module import replaced
from .._arguments.parameters import COINS, lawful
from .._arguments.tables import SavedLogs, log_coin, log_table, on_device, probability
from .._interface.structure import TextStructure
from .._numerics.logspace import float_dtype, log_matmul_exactly, logaddexp
from .._text.tokens import PAD
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks


class _Fold(NamedTuple):
    operands: Int[Array, "task size"]
    """The query's tokens at the task's positions, so far."""
    last: Int[Array, " task"]
    place: Int[Array, " task"]


@saved_as(
    "folds",
    settings=["inputs", "shows_steps"],
    logs=["log_noise"],
    arrays=["products", "positions"],
)
@final
class FoldTasks(AbstractBuiltInTasks):
    """One example: a query of uniform tokens, and the running products of those at some positions.

    Each product is built on the one written before it. With probability `noise`, a uniform other
    token is written in its place.

    Args:
        products: The group's table. Entry `[a, b]` is a followed by b.
        positions: For each task, the places of its operands in the query.
        inputs: The tokens in a query.
        shows_steps: Whether every product is written, or only the last.
        noise: The probability that one product is wrong.
    """

    products: Int[Array, "vocab vocab"]
    positions: Int[Array, "task size"]
    log_noise: Float[Array, " 2"] = eqx.field(metadata=COINS)
    inputs: int = eqx.field(static=True)
    shows_steps: bool = eqx.field(static=True)

    def __init__(
        self,
        products: np.ndarray,
        positions: np.ndarray,
        inputs: int,
        shows_steps: bool,
        noise: ArrayLike,
    ) -> None:
        self.inputs, self.shows_steps = count(inputs, "inputs", 1), shows_steps
        require(shows_steps, bool, "shows_steps")
        # Every column is a permutation, so a wrong product stays uniform among the wrong ones.
        ids = np.indices((len(products),) * 2)[0]
        if len(products) < 2 or not np.array_equal(np.sort(products, axis=0), ids):
            raise ValueError("products must be the table of a group.")
        known = positions.ndim == 2 and positions.size and np.isin(positions, range(inputs)).all()
        if not known or positions.shape[1] < 2:
            raise ValueError(f"positions must be [task, 2 or more], and from 0 to {inputs - 1}.")
        self.products, self.positions = (
            on_device(x.astype(np.int32)) for x in (products, positions)
        )
        self.log_noise = log_coin(probability(noise, "noise"))

    @classmethod
    def from_saved(cls, noise: SavedLogs, **saved: Any) -> "FoldTasks":
        return replaced(cls(**saved, noise=0.0), log_noise=log_table(noise, "noise", side=2))

    @property
    def num_tasks(self) -> int:
        return len(self.positions)

    @property
    def vocab_size(self) -> int:
        return len(self.products)

    @property
    def length(self) -> int:
        """The tokens in an example."""
        return self.inputs + (self.positions.shape[1] - 1 if self.shows_steps else 1)

    def text_structure(self) -> TextStructure:
        return TextStructure(max_length=self.length)

    def initial_state(self) -> _Fold:
        each = jnp.zeros(self.num_tasks, jnp.int32)
        return _Fold(jnp.zeros_like(self.positions), each, each)

    def next_log_probs(self, state: _Fold) -> Float[Array, "task vocab"]:
        place, ids = state.place[0], jnp.arange(self.vocab_size, dtype=jnp.int32)
        if self.shows_steps:
            step = jnp.clip(place - self.inputs, 0, self.positions.shape[1] - 2)
            before = jnp.where(step == 0, state.operands[:, 0], state.last)
            right = self.products[before, state.operands[:, step + 1]]
        else:
            right = self._product(state.operands)
        log_right, log_wrong = self._log_chances()
        log_probs = jnp.where(right[:, None] == ids[None], log_right, log_wrong)
        log_probs = jnp.where(place < self.inputs, -np.log(self.vocab_size).item(), log_probs)
        return jnp.where(place < self.length, log_probs, -jnp.inf)

    def advance(self, state: _Fold, token: Int[Array, ""]) -> _Fold:
        operands = jnp.where(self.positions == state.place[:, None], token, state.operands)
        # No query is kept in `last`, so that chains which have met compare equal.
        last = jnp.where(state.place < self.inputs, 0, token).astype(jnp.int32)
        return _Fold(operands.astype(jnp.int32), last, state.place + 1)

    def log_likelihoods(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch task"]:
        """A whole example at once, which spares every task a pass over the query."""
        too_long = (tokens[:, self.length :] != PAD).any(axis=1)
        more = max(self.length - tokens.shape[1], 0)
        tokens = jnp.pad(tokens, ((0, 0), (0, more)), constant_values=PAD)[:, : self.length]
        query, written = jnp.maximum(tokens[:, : self.inputs], 0), tokens[:, None, self.inputs :]
        operands = query[:, self.positions]
        if self.shows_steps:
            earlier = jnp.broadcast_to(written[..., :-1], operands[..., 2:].shape)
            before = jnp.concatenate([operands[..., :1], earlier], axis=-1)
            right = self.products[before, operands[..., 1:]]
        else:
            right = self._product(operands)[..., None]
        log_steps = jnp.where(
            written == PAD, 0.0, jnp.where(written == right, *self._log_chances())
        )
        read = (tokens[:, : self.inputs] != PAD).sum(axis=1).astype(float_dtype())
        log_query = jnp.where(too_long, -jnp.inf, -np.log(self.vocab_size).item() * read)
        return log_query[:, None] + log_steps.sum(axis=-1)

    def subfamily(self, indices: Int[Array, " part"] | Any) -> "FoldTasks":
        return replaced(self, positions=self.positions[indices])

    def sampler_start(self, key: Any, task: Int[Array, ""]) -> Any:
        return self.subfamily(task[None]).initial_state()

    def sampler_step(self, key: Any, task: Int[Array, ""], carry: Any) -> tuple[Array, Any]:
        alone = self.subfamily(task[None])
        return AbstractBuiltInTasks.sampler_step(alone, key, jnp.zeros_like(task), carry)

    def _product(self, operands: Int[Array, "*batch size"]) -> Int[Array, " *batch"]:
        turns = jnp.moveaxis(operands, -1, 0)
        return lax.scan(lambda x, y: (self.products[x, y], None), turns[0], turns[1:])[0]

    def _log_chances(self) -> tuple[Array, Array]:
        """Of the right token, and of each wrong one. Hidden steps add up their noise."""
        log_noise, others = lawful(self).log_noise.astype(float_dtype()), self.vocab_size - 1
        log_keep, log_each = log_noise[0], log_noise[1] - np.log(others).item()
        hidden = 0 if self.shows_steps else self.positions.shape[1] - 2
        if not hidden:
            return log_keep, log_each
        # From the right token or from each wrong one, to the right one or to a given wrong one.
        with np.errstate(divide="ignore"):
            log_rest = log_each + np.log(others - 1.0).item()
        moves = jnp.array([[log_keep, log_each], [log_noise[1], logaddexp(log_keep, log_rest)]])
        now, _ = lax.scan(lambda x, _: (log_matmul_exactly(x, moves), None), moves[0], None, hidden)
        return now[0], now[1]
