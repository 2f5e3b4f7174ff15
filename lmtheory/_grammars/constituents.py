"""What the reader of a grammar believes about the tree so far."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import check_size
from .._arguments.parameters import lawful
from .._execution.compiling import compiled
from .._execution.options import Execution
from .._language.language import Language
from .._reader.errors import no_marking
from .._tasks.grammar import chart
from .._tasks.grammar.family import GrammarTasks, rules_of
from .._tasks.grammar.plan import planned
from .._tasks.grammar.solver import in_lanes
from .._tasks.grammar.tables import Tables, corner_weights, tables_of
from .._text.batch import Batch
from .._text.tokens import repeat_last_row
from .._text.vocabulary import Text
from .parsing import whole_plan
from .trees import grammars_of

_AT_ONCE = 32
"""The symbols that share a pass over the text."""


def open_constituents(language: Language, tokens: Text) -> Float[Array, "*batch time+1 symbol"]:
    r"""Which constituents the reader believes it is inside, after each token. These suit a probe.

    Args:
        language: A language of grammars.
        tokens: Texts, in any form that `Language.encode` takes.

    Returns:
        Row t has, for each of `language.tasks.symbols`, the expected number of its constituents
        that hold token t, given the first t tokens, counting from 1. For a symbol that cannot hold
        itself, that is a probability. Row 0 and the row after the end token are 0.

    Example:
        ```python
        language = lt.grammar("S -> A | B \n A -> 'x' 'a' \n B -> 'x' 'b'", max_length=8)
        print(lt.open_constituents(language, "x a").round(2).tolist())
        # [[0.0, 0.0, 0.0], [1.0, 0.5, 0.5], [1.0, 1.0, 0.0]]
        ```
    """
    tasks, ids = grammars_of(language), language.encode(tokens)
    shape = *ids.shape[:-1], ids.shape[-1] + 1, tasks.num_tasks, len(tasks.symbols)
    check_size(shape, "The constituents", "Pass fewer texts at a time.")
    room, batch = whole_plan(tasks, ids.shape[-1]).room, Batch(ids)
    with no_marking():
        posterior = language.posterior_trajectory(ids).probs[..., None]
    counts = batch.per_position(_counts(tasks, room, language.execution, batch.tokens))
    return jnp.sum(posterior * counts, axis=-2)


@compiled
def _counts(
    tasks: GrammarTasks, room: int, execution: Execution, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch time+1 task symbol"]:
    """The symbols above a token are those that were predicted on the way to it.

    So if each prediction from a symbol is given a factor e^x, the derivative in x of the token's
    log-weight counts them. The finished constituents, which are in the chart, get no such factor.
    """
    plan = planned(rules_of(tasks), room, opened=False)

    def read(tables: Tables, tokens: Array) -> Array:
        columns = chart.inside(plan, tables, None, tokens)

        def log_weights(rules: Array) -> Array:
            edges = jax.vmap(lambda *x: corner_weights(plan, *x), 1)(rules, tables.empty)
            corners = jax.vmap(plan.corners.weights, out_axes=1)(edges)
            own = tables._replace(rules=rules, corners=corners)
            rows = chart.predict(plan, own, chart.opening(plan, own), columns, tokens)[1]
            return jnp.take_along_axis(rows[:-1], tokens[:, None], axis=1, mode="clip")[:, 0]

        def of_symbol(symbol: Array) -> Array:
            change = (plan.grammar.head == symbol).astype(tables.rules.dtype)
            change = jnp.broadcast_to(change[:, None], tables.rules.shape)
            return jax.jvp(log_weights, (tables.rules,), (change,))[1]

        symbols = jnp.arange(tasks.vocab_size, rules_of(tasks).empty, dtype=jnp.int32)
        parts = -(-len(symbols) // _AT_ONCE)
        # `resize` repeats symbols to fill the last part, and their counts are cut off again.
        even = jnp.resize(symbols, (parts, -(-len(symbols) // parts)))
        return lax.collapse(lax.map(jax.vmap(of_symbol), even), 0, 2)[: len(symbols)]

    tables = jax.vmap(lambda x: tables_of(plan, x))(lawful(tasks).log_probs)
    counts = in_lanes(read, plan, execution, tables, tokens).transpose(0, 3, 1, 2)
    return repeat_last_row(jnp.pad(counts, ((0, 0), (1, 0), (0, 0), (0, 0))), tokens)
