"""The compiled passes over laid-out prompts."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.digits import has_digits, restored, with_digits
from .._arguments.limits import WORKING_ELEMENTS, check_power, check_size, spell
from .._arguments.parameters import lawful
from .._execution.compiling import compiled, is_tracing
from .._numerics.logspace import float_dtype, logaddexp, logsumexp, with_x64
from .._numerics.sums import RunningSum
from .._reader.widening import SHORT, allow_float64, widened
from .._text.batch import Batch, bucket, warn_of_length
from .._text.tokens import pad_to, stack
from ._arrays import digits
from ._layout import Layout
from ._roles import Roles, Tally
from ._solver import AbstractPathSolver

MAX_COMPLETIONS = 2**24
MAX_TERMS = 2**33


def tables(roles: Roles, layouts: Sequence[Layout]) -> Float[Array, "prompt steps task"]:
    """The step table of each layout without holes."""
    tokens, labels = (stack(column) for column in zip(*layouts, strict=True))
    # A long prompt's entries are too large for float32 until a prior has centred them.
    is_long = float_dtype() == np.float32 and tokens.shape[-1] > SHORT
    widens = is_long and not is_tracing(roles, tokens) and allow_float64(roles.families)
    warn_of_length(tokens, lambda: not (widens and has_digits(roles.families)))
    batch, roles, labels = Batch(tokens), lawful(roles), Batch(labels).tokens
    if not widens:
        return batch.per_sequence(_tables(roles, batch.tokens, labels))
    with with_x64(True):
        exact = np.asarray(batch.per_sequence(_wide_tables(restored(roles), batch.tokens, labels)))
    return with_digits(jax.device_put(exact.astype(np.float32)), exact)


@compiled
def _wide_tables(roles: Roles, tokens: Array, labels: Array) -> Float[Array, "batch steps task"]:
    return _tables(widened(roles), tokens, labels)


@compiled
def _tables(
    roles: Roles, tokens: Int[Array, "batch time"], labels: Int[Array, "batch time"]
) -> Float[Array, "batch steps task"]:
    return read_sums(roles, tokens, labels)[0].value


def read_sums(
    roles: Roles, tokens: Int[Array, "batch time"], labels: Int[Array, "batch time"]
) -> tuple[RunningSum, RunningSum | None]:
    """The step tables `[batch, steps, task]` and `Roles.queries`, before they are rounded."""
    roles = roles.sized_for(tokens.shape[1])

    def read(*text: Int[Array, " time"]) -> tuple[RunningSum, RunningSum | None]:
        end = roles.read(roles.start(), *text, copies=len(tokens))
        return roles.table(end), roles.queries(end)

    return jax.vmap(read)(tokens, labels)


def log_evidences(
    roles: Roles, layout: Layout, solver: AbstractPathSolver
) -> Float[Array, " filling"]:
    """The evidence of each way to fill the holes, up to a factor that they share."""
    _count_fillings(roles, layout)
    return _log_evidences(lawful(roles), *_split(layout), solver)


def path_log_likelihoods(
    roles: Roles, layout: Layout, paths: Any, kept: Sequence[int] | np.ndarray = ()
) -> Float[Array, "filling path"]:
    """Each path's likelihood for each way to fill the `kept` holes, the others summed out."""
    work = _count_fillings(roles, layout) * paths.size
    if work > MAX_TERMS:
        raise ValueError(
            f"Summing the hidden steps out of {len(paths):,} paths takes {spell(work)} terms, and "
            f"the limit is {MAX_TERMS:,}. Hide fewer steps, or list fewer paths in a Codebook."
        )
    check_size((len(paths), roles.vocab_size ** len(kept)), "The table", "List fewer paths.", 2**26)
    head, rest, holes = _split(layout)
    # A filling is a number with a digit for each hole, and the kept holes take the lowest digits.
    kept_last = np.argsort(np.isin(np.arange(len(holes)), kept), kind="stable")
    roles = lawful(roles).among(paths)
    return _path_log_likelihoods(roles, head, rest, holes[kept_last], paths, len(kept))


