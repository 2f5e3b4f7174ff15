"""Reading batches of texts under several grammars, and going on from a prefix."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import in_pieces
from ..._numerics.fast_log import fast_log
from ..._numerics.logspace import float_dtype, log_normalize
from ..._numerics.sparse import LINEAR, LOGS
from ..._numerics.sums import over_time
from ..._numerics.underflow import is_wide, least_safe_log
from ..._text.tokens import PAD
from ...extend import (
    AbstractRowsSolver,
    Categorical,
    Execution,
    Request,
    RunningSum,
    Solution,
    Solver,
    trusted,
)
from . import chart
from .chart import Predicted
from .plan import ChartPlan
from .tables import Tables

_ROW = 2**11
"""A CPU's cache holds the terms of about so many tokens, over all the lanes of a piece."""


class Parser(NamedTuple):
    """The last axis lists lanes. In a family's state it is the first, and lists tasks."""

    chart: Array
    """The last columns."""
    predicted: Predicted
    length: Array


def in_lanes(
    read: Callable[..., Any], plan: ChartPlan, execution: Execution, tables: Tables, *texts: Any
) -> Any:
    """`read(tables, *texts)` for every text and task, on a few lanes at a time.

    The first of `texts` is tokens `[batch, time]`, and the others are `[batch, task, ...]`, as the
    results are.
    """
    (batch, time), tasks = texts[0].shape, len(tables.rules)
    lanes = execution.room // 2 // plan.held(time + plan.reach)
    if not execution.avoids_loops:
        lanes = min(lanes, max(_ROW // time, 2**14 // plan.cost))

    def piece(ids: Int[Array, " lane"]) -> Any:
        text, task = jnp.divmod(ids, tasks)
        own = jax.tree.map(lambda x: x[task], tables)
        rest = jax.tree.map(lambda x: x[text, task], texts[1:])
        return lanes_first(read(*lanes_last((own, texts[0][text], *rest))))

    # A gradient makes each piece's chart again, or it would keep the charts of all the pieces.
    found = in_pieces(jax.checkpoint(piece), batch * tasks, 2 ** (max(lanes, 1).bit_length() - 1))
    return jax.tree.map(lambda x: x.reshape(batch, tasks, *x.shape[1:]), found)


@dataclass(frozen=True, kw_only=True)
class Parsing(AbstractRowsSolver):
    plan: ChartPlan
    tables: Callable[[], Tables]
    in_logs: bool = False
    is_short: ClassVar[bool] = True

    def solve(self, request: Request) -> Solution:
        if request.want != "states":
            return super().solve(request)
        plan, steps = self.plan, request.steps

        def read(tables: Tables, tokens: Array, start: Parser | None) -> tuple[Parser, Array]:
            end, rows = read_on(plan, tables, start, tokens)
            return end, rows[:-1]

        end, rows = in_lanes(read, plan, self.execution, self.tables(), steps.y, request.start)
        terms = Categorical(log_normalize(rows.swapaxes(1, 2))).log_prob(steps.y[..., None])
        return Solution(over_time(RunningSum.of(terms).where(steps.mask[..., None])), end)

    def rows(self, request: Request) -> Solution:
        plan, time = self.plan, request.steps.y.shape[1]
        tokens = request.steps.y[:, : max(min(time - 1, plan.room), 1)]

        # A text and a span lose about the size of the vocabulary at each token. Where that would
        # leave the range, linear space is not worth trying.
        lowest = -(tokens.shape[1] + plan.reach) * math.log(max(self.process.vocab_size - 1, 1))
        in_logs = (
            self.in_logs or not is_wide(float_dtype()) or lowest < least_safe_log(float_dtype())
        )

        def read(tables: Tables, tokens: Array) -> tuple[Array, Array | None]:
            if in_logs:
                return read_on(plan, tables, None, tokens)[1], None
            return _read_linearly(plan, tables, tokens)

        rows, ok = in_lanes(read, plan, self.execution, self.tables(), tokens)
        rows = rows[:, :, : min(time, self.process.max_length)]
        ok = None if ok is None else ok.all(1)
        counts = self.execution.counting and request.want == "scores"
        widths = (0, 0), (0, time - rows.shape[2]), (0, 0), (0, 0)
        rows = (rows if counts else log_normalize(rows)).swapaxes(1, 2)
        law = Categorical(jnp.pad(rows, widths, constant_values=-jnp.inf))
        if not counts:
            return Solution(law=law, ok=ok)
        # Before it is normalised, a token's weight is that of its whole sentence so far. So the
        # last of each sentence is a sum over parses of products of rules, whose gradient counts.
        ids = request.steps.y
        weights, after = law.log_prob(ids[..., None]), jnp.roll(ids, -1, 1).at[:, -1].set(PAD)
        last = ((ids == self.process.end) | (after == PAD))[..., None] | (weights == -jnp.inf)
        return Solution(log_probs=RunningSum.of(jnp.where(last, weights, 0.0)), ok=ok)

    def fallback(self) -> Solver:
        return dataclasses.replace(self, in_logs=True)

    def memory(self, want: Any, length: int) -> int:
        """The charts are not counted, because `in_lanes` keeps them within the budget."""
        return 4 * length * self.process.vocab_size + (want == "states") * 3 * self.state_size

    def operations(self, want: Any) -> int:
        return 4 * self.process.num_tasks * self.plan.cost


def read_on(
    plan: ChartPlan, tables: Tables, start: Parser | None, tokens: Int[Array, "time lane"]
) -> tuple[Parser, Float[Array, "time+1 vocab lane"]]:
    """The parser after these tokens, and the weights of the next token before and after each."""
    filled = chart.inside(plan, tables, start and start.chart, tokens)
    first = start.predicted if start else chart.opening(plan, tables)
    predicted, rows, _ = chart.predict(plan, tables, first, filled[:, -len(tokens) :], tokens)
    if start is None:
        filled = jnp.pad(filled, ((0, 0), (plan.reach, 0), (0, 0)), constant_values=-jnp.inf)
    length = jnp.sum(tokens != PAD, axis=0, dtype=jnp.int32)
    last = jax.vmap(lambda x, at: lax.dynamic_slice_in_dim(x, at, plan.reach, 1), (2, 0), 2)
    return Parser(last(filled, length), predicted, length + (start.length if start else 0)), rows


def _read_linearly(
    plan: ChartPlan, log_tables: Tables, tokens: Int[Array, "time lane"]
) -> tuple[Float[Array, "time+1 vocab lane"], Bool[Array, " lane"]]:
    """The same rows with no exponentials, which is faster, and whether they can be trusted."""
    tables = jax.tree.map(jnp.exp, log_tables)
    filled = chart.inside(plan, tables, None, tokens, LINEAR)
    first = chart.opening(plan, tables, LINEAR)
    _, rows, heads = chart.predict(plan, tables, first, filled, tokens, LINEAR)
    # Every term is a span, a span or a head, a rule, and at most three steps of a closure. If the
    # least of each that was kept make no underflow, then none was lost.
    spans = jnp.log(chart.least(filled, LINEAR))
    heads = jnp.log(jnp.minimum(heads, chart.least(first.heads, LINEAR)))
    rules, _, unary, corners = (chart.least(x, LOGS) for x in log_tables)
    log_least = spans + rules + jnp.minimum(spans + 3 * unary, heads + 3 * corners)
    return fast_log(rows), trusted(0.0, log_least) & jnp.isfinite(rows).all(axis=(0, 1))


def lanes_last(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def lanes_first(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)
