"""Three ways to carry a batch of texts' filtered laws past a token, under every task of a family.

Each keeps its vectors in the layout that suits it. A lane is one text under one task.
"""

import abc
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._interface.steps import Texts
from ..._numerics.arrays import in_blocks, take
from ..._numerics.backend import runs_in_turn
from ..._numerics.fast_log import fast_log
from ..._numerics.logspace import HIGHEST, logaddexp, logsumexp, safe_log
from ..._numerics.loops import on_chosen
from ..._numerics.sums import RunningSum
from ..._numerics.underflow import least_finite
from ..._text.tokens import PAD, lengths
from .forms import EdgesEmit, Form, StatesEmit
from .forward import Filter, Space, Watch, tokens_per_block

MAX_OPERATOR_ELEMENTS = 2**24
"""The largest table of matrices that a recursion prepares."""

_PROBE_TOKENS = 32
_LANES_PER_CHUNK = 128


class Recursion(abc.ABC):
    """The forward algorithm for one batch.

    Where states emit, a vector is by default the filtered law, so it starts after the first token.
    A recursion that `opens` starts before it, and has whatever vectors suit it. Their sums are the
    likelihoods and they give the predictions, but no beliefs and no state to go on from.
    """

    axis: int
    """The axis of the states in a vector."""
    suits: Bool[Array, ""] | bool = True
    """Whether the tables are what this algorithm took them for."""

    def __init__(self, form: Form, space: Space, tokens: Texts, opens: bool = False) -> None:
        self.form, self.space, self.tokens = form, space, tokens
        self.lags = isinstance(form, StatesEmit) and not opens
        """Whether the start holds the first token."""
        self.num_tasks, self.states = form.log_initial.shape
        time = tokens.shape[1]
        # The fewest blocks that are short enough, made equal so that little of the last is padding.
        self.block = -(-time // -(-time // tokens_per_block(form.log_initial.dtype)))
        self.moves = tokens.at[:, 0].set(PAD) if self.lags else tokens
        """The tokens that the steps read."""
        # One token takes a move and an emission, or else one edge.
        tables = form[1:3] if isinstance(form, StatesEmit) else [form.log_edges]
        self.log_least: Any = sum(map(least_finite, tables[1:]), least_finite(tables[0]))
        """No live path loses more than this with one token."""

    def start(self, log_start: Float[Array, "#batch task state"]) -> Filter:
        if isinstance(self.form, StatesEmit) and self.lags:
            first = jnp.maximum(self.tokens[:, 0], 0)
            log_start = log_start + take(self.form.log_emissions.transpose(2, 0, 1), first)
        elif isinstance(self.form, StatesEmit) and self.form.restarts:
            log_start = log_start - math.log(2)  # The restart weighs as much as all other states.
        shape = len(self.tokens), self.num_tasks, self.states
        return Filter.start(
            self.space, self._arrange(jnp.broadcast_to(log_start, shape)), self.axis
        )

    def laws(self) -> Float[Array, "task state vocab"]:
        """For each entry of a vector, the law of the next token. The recursion must not lag."""
        if isinstance(self.form, EdgesEmit):
            return jnp.sum(jnp.exp(self.form.log_edges), axis=3).swapaxes(1, 2)
        return jnp.exp(self.form.log_emissions)

    def run(self, start: Filter, watch: Watch | None = None) -> tuple[Filter, Any]:
        """`watch` sees the vectors before each token, and the last real token before that."""
        blocks, log_least = self._blocks(), self.block * self.log_least
        return start.run(self.space, self._step, blocks, PAD, log_least, self.axis, watch)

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
        return in_blocks(jnp.stack([self._last().T, self.moves.T], axis=1), self.block, PAD)

    def _last(self) -> Texts:
        """Any tokens will do for a recursion that does not read the last one."""
        return self.moves


class ByMatmul(Recursion):
    """For many states: each step is one matmul over the whole batch. O(state^2) a token.

    If it opens, a vector is the law of the state that will emit next. That is a sum over all
    states, so it passes the guard even where single emissions have underflowed.
    """

    axis = 2

    def __init__(self, form: StatesEmit, space: Space, tokens: Texts, opens: bool = False) -> None:
        super().__init__(form, space, tokens, opens)
        self.transitions = space.encode(form.log_transitions)
        self.by_token = space.encode(form.log_emissions.swapaxes(1, 2))

    def by_text(self, lanes: Array) -> Array:
        return lanes.swapaxes(-1, -2)

    def by_state(self, vectors: Array, last: Any) -> Array:
        return vectors.swapaxes(-2, -3)

    def _arrange(self, log_vectors: Array) -> Float[Array, "task batch state"]:
        return log_vectors.swapaxes(0, 1)

    def _step(self, vectors: Array, pair: Int[Array, "2 batch"]) -> Array:
        firsts = np.arange(self.num_tasks, dtype=np.int32)[:, None] * self.by_token.shape[1]
        # Whole rows of a flat table are gathered in the order in which they are used.
        emitted = take(lax.collapse(self.by_token, 0, 2), firsts + jnp.maximum(pair[1], 0)[None])
        if self.lags:
            moved = self.space.times(self.space.matmul(vectors, self.transitions), emitted)
        else:
            moved = self.space.matmul(self.space.times(vectors, emitted), self.transitions)
        return jnp.where(pair[1][None, :, None] == PAD, vectors, moved)


class ByWords(Recursion):
    """For few states: each step applies the matrix of a word of 1, 2 or 4 tokens, made once.

    Tasks are the last axis, so the arithmetic is vectorised over them and not over the states.
    """

    axis = 1

    def __init__(self, form: Form, space: Space, tokens: Texts, opens: bool = False) -> None:
        super().__init__(form, space, tokens, opens)
        if isinstance(form, EdgesEmit):
            edges = space.encode(form.log_edges)
        else:  # A product rounds less than the sum of two logs does.
            moves, emissions = map(space.encode, (form.log_transitions, form.log_emissions))
            emitted = jnp.expand_dims(emissions.swapaxes(1, 2), 2 if self.lags else 3)
            edges = space.times(moves[:, None], emitted)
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
        # Each pass multiplies all pairs of matrices, and so doubles the length of a word.
        for _ in range(word.bit_length() - 1):
            matrices = space.total(
                space.times(matrices[:, None, :, i, None], matrices[None, :, None, i])
                for i in range(states)
            ).reshape(-1, states, states, self.num_tasks)
        size, spelt = -(-self.block // word), in_blocks(self.moves.T + 1, word, 0)
        # A word's index is its letters, read as the digits of a number. All padding is 0.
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
        rows = words[:, None] * self.states + np.arange(self.states, dtype=np.int32)[None]
        return self.space.apply(matrices.reshape(-1, self.states, self.num_tasks), vectors, rows)


class ByEmitters(Recursion):
    """For sparse emissions: follow only the `width` states that can emit the last token.

    The columns of the transition matrix for each token are packed once. O(width^2) a token.
    Sparse models rule most lanes out within a few tokens, so in scoring the survivors are then
    packed together and the rest are skipped.

    To open, it adds a state whose moves are the start law, and which has emitted a token before
    the text.
    """

    axis = 1

    def __init__(self, form: StatesEmit, space: Space, tokens: Texts, opens: bool = False) -> None:
        super().__init__(form, space, tokens, opens)
        self.width, self.vocab_size = form.width or 0, form.log_emissions.shape[2]
        log_by_token, log_moves = form.log_emissions.swapaxes(1, 2), form.log_transitions
        self.emits = log_by_token > -jnp.inf
        emitters, self.suits = form.emitters()
        emitted = space.encode(
            jnp.take_along_axis(log_by_token, emitters, axis=2, mode="promise_in_bounds")
        )
        if opens:
            log_moves = jnp.concatenate([log_moves, form.log_initial[:, None]], axis=1)
            # The start law is used only once, and `run` multiplies by the block's length.
            self.log_least += least_finite(form.log_initial) / self.block
        self.moves_from = space.encode(log_moves)
        moves = jax.vmap(lambda table, columns: take(table, slice(None), columns))(
            self.moves_from, emitters
        )
        table = space.times(moves, emitted[:, None]).reshape(-1, self.width)
        self.table = jnp.concatenate([table, space.identity(self.width, table.dtype)])
        """Row [task, state, token] leads to that token's emitters. The last are for padding."""
        # One more token stands before the text, and its emitter is the state that opens.
        self.emitters = jnp.pad(emitters, ((0, 0), (0, 1), (0, 0)), constant_values=self.states)
        self.lanes = np.arange(len(tokens) * self.num_tasks, dtype=np.int32)

    def start(self, log_start: Float[Array, "#batch task state"]) -> Filter:
        if self.lags:
            return super().start(log_start)
        ones = jnp.ones(len(self.lanes), log_start.dtype)
        vectors = self.space.identity(self.width, ones.dtype)[:1].repeat(len(ones), axis=0)
        return Filter(vectors, ones, RunningSum.of(0 * ones), ones > 0)

    def laws(self) -> Float[Array, "task state vocab"]:
        return jnp.matmul(self.moves_from, super().laws(), precision=HIGHEST)

    def run(self, start: Filter, watch: Watch | None = None) -> tuple[Filter, Any]:
        short = self.tokens.shape[1] < 4 * _PROBE_TOKENS or len(self.lanes) <= _LANES_PER_CHUNK
        # Rows need every lane at every position, and on an accelerator skipping needs a branch.
        if watch is not None or short or not runs_in_turn():
            return super().run(start, watch)
        blocks, probe = self._blocks(), _PROBE_TOKENS // self.block

        def some(blocks: Array, now: Filter, lanes: Any) -> Filter:
            step, log_least = partial(self._step, lanes=lanes), self.block * self.log_least
            return now.run(self.space, step, blocks, PAD, log_least, self.axis)[0]

        now = some(blocks[:probe], start, self.lanes)
        alive = jnp.max(now.vectors, axis=1) > (-jnp.inf if self.space.is_log else 0)
        return on_chosen(partial(some, blocks[probe:]), now, alive, _LANES_PER_CHUNK), None

    def by_text(self, lanes: Array) -> Array:
        return lanes.reshape(*lanes.shape[:-1], -1, self.num_tasks)

    def by_state(self, vectors: Array, last: Any) -> Array:
        ranks = jnp.minimum(jnp.cumsum(self.emits, axis=2, dtype=jnp.int32), self.width) - 1
        slots = take(jnp.where(self.emits, ranks, -1).swapaxes(0, 1), jnp.maximum(last, 0))
        vectors = vectors.reshape(*slots.shape[:-1], self.width)
        found = jnp.take_along_axis(vectors, jnp.maximum(slots, 0), -1, mode="promise_in_bounds")
        return jnp.where(slots < 0, -jnp.inf if self.space.is_log else 0.0, found)

    def log_laws(
        self,
        laws: Float[Array, "task state vocab"],
        log_weights: Float[Array, "batch task"],
        vectors: Float[Array, "time lane width"],
        last: Int[Array, "time batch"],
    ) -> tuple[Float[Array, "time batch vocab"], Float[Array, "time batch"]]:
        """The mixture's law of the next token, and the log of the mass that it was divided by.

        Sparse tasks allow different tokens, so one of weight 1e-400 may be all that a token has.
        So the tasks are mixed in log space. A CPU takes each text's live ones in turn.
        """
        (time, batch), size = last.shape, self.num_tasks
        totals = jnp.sum(vectors, axis=2)
        log_joint = log_weights[None] + self.by_text(safe_log(totals))
        log_mass = logsumexp(log_joint)
        log_shares = log_joint - jnp.where(log_mass > -jnp.inf, log_mass, 0.0)[..., None]
        vectors = vectors / jnp.where(totals > 0, totals, 1.0)[..., None]

        def log_terms(lanes: Any) -> Float[Array, "time some vocab"]:
            def masses(now: tuple[Array, Array]) -> Array:
                own, rows = take(now[0], lanes), self._states(lanes, now[1])
                return self.space.apply(laws.reshape(-1, self.vocab_size), own, rows)

            # XLA fuses the gathers only into a result that is stored, as that of a loop is.
            over_time = partial(lax.map, masses) if runs_in_turn() else jax.vmap(masses)
            each = over_time((vectors, last))
            shares = take(log_shares.reshape(time, -1), slice(None), lanes)
            return fast_log(each) + shares[..., None]

        if not runs_in_turn():
            return logsumexp(log_terms(self.lanes).reshape(time, batch, size, -1), 2), log_mass
        ranks = jnp.cumsum(log_weights > -jnp.inf, axis=1, dtype=jnp.int32)

        def add(so_far: Array, rank: Int[Array, ""]) -> Array:
            # Each text's live task of this rank, or `size` if it has no more.
            tasks = jnp.sum(ranks <= rank, axis=1, dtype=jnp.int32)
            terms = log_terms(self.lanes[::size] + jnp.minimum(tasks, size - 1))
            terms = jnp.where((tasks < size)[None, :, None], terms, -jnp.inf)
            return lax.cond(rank == 0, lambda: terms, lambda: logaddexp(so_far, terms, fast_log))

        def if_live(so_far: Array, rank: Int[Array, ""]) -> tuple[Array, None]:
            live = unvmap_any(jnp.any(ranks[:, -1] > rank))
            return lax.cond(live, add, lambda x, _: x, so_far, rank), None

        nothing = jnp.full((time, batch, self.vocab_size), -jnp.inf, laws.dtype)
        body = jax.checkpoint(if_live, prevent_cse=False)
        return lax.scan(body, nothing, jnp.arange(size, dtype=jnp.int32))[0], log_mass

    def _arrange(self, log_vectors: Array) -> Float[Array, "lane width"]:
        first = lax.rem(self._states(self.lanes, self.tokens[:, 0]), jnp.int32(self.states))
        return take(log_vectors.reshape(len(self.lanes), -1), self.lanes[:, None], first)

    def _last(self) -> Texts:
        places = jnp.arange(self.tokens.shape[1], dtype=jnp.int32)[None]
        read = jnp.minimum(places, lengths(self.tokens)[:, None])
        before = jnp.maximum(read - 1, 0)
        last = jnp.take_along_axis(self.tokens, before, axis=1, mode="promise_in_bounds")
        return last if self.lags else jnp.where(read == 0, self.vocab_size, last)

    def _split(self, lanes: Any) -> tuple[Any, Any]:
        """Each lane's text and task. `jnp.divmod` would compile kernels for negative numbers."""
        size = np.int32(self.num_tasks)
        if isinstance(lanes, np.ndarray):
            return np.divmod(lanes, size)
        return lax.div(lanes, size), lax.rem(lanes, size)

    def _states(self, lanes: Any, last: Int[Array, " batch"]) -> Int[Array, "lane width"]:
        """Where each lane's live states are in `[task, state]`."""
        text, task = self._split(lanes)
        cells = task * (self.vocab_size + 1) + jnp.maximum(take(last, text), 0)
        states = take(self.emitters.reshape(-1, self.width), cells)
        return task[:, None] * self.moves_from.shape[1] + states

    def _step(self, vectors: Array, pair: Int[Array, "2 batch"], lanes: Any = None) -> Array:
        lanes = self.lanes if lanes is None else lanes
        token = take(pair[1], self._split(lanes)[0])[:, None]
        resting = np.arange(len(self.table) - self.width, len(self.table), dtype=np.int32)[None]
        rows = self._states(lanes, pair[0]) * self.vocab_size + token
        return self.space.apply(self.table, vectors, jnp.where(token == PAD, resting, rows))
