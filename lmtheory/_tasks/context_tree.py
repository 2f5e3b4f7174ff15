"""Context tree weighting (Willems, Shtarkov and Tjalkens, 1995).

Only the nodes on the path of the present context matter to a prediction, one for each depth. Each
position keeps a copy of the nodes on its own path, and a node is found again through a link from
its parent context one token earlier. So a token costs O(depth * V), with no hash table.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.module import replaced
from .._arguments.parameters import COINS, lawful, read_with
from .._arguments.tables import (
    SavedLogs,
    as_parameter,
    log_coins,
    log_positives,
    log_table,
    one_each,
)
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import is_traced, select, take
from .._numerics.draws import categorical
from .._numerics.fast_log import fast_log
from .._numerics.logspace import float_dtype
from .._numerics.loops import long_scan
from .._numerics.sums import over_time
from .._text.tokens import PAD
from ..extend import (
    AbstractRowsSolver,
    Categorical,
    Execution,
    Request,
    RunningSum,
    Solution,
    Solver,
    saved_as,
    scan_steps,
)
from .built_in import AbstractBuiltInTasks
from .context_levels import Odds, by_levels, weighed
from .counting import dirichlet_probs

_ALPHAS = 1e-20, 1e20
"""Within these, no probability in the tree can leave float32's range."""
_MOST_NUMBERS = 2**28
_UNSEEN, _PAST, _FIRST = range(3)
"""Rows of the nodes: those that are new, those before the text, and those of position 0."""


def _in_range(log_alpha: Float[Array, " task"]) -> Float[Array, " task"]:
    low, high = map(math.log, _ALPHAS)
    if not is_traced(log_alpha) and all(low <= x <= high for x in np.ravel(log_alpha).tolist()):
        return log_alpha  # The same array, which keeps its float64 digits.
    return jnp.clip(log_alpha, low, high)


class _Tree(NamedTuple):
    nodes: Float[Array, "*task row depth+1 2*vocab+1"]
    """After each position, for the nodes on its path: the counts; for each token, the row of the
    latest position that this context and that token led to; and the log-odds that the text has
    added for a leaf against a split. One array, so that one gather reads all three."""
    path: Float[Array, "*task depth+1 2*vocab+1"]
    """The nodes of the present context."""
    length: Int[Array, "*task"]


