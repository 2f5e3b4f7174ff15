"""Texts that each report some of the nodes of one Bayes net."""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arguments.limits import count, real
from .._arguments.parameters import LAWS, lawful
from .._arguments.tables import TableLike, log_table, on_device
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, log_normalize, safe_log, unless_unsafe
from .._text.tokens import PAD
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks
from .elimination import Parents, log_total, plan

FIRST_NAME = 2
"""The values are tokens 0 and 1. The nodes' names follow, and then the end token."""

_TARGET, _NAME, _VALUE, _END = range(4)


class _Report(NamedTuple):
    values: Int[Array, " node"]
    """`PAD` for a node that has not been reported."""
    target: Int[Array, ""]
    named: Int[Array, ""]
    due: Int[Array, ""]
    """Which kind of token comes next."""


@saved_as(
    "bayes-net",
    settings=["parents", "held_out", "dropout"],
    logs=["log_tables"],
    arrays=["regions"],
)
@final
class BayesNetTasks(AbstractBuiltInTasks):
    """A text is `target name value ... name value target value end`, within one task's region.

    The values are one draw from the net. The target is uniform in the region. Each other node of
    the region is left out with probability `dropout`, and the rest come in a uniform order. Once a
    node has been named, those that it is held out with count as outside the region.

    Args:
        parents: Those of each node, which must come before it.
        tables: The law of each node's value, for each row of its parents' values. The last parent
            is the row's lowest bit.
        regions: Which nodes each task may name.
        held_out: Pairs of nodes that never stand in one text.
        dropout: The probability that a node is left out.
    """

    log_tables: Float[Array, "node row 2"] = eqx.field(metadata=LAWS)
    regions: Bool[Array, "task node"]
    parents: Parents = eqx.field(static=True)
    held_out: tuple[tuple[int, int], ...] = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        parents: Sequence[Sequence[int]],
        tables: TableLike,
        regions: np.ndarray,
        held_out: Sequence[Sequence[int]],
        dropout: float,
    ) -> None:
        self.parents = tuple(tuple(count(x, "A parent") for x in own) for own in parents)
        nodes = count(len(parents), "The number of nodes", 1)
        if any(list(own) != sorted(set(own) & set(range(i))) for i, own in enumerate(parents)):
            raise ValueError("Each node's parents must be earlier nodes, in rising order.")
        rows = 2 ** max(map(len, parents))
        self.log_tables = log_table(tables, "tables", node=nodes, row=rows, value=2)
        if regions.shape[1:] != (nodes,) or not regions.size or not regions.any(axis=1).all():
            raise ValueError(f"regions must be [task, {nodes}], with some node in each.")
        self.regions = on_device(regions.astype(bool))
        self.held_out = tuple((count(a, "A node"), count(b, "A node")) for a, b in held_out)
        if any(not a < b < nodes for a, b in self.held_out):
            raise ValueError(f"A held-out pair must be two nodes below {nodes}, in rising order.")
        self.dropout = real(dropout, "dropout")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must lie between 0 and 1, but is {dropout}.")
        plan(self.parents)  # It refuses a net that is too dense.

    @property
    def num_tasks(self) -> int:
        return len(self.regions)

    @property
    def vocab_size(self) -> int:
        return FIRST_NAME + len(self.parents) + 1

    def initial_state(self) -> _Report:
        zero = jnp.int32(0)
        return _Report(jnp.full(len(self.parents), PAD, jnp.int32), zero, zero, jnp.int32(_TARGET))

    def next_log_probs(self, state: _Report) -> Float[Array, "task vocab"]:
        # The texts of a batch are mostly at one place, so a name needs no inference.
        fair = jnp.log(jnp.full(2, 0.5, float_dtype()))
        log_values = unless_unsafe(state.due != _VALUE, fair, lambda: self._inferred(state))
        return jax.vmap(lambda region: self._law(state, region, log_values))(self.regions)

    def advance(self, state: _Report, token: Int[Array, ""]) -> _Report:
        node = jnp.clip(token - FIRST_NAME, 0, len(self.parents) - 1).astype(jnp.int32)
        reported = (state.due == _VALUE) & (
            jnp.arange(len(self.parents), dtype=jnp.int32) == state.named
        )
        after_value = jnp.where(state.named == state.target, _END, _NAME)
        return _Report(
            jnp.where(reported, jnp.minimum(token, 1).astype(jnp.int32), state.values),
            jnp.where(state.due == _TARGET, node, state.target),
            jnp.where(state.due == _NAME, node, state.named),
            jnp.array([_NAME, _VALUE, after_value, _END], jnp.int32)[state.due],
        )

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        """All the values are drawn first, each from its parents', which needs no inference."""
        log_tables, nodes = lawful(self).log_tables, len(self.parents)
        weights = np.zeros((nodes, nodes), np.int32)
        for node, own in enumerate(self.parents):
            weights[node, list(own)] = 2 ** np.arange(len(own))[::-1]

        def draw(values: Array, each: tuple[Array, Array, Array]) -> tuple[Array, None]:
            node, weights, key = each
            row = jnp.sum(weights * values, dtype=jnp.int32)
            return values.at[node].set(categorical(key, log_tables[node, row])), None

        each = jnp.arange(nodes, dtype=jnp.int32), jnp.asarray(weights), random.split(key, nodes)
        return lax.scan(draw, jnp.zeros(nodes, jnp.int32), each)[0], self.initial_state()

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Array, Any]:
        values, state = carry
        log_values = jnp.log(jax.nn.one_hot(values[state.named], 2, dtype=float_dtype()))
        token = categorical(key, self._law(state, self.regions[task], log_values))
        return token, (values, self.advance(state, token))

    def _inferred(self, state: _Report) -> Float[Array, " 2"]:
        """The law of the named node's value, given those reported."""
        log_tables = lawful(self).log_tables.astype(float_dtype())

        def log_joint(value: Array) -> Array:
            # Evidence enters by zeroing the entries of a node's table that contradict it.
            values = state.values.at[state.named].set(value)[:, None, None]
            allowed = (values == PAD) | (values == jnp.arange(2, dtype=jnp.int32)[None, None])
            return log_total(self.parents, jnp.where(allowed, log_tables, -jnp.inf))

        both = jax.vmap(log_joint)(jnp.arange(2, dtype=jnp.int32))
        # After an impossible report the law must still be one, so it is then a fair coin.
        return log_normalize(jnp.where(jnp.isneginf(both).all(), 0.0, both))

    def _law(self, state: _Report, region: Array, log_values: Array) -> Float[Array, " vocab"]:
        ids, written = jnp.arange(len(region), dtype=jnp.int32), state.values != PAD
        taken = written | (ids == state.target)
        pairs = np.array(self.held_out, np.int32).reshape(-1, 2)
        partners = (pairs[:, ::-1].reshape(-1, 1) == ids[None]) & taken[pairs.reshape(-1, 1)]
        left = region & ~taken & ~partners.any(axis=0)
        stop = jnp.asarray(self._stops(), float_dtype())[written.sum(), left.sum()]
        log_each, log_target = (
            safe_log(share / jnp.maximum(among.sum(), 1).astype(stop.dtype))
            for share, among in ((1 - stop, left), (1.0, region))
        )
        log_names = jnp.where(
            ids == state.target, safe_log(stop), jnp.where(left, log_each, -jnp.inf)
        )
        log_names = jnp.where(
            state.due == _TARGET, jnp.where(region, log_target, -jnp.inf), log_names
        )
        return jnp.concatenate(
            [
                jnp.where(state.due == _VALUE, log_values, -jnp.inf),
                jnp.where(state.due <= _NAME, log_names, -jnp.inf),
                jnp.where(state.due == _END, jnp.zeros(1, stop.dtype), -jnp.inf),
            ]
        )

    def _stops(self) -> Float[np.ndarray, "written left"]:
        """The chance that no more nodes are kept, given that at least those written are."""
        from scipy import stats

        written, left = np.indices((len(self.parents) + 1,) * 2)
        kept = written + left, 1 - self.dropout
        with np.errstate(invalid="ignore"):
            stops = np.exp(
                stats.binom.logpmf(written, *kept) - stats.binom.logsf(written - 1, *kept)
            )
        return np.where(left == 0, 1.0, np.nan_to_num(stops, nan=1.0).clip(0, 1))