def _count_fillings(roles: Roles, layout: Layout) -> int:
    remedy = "Use fewer or shorter steps."
    if not roles.resets:
        remedy += " Tasks that lt.Delimited resets let each demonstration be summed alone."
    what = "ways to fill in the hidden steps and the response"
    return check_power(roles.vocab_size, len(layout.holes), what, remedy, MAX_COMPLETIONS)


def _split(layout: Layout) -> tuple[Layout, Layout, Int[np.ndarray, " hole"]]:
    """The text before the first hole, which is read once; the rest; and the holes in the rest."""
    first = int(layout.holes.min(initial=len(layout.tokens)))
    # Padded to a bucket, prompts of similar lengths share one compiled program.
    head = Layout(*(np.asarray(pad_to(column[:first], bucket(first))) for column in layout))
    return head, Layout(*(column[first:] for column in layout)), layout.holes - first


def _after_head(roles: Roles, head: Layout, rest: Layout) -> tuple[Roles, Tally]:
    """The roles, with room for the whole text, and their tally at the first hole."""
    roles = roles.sized_for(len(head.tokens) + len(rest.tokens))
    return roles, roles.read(roles.start(), jnp.asarray(head.tokens), jnp.asarray(head.roles))


def _filled(roles: Roles, start: Tally, rest: Layout, holes: Array, index: Array) -> Tally:
    tokens = jnp.asarray(rest.tokens).at[holes].set(digits(index, roles.vocab_size, len(holes)))
    return roles.read(start, tokens, jnp.asarray(rest.roles))


def _batch_size(start: Tally, other: object) -> int:
    size = sum(leaf.size for leaf in jax.tree.leaves((start, eqx.filter(other, eqx.is_array))))
    if start.by_path is not None:
        size += start.by_path.total.size * start.log_query.size
    return max(1, WORKING_ELEMENTS // (4 * size))


@compiled
def _log_evidences(
    roles: Roles, head: Layout, rest: Layout, holes: Any, solver: AbstractPathSolver
) -> Float[Array, " filling"]:
    roles, start = _after_head(roles, head, rest)
    # Dropping the prompt's own evidence keeps the digits of the differences.
    relative, _ = start.table.split()
    start = start._replace(table=RunningSum.of(relative))
    return lax.map(
        lambda index: solver.log_total(
            roles.table(_filled(roles, start, rest, holes, index)).value
        ),
        jnp.arange(roles.vocab_size ** len(holes), dtype=jnp.int32),
        batch_size=16 if solver.enumerates else _batch_size(start, solver),
    )


@compiled
def _path_log_likelihoods(
    roles: Roles, head: Layout, rest: Layout, holes: Any, paths: Array, kept: int
) -> Float[Array, "filling path"]:
    roles, start = _after_head(roles, head, rest)
    summed, outcomes = roles.vocab_size ** (len(holes) - kept), roles.vocab_size**kept
    width = min(summed, _batch_size(start, paths))

    def outcome(index: Int[Array, ""]) -> Float[Array, " path"]:
        def add(log_total: Array, first: Int[Array, ""]) -> tuple[Array, None]:
            hidden = first + jnp.arange(width, dtype=jnp.int32)
            ends = jax.vmap(lambda h: _filled(roles, start, rest, holes, h * outcomes + index))(
                hidden
            )
            scores = jax.vmap(roles.log_likelihoods, (0, None))(ends, paths)
            # The last batch runs past the number of fillings.
            scores = jnp.where(hidden[:, None] < summed, scores, -jnp.inf)
            return logaddexp(log_total, logsumexp(scores, axis=0)), None

        nothing = jnp.full(len(paths), -jnp.inf, start.log_query.dtype)
        # A running total, so that memory does not grow with the number of hidden fillings.
        return lax.scan(add, nothing, jnp.arange(0, summed, width, dtype=jnp.int32))[0]

    size = max(1, _batch_size(start, paths) // width)
    return lax.map(outcome, jnp.arange(outcomes, dtype=jnp.int32), batch_size=size)