@saved_as(
    "context-tree",
    settings=["vocab_size", "depth", "max_length"],
    logs=["log_alpha", "log_split"],
)
@final
class ContextTreeTasks(AbstractBuiltInTasks):
    """Each text comes from a new Markov source whose contexts have different lengths.

    The source is a random tree. A node splits with probability `split`, down to `depth`, and each
    leaf draws its law from Dirichlet(alpha). The past before the text is token 0. The reader
    averages over all such trees exactly.

    A token costs V * depth. If an optimiser moves `alpha`, it is still read as at least 1e-20 and
    at most 1e20.

    Args:
        vocab_size: The number of tokens.
        depth: The longest context.
        max_length: The most tokens in a text.
        alpha: The leaves' pseudo-count: one number, or one for each task.
        split: The probability that a node splits: one number, or one for each task.

    Example:
        ```python
        language = lt.Language(lt.ContextTreeTasks(2, depth=4, max_length=64))
        print(language.next_log_probs([0, 1, 1] * 8)[-1].argmax())
        # 0
        ```
    """

    sums_out = "tree"

    log_alpha: Float[Array, " task"] = eqx.field(metadata=read_with(_in_range))
    log_split: Float[Array, "task 2"] = eqx.field(metadata=COINS)
    """log(1 - split) and log(split)."""
    vocab_size: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    max_length: int = eqx.field(static=True)
    _room: int = eqx.field(static=True, repr=False)

    def __init__(
        self,
        vocab_size: int,
        depth: int,
        *,
        max_length: int,
        alpha: ArrayLike | Any = 0.5,
        split: ArrayLike | Any = 0.5,
    ) -> None:
        self.vocab_size, self.depth = count(vocab_size, "vocab_size", 1), count(depth, "depth")
        self.max_length = self._room = count(max_length, "max_length", 1)
        alphas, splits = one_each(alpha=alpha, split=split)
        self.log_alpha, self.log_split = log_positives(alphas, "alpha"), log_coins(splits, "split")
        if isinstance(alphas, np.ndarray) and not np.allclose(
            alphas, alphas.clip(*_ALPHAS), atol=0
        ):
            raise ValueError("alpha must lie between {:g} and {:g}.".format(*_ALPHAS))
        if self.max_length >= 2**24 - _FIRST:  # Rows are kept as floats.
            raise ValueError(f"max_length is {self.max_length:,}, and must be below 2^24.")
        remedy = "Lower max_length or the depth."
        check_size((len(alphas), *self._shape), "The state of one text", remedy, _MOST_NUMBERS)

    @classmethod
    def from_saved(cls, alpha: SavedLogs, split: SavedLogs, **sizes: Any) -> "ContextTreeTasks":
        with np.errstate(over="ignore"):
            tasks = cls(alpha=np.exp(alpha.values, dtype=np.float64), **sizes)
        log_split = log_table(split, "split", task_=tasks.num_tasks, side=2)
        log_alpha = as_parameter(alpha.values.reshape(tasks.num_tasks))
        return replaced(tasks, log_alpha=log_alpha, log_split=log_split)

    @property
    def num_tasks(self) -> int:
        return self.log_alpha.shape[0]

    @property
    def alpha(self) -> Float[Array, " task"]:
        return jnp.exp(lawful(self).log_alpha)

    @property
    def split(self) -> Float[Array, " task"]:
        return jnp.exp(lawful(self).log_split[:, 1])

    def initial_state(self) -> _Tree:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self.num_tasks, *x.shape)), self._start()
        )

    def next_log_probs(self, state: _Tree) -> Float[Array, "task vocab"]:
        # A step gives the law before its token, so any token will do.
        probs = jax.vmap(self._step, (0, 0, 0, None))(*self._parameters, state, jnp.int32(0))[1]
        return fast_log(probs)

    def advance(self, state: _Tree, token: Int[Array, ""]) -> _Tree:
        return jax.vmap(self._step, (0, 0, 0, None))(*self._parameters, state, token)[0]

    def subfamily(self, indices: Int[Array, " part"] | Any) -> AbstractTasks:
        return jax.tree.map(lambda table: table[indices], self)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> _Tree:
        return self._start()

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: _Tree
    ) -> tuple[Int[Array, ""], _Tree]:
        alpha, log_odds = (x[task] for x in self._parameters)
        token = categorical(key, fast_log(self._step(alpha, log_odds, carry, jnp.int32(0))[1]))
        return token, self._step(alpha, log_odds, carry, jnp.maximum(token, 0))[0]

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, _room=max(min(length, self._room), 1))

    def length_limit(self) -> tuple[int, str]:
        return self.max_length, "Raise max_length in ContextTreeTasks."

    def choose_solver(self, execution: Execution) -> Solver:
        def probs(tokens: Int[Array, "batch time"]) -> Array:
            def one(alpha: Array, log_odds: Array) -> Array:
                if not execution.avoids_loops:
                    return scan_steps(
                        lambda *x: self._step(alpha, log_odds, *x), self._start(), tokens
                    )
                sizes = self.vocab_size, self.depth
                laws = jax.vmap(lambda text: by_levels(text, *sizes, alpha, log_odds))(tokens)
                return laws.at[:, self.max_length :].set(0.0)

            return jax.vmap(one, out_axes=2)(*self._parameters)

        def step(trees: _Tree, token: Int[Array, ""]) -> tuple[_Tree, Float[Array, " task"]]:
            each, own = jax.vmap(self._step, (0, 0, 0, None, None)), jnp.maximum(token, 0)
            trees, laws = each(*self._parameters, trees, own, token != PAD)
            return trees, jnp.where(token == PAD, 1.0, take(laws, slice(None), own))

        row = math.prod(self._shape[1:])
        return _Weighting(self, execution, probs=probs, read=step, row=row)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self._room + _FIRST + 1, self.depth + 1, 2 * self.vocab_size + 1

    @property
    def _parameters(self) -> tuple[Float[Array, " task"], Float[Array, " task"]]:
        """alpha, and the prior log-odds of a leaf against a split."""
        log_split = self.log_split.astype(float_dtype())
        return self.alpha.astype(float_dtype()), log_split[:, 0] - log_split[:, 1]

    def _start(self) -> _Tree:
        # Before the text, every context is all zeros, and token 0 led from it to position 0.
        nodes = jnp.zeros(self._shape, float_dtype()).at[_PAST, :, self.vocab_size].set(_FIRST)
        return _Tree(nodes, nodes[_PAST], jnp.zeros((), jnp.int32))

    def _step(
        self, alpha: Array, log_odds: Array, tree: _Tree, token: Int[Array, ""], real: Any = True
    ) -> tuple[_Tree, Float[Array, " vocab"]]:
        """For one task: the tree after the token, and the law before it.

        A token that is not `real` changes nothing. Choosing between two whole trees would copy one.
        """
        counts, links, gained = jnp.split(tree.path, [self.vocab_size, 2 * self.vocab_size], axis=1)
        own = dirichlet_probs(counts, alpha)
        # The deepest node mixes its law with itself, so it acts as the leaf that it is.
        law, deeper = lax.scan(
            lambda deeper, node: (weighed(node[0], deeper, node[1]), deeper),
            own[-1],
            (own, Odds.of(log_odds + gained)),
            reverse=True,
        )
        is_token = (jnp.arange(self.vocab_size, dtype=jnp.int32) == jnp.int32(token))[None]

        def at_token(x: Array) -> Array:
            return jnp.sum(jnp.where(is_token, x, 0.0), axis=1, keepdims=True)

        row = tree.length + _FIRST
        after = [
            counts + is_token.astype(counts.dtype),
            jnp.where(is_token, (row + 1).astype(links.dtype), links),
            # Bayes' rule: the odds of a leaf grow by how much better it predicted this token.
            gained + fast_log(at_token(own) / at_token(deeper)),
        ]
        after = jnp.hstack(after) if real is True else jnp.where(real, jnp.hstack(after), 0.0)
        nodes = lax.dynamic_update_index_in_dim(tree.nodes, after, row, 0)
        # The new context of depth d is the old one of depth d - 1 and this token. So its latest
        # copy is where that node's link points, and the root's is the row just written.
        rows = jnp.append(row, at_token(links)[:-1, 0].astype(jnp.int32))
        path = take(nodes, jnp.minimum(rows, len(nodes) - 1), jnp.arange(self.depth + 1))
        path, length = select(jnp.asarray(real), (path, tree.length + 1), tree[1:])
        return _Tree(nodes, path, length), jnp.where(tree.length < self.max_length, law, 0.0)


