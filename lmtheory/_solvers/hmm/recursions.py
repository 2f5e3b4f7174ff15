"""Three ways to carry a batch of texts' filtered laws past a token, under every task of a family.

Each keeps its vectors in the layout that suits it. A lane is one text under one task.
"""

import abc
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._interface.steps import Texts
from ..._numerics.arrays import in_blocks, take
from ..._numerics.logspace import HIGHEST
from ..._numerics.loops import on_chosen
from ..._numerics.underflow import least_finite
from ..._text.tokens import PAD, lengths
from .forms import EdgesEmit, Form, StatesEmit
from .forward import Filter, Space, Watch, tokens_per_block

MAX_OPERATOR_ELEMENTS = 2**24
"""The largest table of matrices that a recursion prepares."""

_PROBE_TOKENS = 32
_LANES_PER_CHUNK = 128


class Recursion(abc.ABC):
    """The forward algorithm for one batch. Where states emit, it starts after the first token."""

    axis: int
    """The axis of the states in a vector."""

    def __init__(self, form: Form, space: Space, tokens: Texts) -> None:
        self.form, self.space, self.tokens = form, space, tokens
        self.num_tasks, self.states = form.log_initial.shape
        time = tokens.shape[1]
        self.block = -(-time // -(-time // tokens_per_block(form.log_initial.dtype)))
        self.moves = tokens.at[:, 0].set(PAD) if isinstance(form, StatesEmit) else tokens
        """The tokens that the steps read."""
        tables = form[1:3] if isinstance(form, StatesEmit) else [form.log_edges]
        self.log_least = jnp.stack([least_finite(table) for table in tables]).sum()
        """No live path loses more than this with one token."""

    def start(self, log_start: Float[Array, "#batch task state"]) -> Filter:
        if isinstance(self.form, StatesEmit):
            first = jnp.maximum(self.tokens[:, 0], 0)
            log_start = log_start + take(self.form.log_emissions.transpose(2, 0, 1), first)
        shape = len(self.tokens), self.num_tasks, self.states
        return Filter.start(
            self.space, self._arrange(jnp.broadcast_to(log_start, shape)), self.axis
        )

    def run(self, start: Filter, watch: Watch | None = None) -> tuple[Filter, Any]:
        """`watch` sees the vectors before each token, and the last real token before that."""
        blocks, log_least = self._blocks(), self.block * self.log_least
        return start.run(self.space, self._step, blocks, PAD, log_least, self.axis, watch)

    @property
    def suits(self) -> Bool[Array, ""] | bool:
        """Whether the tables are what this algorithm took them for."""
        return True

    @abc.abstractmethod
    def by_text(self, lanes: Array) -> Array:
        """From `[..., *lane]` to `[..., batch, task]`."""

    @abc.abstractmethod
    def by_state(self, vectors: Array, last: Any) -> Array:
        """From `[*time, *vector]` to `[*time, batch, task, state]`, after the `last` tokens."""

    def mix(
        self,
        laws: Float[Array, "task state vocab"],
        weights: Float[Array, "batch task"],
        vectors: Array,
    ) -> Float[Array, "batch vocab"]:
        """Each token's mass, given each state's law of the next token."""
        joint = (weights[..., None] * self.by_state(vectors, None)).reshape(len(weights), -1)
        return jnp.matmul(joint, laws.reshape(-1, laws.shape[-1]), precision=HIGHEST)

    @abc.abstractmethod
    def _arrange(self, log_vectors: Float[Array, "batch task state"]) -> Array: ...

    @abc.abstractmethod
    def _step(self, vectors: Array, pair: Int[Array, "2 batch"]) -> Array: ...

    def _blocks(self) -> Int[Array, "block symbol 2 batch"]:
        """For each step, the last real token and the one that comes."""
        places = jnp.arange(self.tokens.shape[1], dtype=jnp.int32)[None]
        before = jnp.maximum(jnp.minimum(places, lengths(self.tokens)[:, None]) - 1, 0)
        last = jnp.take_along_axis(self.tokens, before, axis=1, mode="promise_in_bounds")
        return in_blocks(jnp.stack([last.T, self.moves.T], axis=1), self.block, PAD)


class ByMatmul(Recursion):
    """For many states: each step is one matmul over the whole batch. O(state^2) a token."""

    axis = 2

    def __init__(self, form: StatesEmit, space: Space, tokens: Texts) -> None:
        super().__init__(form, space, tokens)
        self.transitions = space.encode(form.log_transitions)
        self.by_token = space.encode(form.log_emissions.swapaxes(1, 2))

    def by_text(self, lanes: Array) -> Array:
        return lanes.swapaxes(-1, -2)

    def by_state(self, vectors: Array, last: Any) -> Array:
        return vectors.swapaxes(-2, -3)

    def _arrange(self, log_vectors: Array) -> Float[Array, "task batch state"]:
        return log_vectors.swapaxes(0, 1)

    def _step(self, vectors: Array, pair: Int[Array, "2 batch"]) -> Array:
        emitted = take(self.by_token, slice(None), jnp.maximum(pair[1], 0))
        moved = self.space.times(self.space.matmul(vectors, self.transitions), emitted)
        return jnp.where(pair[1][None, :, None] == PAD, vectors, moved)


class ByWords(Recursion):
    """For few states: each step applies the matrix of a word of 1, 2 or 4 tokens, made once.

    Tasks are the last axis, so the arithmetic is vectorised over them and not over the states.
    """

    axis = 1

    def __init__(self, form: Form, space: Space, tokens: Texts) -> None:
        super().__init__(form, space, tokens)
        if isinstance(form, EdgesEmit):
            edges = space.encode(form.log_edges)
        else:  # A product rounds less than the sum of two logs does.
            moves, emissions = map(space.encode, (form.log_transitions, form.log_emissions))
            edges = space.times(moves[:, None], emissions.swapaxes(1, 2)[:, :, None])
        edges = edges.transpose(1, 2, 3, 0)
        identity = space.identity(self.states, edges.dtype)[None, :, :, None]
        self.matrices = jnp.concatenate([jnp.broadcast_to(identity, edges[:1].shape), edges])
        """Padding is one more letter, the first, whose matrix is the identity."""

    def run(self, start: Filter, watch: Watch | None = None) -> tuple[Filter, Any]:
        if watch is not None:
            return super().run(start, watch)
        space, states, matrices = self.space, self.states, self.matrices
        letters = len(matrices)
        # Longer words mean fewer steps, for as long as their matrices cost less than the steps.
        word = next(
            length
            for length in (4, 2, 1)
            if length == 1
            or (
                letters**length * states * length <= self.tokens.size
                and letters**length * states**3 * self.num_tasks <= MAX_OPERATOR_ELEMENTS
            )
        )
        for _ in range(word.bit_length() - 1):
            matrices = space.total(
                space.times(matrices[:, None, :, i, None], matrices[None, :, None, i])
                for i in range(states)
            ).reshape(-1, states, states, self.num_tasks)
        size, spelt = -(-self.block // word), in_blocks(self.moves.T + 1, word, 0)
        words = sum(
            (spelt[:, i] * letters ** (word - 1 - i) for i in range(word - 1)), spelt[:, -1]
        )
        step, log_least = partial(self._apply, matrices), size * word * self.log_least
        return start.run(space, step, in_blocks(words, size, 0), 0, log_least, self.axis)

    def by_text(self, lanes: Array) -> Array:
        return lanes

    def by_state(self, vectors: Array, last: Any) -> Array:
        return vectors.swapaxes(-1, -2)

    def mix(self, laws: Array, weights: Array, vectors: Array) -> Array:
        joint = (weights[:, None] * vectors).reshape(len(weights), -1)
        return jnp.matmul(joint, laws.swapaxes(0, 1).reshape(-1, laws.shape[-1]), precision=HIGHEST)

    def _arrange(self, log_vectors: Array) -> Float[Array, "batch state task"]:
        return log_vectors.swapaxes(1, 2)

    def _step(self, vectors: Array, pair: Int[Array, "2 batch"]) -> Array:
        return self._apply(self.matrices, vectors, pair[1] + 1)

    def _apply(self, matrices: Array, vectors: Array, words: Int[Array, " batch"]) -> Array:
        rows = words[:, None] * self.states + jnp.arange(self.states, dtype=jnp.int32)[None]
        return self.space.apply(matrices.reshape(-1, self.states, self.num_tasks), vectors, rows)


class ByEmitters(Recursion):
    """For sparse emissions: follow only the `width` states that can emit the last token.

    The columns of the transition matrix for each token are packed once. O(width^2) a token.
    Sparse models rule most lanes out within a few tokens, so in scoring the survivors are then
    packed together and the rest are skipped.
    """

    axis = 1

    def __init__(self, form: StatesEmit, space: Space, tokens: Texts) -> None:
        super().__init__(form, space, tokens)
        self.width, self.vocab_size = form.width or 0, form.log_emissions.shape[2]
        log_by_token = form.log_emissions.swapaxes(1, 2)
        self.emits = log_by_token > -jnp.inf
        # A token with fewer emitters fills up with states that cannot emit it, at weight zero.
        self.emitters = lax.top_k(self.emits.astype(jnp.float32), self.width)[1]
        emitted = space.encode(jnp.take_along_axis(log_by_token, self.emitters, axis=2))
        moves = jax.vmap(lambda table, columns: take(table, slice(None), columns))(
            space.encode(form.log_transitions), self.emitters
        )
        table = space.times(moves, emitted[:, None]).reshape(-1, self.width)
        self.table = jnp.concatenate([table, space.identity(self.width, table.dtype)])
        """Row [task, state, token] leads to that token's emitters. The last are for padding."""
        self.lanes = jnp.arange(len(tokens) * self.num_tasks, dtype=jnp.int32)

    def run(self, start: Filter, watch: Watch | None = None) -> tuple[Filter, Any]:
        short = self.tokens.shape[1] < 4 * _PROBE_TOKENS or len(self.lanes) <= _LANES_PER_CHUNK
        if watch is not None or short:
            return super().run(start, watch)
        blocks, probe = self._blocks(), _PROBE_TOKENS // self.block

        def some(blocks: Array, now: Filter, lanes: Int[Array, " lane"]) -> Filter:
            step, log_least = partial(self._step, lanes=lanes), self.block * self.log_least
            return now.run(self.space, step, blocks, PAD, log_least, self.axis)[0]

        now = some(blocks[:probe], start, self.lanes)
        alive = now.finish(self.space, self.axis)[0].total > -jnp.inf
        return on_chosen(partial(some, blocks[probe:]), now, alive, _LANES_PER_CHUNK), None

    @property
    def suits(self) -> Bool[Array, ""]:
        return jnp.max(jnp.sum(self.emits, axis=2)) <= self.width

    def by_text(self, lanes: Array) -> Array:
        return lanes.reshape(*lanes.shape[:-1], -1, self.num_tasks)

    def by_state(self, vectors: Array, last: Any) -> Array:
        ranks = jnp.minimum(jnp.cumsum(self.emits, axis=2, dtype=jnp.int32), self.width) - 1
        slots = take(jnp.where(self.emits, ranks, -1).swapaxes(0, 1), jnp.maximum(last, 0))
        vectors = vectors.reshape(*slots.shape[:-1], self.width)
        found = jnp.take_along_axis(vectors, jnp.maximum(slots, 0), -1, mode="promise_in_bounds")
        return jnp.where(slots < 0, -jnp.inf if self.space.is_log else 0.0, found)

    def masses(
        self,
        laws: Float[Array, "task state vocab"],
        log_weights: Float[Array, "batch task"],
        vectors: Float[Array, "time lane width"],
        last: Int[Array, "time batch"],
    ) -> tuple[Float[Array, "time batch vocab"], Float[Array, "time batch vocab"]]:
        """Each token's mass, in units of the heaviest task that allows it, and the logs of those.

        Sparse tasks allow different tokens, so one of weight 1e-400 may be all that a token has.
        Each text's tasks are taken by falling weight, for as long as some text has a live one.
        """
        time, batch = last.shape
        table, texts = laws.reshape(-1, self.vocab_size), jnp.arange(batch, dtype=jnp.int32)

        def add(so_far: tuple[Array, Array], lanes: Int[Array, " batch"]) -> tuple[Array, Array]:
            rows = jax.vmap(self._states, (None, 0))(lanes, last).reshape(-1, self.width)
            own = take(vectors, slice(None), lanes).reshape(-1, self.width)
            each = self.space.apply(table, own, rows).reshape(time, batch, -1)
            logs = jnp.where(each > 0, take(log_weights.ravel(), lanes)[None, :, None], -jnp.inf)
            log_units = jnp.maximum(so_far[1], lax.stop_gradient(logs))
            shares = jnp.exp(logs - jnp.where(jnp.isneginf(log_units), 0.0, log_units))
            return so_far[0] + each * shares, log_units

        def rank(so_far: tuple[Array, Array], tasks: Int[Array, " batch"]) -> tuple[Any, None]:
            lanes = texts * self.num_tasks + tasks
            live = unvmap_any(jnp.any(take(log_weights.ravel(), lanes) > -jnp.inf))
            return lax.cond(live, add, lambda x, _: x, so_far, lanes), None

        order = lax.top_k(lax.stop_gradient(log_weights), self.num_tasks)[1]
        nothing = jnp.zeros((time, batch, self.vocab_size), laws.dtype)
        return lax.scan(
            jax.checkpoint(rank, prevent_cse=False), (nothing, nothing - jnp.inf), order.T
        )[0]

    def _arrange(self, log_vectors: Array) -> Float[Array, "lane width"]:
        return take(log_vectors.reshape(len(self.lanes), -1), self.lanes[:, None], self._first)

    @property
    def _first(self) -> Int[Array, "lane width"]:
        return self._states(self.lanes, self.tokens[:, 0]) % self.states

    def _states(self, lanes: Array, last: Int[Array, " batch"]) -> Int[Array, "lane width"]:
        """Where each lane's live states are in `[task, state]`."""
        text, task = jnp.divmod(lanes, self.num_tasks)
        cells = task * self.vocab_size + jnp.maximum(take(last, text), 0)
        return task[:, None] * self.states + take(self.emitters.reshape(-1, self.width), cells)

    def _step(self, vectors: Array, pair: Int[Array, "2 batch"], lanes: Any = None) -> Array:
        lanes = self.lanes if lanes is None else lanes
        token = take(pair[1], lanes // self.num_tasks)[:, None]
        resting = len(self.table) - self.width + jnp.arange(self.width, dtype=jnp.int32)[None]
        rows = self._states(lanes, pair[0]) * self.vocab_size + token
        return self.space.apply(self.table, vectors, jnp.where(token == PAD, resting, rows))
