"""Three ways to score a batch of sequences under every hidden Markov model of a family."""

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_all
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import in_blocks, take
from .._numerics.logspace import least_finite
from .._numerics.loops import on_chosen
from .._numerics.sums import RunningSum
from .._text.tokens import PAD
from .forward import Filter, Scores, Space, tokens_per_block

MAX_OPERATOR_ELEMENTS = 2**24
"""The largest table of matrices that a kernel prepares."""

_PROBE_TOKENS = 32
_LANES_PER_CHUNK = 128


def by_matmul(
    log_initial: Float[Array, "task state"],
    log_transitions: Float[Array, "task state state"],
    log_emissions: Float[Array, "task state vocab"],
    space: Space,
    tokens: Int[Array, "batch time"],
) -> Scores:
    """For many states: each step is one matmul over the whole batch. O(state^2) a token."""
    size = min(tokens_per_block(log_initial.dtype), tokens.shape[1])
    log_by_token = log_emissions.swapaxes(1, 2)
    log_start = log_initial[:, None] + log_by_token[:, jnp.maximum(tokens[:, 0], 0)]
    blocks = in_blocks(tokens.T[1:], size, PAD)
    log_least = size * (least_finite(log_transitions) + least_finite(log_emissions))

    transitions, by_token = space.encode(log_transitions), space.encode(log_by_token)

    def step(vectors: Float[Array, "task batch state"], token: Int[Array, " batch"]) -> Array:
        emitted = take(by_token, slice(None), jnp.maximum(token, 0))
        moved = space.times(space.matmul(vectors, transitions), emitted)
        return jnp.where(token[None, :, None] == PAD, vectors, moved)

    start = Filter.start(space, log_start, 2)
    end = start.run(space, step, blocks, PAD, log_least, 2)
    return _by_text(end.finish(space, 2), tokens)