@dataclass(frozen=True, kw_only=True)
class _Weighting(AbstractRowsSolver):
    probs: Callable[[Int[Array, "batch time"]], Float[Array, "batch time task vocab"]]
    read: Callable[[_Tree, Int[Array, ""]], tuple[_Tree, Float[Array, " task"]]]
    """One text's trees after a token or padding, and the probability that each gave it."""
    row: int
    """The numbers that the tree keeps for one position."""

    def solve(self, request: Request) -> Solution:
        if request.want != "states":
            return super().solve(request)
        _, start = self.opening(request.steps, None, request.start)
        tokens = request.steps.y
        read = jax.vmap(lambda tree, text: long_scan(self.read, tree, text, PAD, len(tokens)))
        end, probs = read(start, tokens)
        return Solution(over_time(RunningSum.of(fast_log(probs))), end)

    def rows(self, request: Request) -> Solution:
        return Solution(law=Categorical(fast_log(self.probs(jnp.maximum(request.steps.y, 0)))))

    def memory(self, want: Any, length: int) -> int:
        copies = 6 if want == "states" else 4 if self.execution.avoids_loops else 1
        return copies * (length + _FIRST) * self.row + 2 * length * self.process.vocab_size

    def operations(self, want: Any) -> int:
        return 64 * self.process.num_tasks * self.row
