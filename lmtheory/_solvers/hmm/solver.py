"""The solver of hidden Markov models, which picks an algorithm for the tables and the input.

| Tables | Recursion | Cost for each token and task |
|---|---|---|
| Few states can emit each token: at most 16, and a third of all | `ByEmitters` | width^2 |
| At most 6 states, or edges that emit | `ByWords` | states^2 / word |
| Any others | `ByMatmul` | states^2 |

Scores, predictions, trajectories, beliefs and a stream's states are all read off that one
recursion, by `filtering.py`. Sparsity is known only if the emissions are, so traced emissions take
a dense recursion.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_all
from jax import lax
from jaxtyping import Array, Float

from ..._execution.options import Execution
from ..._interface.solver import Solver
from ..._interface.steps import Request, Solution, Steps, Want
from ..._interface.trellis import Restarts, Trellis, max_plus
from ..._numerics.arrays import take
from ..._numerics.backend import runs_in_turn
from ..._numerics.logspace import float_dtype, log_matmul_exactly, log_normalize
from ..._text.tokens import PAD
from . import counting, filtering, smoothing
from .forms import EdgesEmit, Form, StatesEmit
from .forward import MAX_UNROLLED_STATES, Space
from .recursions import MAX_OPERATOR_ELEMENTS, ByEmitters, ByMatmul, ByWords
from .windows import Matrices, WindowSolver

_FEW_STATES = 6
_LONGEST_WINDOW = 2**13
_LONG = 256
_IDLE = 2**18
"""Up to this many terms in the products for one token, an accelerator has arithmetic to spare."""


@dataclass(frozen=True, kw_only=True)
class HMMSolver(Solver):
    """For any family that is a hidden Markov model. Make it with `of_states` or `of_edges`."""

    form: Form
    """The tables."""
    in_logs: bool = False
    """Whether it keeps to log space, as its fallback does."""

    @classmethod
    def of_states(
        cls,
        process: Any,
        execution: Execution,
        log_initial: Float[Array, "task state"],
        log_transitions: Float[Array, "task state state"],
        log_emissions: Float[Array, "task state vocab"],
        width: int | None = None,
    ) -> "HMMSolver":
        """The solver of a family with the law of `lt.HMMTasks`.

        Args:
            process: The family. Its state must be a pair of log-laws `[task, state]`: that of the
                state which emitted the last token, and that of the one which will emit the next.
            execution: The reader's settings.
            log_initial: As in `lt.HMMTasks`, but as logs.
            log_transitions: Likewise.
            log_emissions: Likewise.
            width: The most states that can emit one token, if that is known.

        Returns:
            The solver.
        """
        states = log_initial.shape[1]
        # Following the emitters alone takes gathers, which beat a matmul only if they are few.
        widest = min(states // 3, MAX_UNROLLED_STATES)
        is_sparse = states > _FEW_STATES and (width or states) <= widest
        form = StatesEmit(log_initial, log_transitions, log_emissions, width if is_sparse else None)
        return cls(process, execution, form=form)

    @classmethod
    def of_edges(
        cls,
        process: Any,
        execution: Execution,
        log_initial: Float[Array, "task state"],
        log_edges: Float[Array, "task vocab state state"],
    ) -> "HMMSolver":
        """The solver of a family with the law of `lt.EdgeHMMTasks`.

        Args:
            process: The family. Its state must be the log-law of the hidden state, `[task, state]`.
            execution: The reader's settings.
            log_initial: As in `lt.EdgeHMMTasks`, but as logs.
            log_edges: Likewise.

        Returns:
            The solver.
        """
        return cls(process, execution, form=EdgesEmit(log_initial, log_edges))

    def solve(self, request: Request) -> Solution:
        want, tokens, form = request.want, request.steps.y, self._form
        if want != "best" and (window := self._window(*tokens.shape)):
            return self._in_windows(request, window)
        if want == "smoothed" and isinstance(form, StatesEmit) and not self.in_logs:
            return smoothing.smooth(form, tokens)
        counts = want == "scores" and self.execution.counting and not self.in_logs
        if counts and isinstance(form, StatesEmit) and not form.width:
            return counting.scores(form, tokens)
        if not self._recurs(want, *tokens.shape):
            return super().solve(request)
        # Beliefs and a stream's state need filtered laws, which a recursion that opens lacks.
        opens = want in ("scores", "predictions", "trajectory") and request.start is None
        recursion = self.algorithm(tokens.size)(form, Space(self.in_logs), tokens, opens)
        if want == "predictions":
            return filtering.predictions(recursion, jnp.asarray(request.log_prior))
        if want in ("trajectory", "beliefs"):
            return filtering.trajectories(recursion, want == "beliefs")

        start = self.opening(request.steps, None, request.start)[1]
        log_start = form.log_vector(start).astype(float_dtype())
        score = partial(filtering.scores, log_start=log_start, ends=want == "states")
        if self.in_logs and isinstance(recursion, ByEmitters):  # Its width may be what failed.
            dense = ByMatmul(recursion.form, recursion.space, tokens, opens)  # pyright: ignore[reportArgumentType]
            found = lax.cond(
                unvmap_all(recursion.suits), lambda: score(recursion), lambda: score(dense)
            )
        else:
            found = score(recursion)
        if want == "scores":
            return found
        # A task that is ruled out has weight zero from there on, so any valid state will do.
        kept = ((tokens[:, :1] == PAD) | jnp.isneginf(found.log_likelihoods.total))[..., None]
        states = jax.vmap(form.state)(log_normalize(found.state))
        states = jax.tree.map(lambda x, y: jnp.where(kept, x, y.astype(x.dtype)), start, states)
        return found._replace(state=states)

    def algorithm(self, num_tokens: int) -> type:
        """Which recursion reads a batch of so many tokens in all.

        Args:
            num_tokens: The texts times their length.

        Returns:
            A class whose name and docstring say what it does.
        """
        if isinstance(self.form, EdgesEmit):
            return ByWords
        tasks, states, vocab_size = self.form.log_emissions.shape
        if self.form.width:
            # The packed table must fit, and cost less to make than the matmuls that it saves.
            packed = vocab_size * self.form.width
            if tasks * states * packed <= MAX_OPERATOR_ELEMENTS and packed <= num_tokens * states:
                return ByEmitters
        few = states - self.form.restarts <= _FEW_STATES
        fits = tasks * vocab_size * states**2 <= MAX_OPERATOR_ELEMENTS
        return ByWords if few and fits else ByMatmul

    def fallback(self) -> Solver:
        return dataclasses.replace(self, in_logs=True)

    def memory(self, want: Want, length: int) -> int:
        if want in ("smoothed", "best"):
            return 4 * length * self._states
        matrix = self._states**2 if isinstance(self.form, EdgesEmit) else 0
        laws = self.process.vocab_size * (want == "predictions")
        return 8 + 6 * self.state_size + 3 * (laws + matrix)

    def operations(self, want: Want) -> int:
        width = self._width or self._states
        laws = self.process.vocab_size * (want == "predictions")
        return self.process.num_tasks * width * (width + laws)

    def suits_float32(self, want: Want) -> bool:
        # Only the matmuls gain from it, and only sums over all states stay within its range.
        return (
            want in ("scores", "predictions", "trajectory")
            and self.algorithm(_LONG**2) is ByMatmul
            and bool(np.asarray(self.form[1]).min() > -np.inf)
        )

    def trellis(self, steps: Steps, restarts: Restarts = None) -> Trellis:
        form, ids = self._form, jnp.maximum(steps.y, 0).T
        if isinstance(form, EdgesEmit):
            return Trellis.of_matrices(
                form.log_initial, ids, partial(take, form.log_edges.swapaxes(0, 1))
            )
        moves, emissions = form.log_transitions, jnp.moveaxis(form.log_emissions, 2, 0)
        back, tasks = moves.mT, jnp.arange(len(moves))[None]
        return Trellis(
            form.log_initial,
            ids,
            total=lambda x, token: log_matmul_exactly(x, moves[None]) + take(emissions, token),
            best=lambda x, token: max_plus(x, moves[None]) + take(emissions, token),
            into=lambda state, _: take(back, tasks, state),
            emitted=partial(take, emissions),
        )

    def restarting(self, process: Any) -> Solver:
        # The windows rebuild a family's state from its vectors, and know nothing of restarts.
        execution, form = self.execution._replace(parallel_in_time=False), self.form.restarting()
        return dataclasses.replace(self, process=process, execution=execution, form=form)

    @property
    def _states(self) -> int:
        return self.form.log_initial.shape[1]

    @property
    def _form(self) -> Form:
        return jax.tree.map(lambda x: x.astype(float_dtype()) if eqx.is_array(x) else x, self.form)

    @property
    def _width(self) -> int | None:
        """The states that are followed, where that is fewer than all."""
        return self.form.width if isinstance(self.form, StatesEmit) else None

    def _in_windows(self, request: Request, window: int) -> Solution:
        form, slots, ok = self._form, None, None
        if isinstance(form, StatesEmit) and form.width and not self.in_logs:
            slots, suits = form.emitters()
            ok = jnp.broadcast_to(suits, len(request.steps.y))
        own = WindowSolver(
            self.process, self.execution, matrices=Matrices(form, slots), window=window
        )
        return own.solve(request)._replace(ok=ok)

    def _recurs(self, want: Want, batch: int, time: int) -> bool:
        """Whether a recursion serves, and there are enough tokens to repay making its tables."""
        if want in ("smoothed", "best"):
            return False
        if want in ("scores", "states"):
            return want == "scores" or (time > 1 and batch > 0)
        # Rows are read off a recursion in linear space only, so their fallback is the plain solver.
        return not self.in_logs and batch * (time - 1) >= self._states // 8

    def _window(self, batch: int, time: int) -> int:
        """How many tokens are filtered at once, or 0 for one after another."""
        lanes, states = batch * self.process.num_tasks, self._states
        width = states if self.in_logs else self._width or states
        # `_LONG` and `_IDLE` are estimates, and were not tuned on a card. A product of two matrices
        # has width^3 terms, where a sparse model's width counts only the emitters of one token.
        suits = not runs_in_turn() and time >= _LONG and lanes * width**3 <= _IDLE
        asked = self.execution.parallel_in_time
        if time < 2 or not lanes or not (suits if asked is None else asked):
            return 0
        # The last products, with the whole tables, are summed as they are made.
        cost = lanes * (width**3 + 8 * width**2 + 16 * states + 4 * self.process.vocab_size + 32)
        return max(2, min(self.execution.room // cost, time, _LONGEST_WINDOW))