def by_words(
    log_initial: Float[Array, "task state"],
    log_edges: Float[Array, "task vocab state state"],
    space: Space,
    tokens: Int[Array, "batch time"],
) -> Scores:
    """For few states: each step applies the matrix of a word of 1, 2 or 4 tokens, made once.

    Tasks are the last axis, so the arithmetic is vectorised over them and not over the states.
    """
    num_tasks, vocab_size, states, _ = log_edges.shape
    batch, time = tokens.shape
    letters = vocab_size + 1  # Padding is one more letter, whose matrix is the identity.
    word = next(
        length
        for length in (4, 2, 1)
        if length == 1
        or (
            letters**length * states * length <= tokens.size
            and letters**length * states**3 * num_tasks <= MAX_OPERATOR_ELEMENTS
        )
    )
    size = min(tokens_per_block(log_initial.dtype) // word, -(-time // word))
    spelt = in_blocks(jnp.where(tokens == PAD, vocab_size, tokens).T, word, vocab_size)
    words = sum((spelt[:, i] * letters ** (word - 1 - i) for i in range(word - 1)), spelt[:, -1])
    blocks = in_blocks(words, size, letters**word - 1)
    log_start = jnp.broadcast_to(log_initial.T, (batch, states, num_tasks))
    log_least = size * word * least_finite(log_edges)

    edges = space.encode(log_edges).transpose(1, 2, 3, 0)
    identity = space.identity(states, edges.dtype)[None, :, :, None]
    matrices = jnp.concatenate([edges, jnp.broadcast_to(identity, (1, *edges.shape[1:]))])
    for _ in range(word.bit_length() - 1):
        matrices = space.total(
            space.times(matrices[:, None, :, i, None], matrices[None, :, None, i])
            for i in range(states)
        ).reshape(-1, states, states, num_tasks)

    def step(vectors: Float[Array, "batch state task"], words: Int[Array, " batch"]) -> Array:
        rows = words[:, None] * states + jnp.arange(states, dtype=jnp.int32)[None]
        return space.apply(matrices.reshape(-1, states, num_tasks), vectors, rows)

    start = Filter.start(space, log_start, 1)
    return start.run(space, step, blocks, letters**word - 1, log_least, 1).finish(space, 1)


def by_emitters(
    log_initial: Float[Array, "task state"],
    log_transitions: Float[Array, "task state state"],
    log_emissions: Float[Array, "task state vocab"],
    width: int,
    space: Space,
    tokens: Int[Array, "batch time"],
) -> Scores:
    """For sparse emissions: follow only the `width` states that can emit the current token.

    The columns of the transition matrix for each token are packed once. O(width^2) a token.
    A lane is one sequence under one task. Sparse models rule most lanes out within a few tokens,
    so the survivors are then packed together and the rest are skipped.
    """
    num_tasks, states, vocab_size = log_emissions.shape
    batch, time = tokens.shape
    size = min(tokens_per_block(log_initial.dtype), max(time - 1, 1))
    log_by_token = log_emissions.swapaxes(1, 2)
    emits = log_by_token > -jnp.inf
    emitters = lax.top_k(emits.astype(jnp.float32), width)[1]  # [task, vocab, width]
    log_emitted = jnp.take_along_axis(log_by_token, emitters, axis=2)
    log_first = jax.vmap(take)(log_initial, emitters) + log_emitted
    log_start = log_first[:, jnp.maximum(tokens[:, 0], 0)].reshape(-1, width)
    log_least = size * (least_finite(log_transitions) + least_finite(log_emissions))

    blocks = in_blocks(jnp.stack([tokens.T[:-1], tokens.T[1:]], axis=1), size, PAD)
    lanes = jnp.arange(num_tasks * batch, dtype=jnp.int32)
    # Row [task, state, token] of the table below leads from a state to that token's emitters.
    tasks = jnp.arange(num_tasks, dtype=jnp.int32)[:, None, None]
    first_rows = ((tasks * states + emitters) * vocab_size).reshape(-1, width)

    moves = jax.vmap(lambda table, columns: take(table, slice(None), columns))(
        space.encode(log_transitions), emitters
    )
    table = space.times(moves, space.encode(log_emitted)[:, None]).reshape(-1, width)
    resting = len(table) + jnp.arange(width, dtype=jnp.int32)[None]  # The rows for padding.
    table = jnp.concatenate([table, space.identity(width, table.dtype)])

    def run(now: Filter, lanes: Int[Array, " lane"], blocks: Array) -> Filter:
        task, sequence = jnp.divmod(lanes, batch)

        def step(vectors: Float[Array, "lane width"], pair: Int[Array, "2 batch"]) -> Array:
            previous, current = take(pair[0], sequence), take(pair[1], sequence)
            rows = take(first_rows, task * vocab_size + jnp.maximum(previous, 0))
            rows = jnp.where(current[:, None] == PAD, resting, rows + current[:, None])
            return space.apply(table, vectors, rows)

        return now.run(space, step, blocks, PAD, log_least, 1)

    now = Filter.start(space, log_start, 1)
    if time < 4 * _PROBE_TOKENS or len(lanes) <= _LANES_PER_CHUNK:
        return _by_text(run(now, lanes, blocks).finish(space, 1), tokens)
    probe = _PROBE_TOKENS // size
    now = run(now, lanes, blocks[:probe])
    alive = now.finish(space, 1)[0].total > -jnp.inf
    now = on_chosen(lambda now, some: run(now, some, blocks[probe:]), now, alive, _LANES_PER_CHUNK)
    return _by_text(now.finish(space, 1), tokens)


def by_emitters_if_sparse(
    log_initial: Float[Array, "task state"],
    log_transitions: Float[Array, "task state state"],
    log_emissions: Float[Array, "task state vocab"],
    width: int,
    space: Space,
    tokens: Int[Array, "batch time"],
) -> Scores:
    """`width` is measured at construction, and `eqx.tree_at` may since have put in denser tables.

    They go to the dense kernel in log space, which spares every sparse model compiling it twice.
    """
    tables = log_initial, log_transitions, log_emissions
    sparse = jnp.max(jnp.sum(log_emissions > -jnp.inf, axis=1)) <= width
    if not space.is_log:
        sums, safe = by_emitters(*tables, width, space, tokens)
        return sums, safe & sparse
    return lax.cond(
        unvmap_all(sparse),
        lambda: by_emitters(*tables, width, space, tokens),
        lambda: by_matmul(*tables, space, tokens),
    )


def _by_text(lanes: tuple[RunningSum, Array], tokens: Int[Array, "batch time"]) -> Scores:
    """From lanes by task and then text, which began with each text's first token."""
    sums, safe = jax.tree.map(lambda leaf: leaf.reshape(-1, len(tokens)).T, lanes)
    return jax.tree.map(lambda leaf: jnp.where(tokens[:, :1] == PAD, 0.0, leaf), sums), safe
