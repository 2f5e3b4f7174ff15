"""The solver of a family whose delimiter resets it, which leaves the examples to the inner one."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._interface.tasks import AbstractTasks
from .._numerics.arrays import in_blocks, select
from .._numerics.logspace import float_dtype
from .._numerics.sums import over_time
from .._text.tokens import PAD, lengths, repeat_last_row
from ..extend import Categorical, Request, RunningSum, Solution, Solver, Steps, Trellis

Texts = Int[Array, "batch time"]


class DelimitedState(NamedTuple):
    fresh: Any
    """The inner state since the last delimiter."""
    unreset: Any
    """The inner state since the start, if `carry` needs it."""
    position: Int[Array, " task"]
    """With `every`, the number of tokens since the last delimiter."""


@dataclass(frozen=True, kw_only=True)
class Segments(Solver):
    """Its process is a `Delimited` with no carry."""

    inner: Solver

    def solve(self, request: Request) -> Solution:
        want, tokens, every = request.want, request.steps.y, self.process.every
        if every is not None and want in ("scores", "smoothed", "best"):
            return self._by_example(want, tokens)
        if every is not None and want == "states" and request.start is None:
            # The end state depends on the last example alone. The added padding makes sure that
            # there is one, even if the text ends with a delimiter.
            last, position = jnp.divmod(lengths(tokens), every + 1)
            examples = self._cut(jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=PAD))
            own = jax.vmap(lambda rows, i: rows[i])(examples, last)
            end = self.inner.solve(Request(want, Steps.of_tokens(own)))
            scores = self._by_example("scores", tokens)
            position = jnp.broadcast_to(position[:, None], scores.log_likelihoods.total.shape)
            flags = [x.ok for x in (end, scores) if x.ok is not None]
            ok = jnp.stack(flags).all(axis=0) if flags else None
            state = DelimitedState(end.state, None, position)
            return Solution(scores.log_likelihoods, state, ok=ok)
        return self._in_one_pass(request)

    def fallback(self) -> Solver:
        return dataclasses.replace(self, inner=self.inner.fallback())

    def memory(self, want: Any, length: int) -> int:
        every = self.process.every
        examples = 1 if every is None else length // (every + 1) + 1
        if want in ("smoothed", "best"):
            return (examples + 1) * self.inner.memory(want, min((every or length) + 1, length))
        lane = self.inner.memory("predictions", length)
        if want == "predictions" or every is None:
            return 2 * lane
        return lane + examples * self.inner.memory(want, min(every, length))

    def operations(self, want: Any) -> int:
        return self.inner.operations(want)

    def trellis(self, steps: Steps, restarts: Any = None) -> Trellis:
        raise TypeError("lmtheory cannot look back over a Delimited inside a Delimited(rate=).")

    def _in_one_pass(self, request: Request) -> Solution:
        """The inner solver reads the whole text, with a token of its own for each delimiter."""
        (want, steps, _, start), tasks = request, self.process
        size, position = tasks.tasks.vocab_size, 0 if start is None else start.position[:, :1]
        ends, terms = self._layout(steps.y, position)
        if want in ("smoothed", "best"):
            trellis = self.inner.trellis(Steps.of_tokens(jnp.where(ends, 0, steps.y)), ends)
            found = (trellis.smooth if want == "smoothed" else trellis.decode)(steps.mask, ends)
        else:
            # A token that the layout forbids has `-inf` in `terms`, whatever is read for it.
            inner = Steps.of_tokens(jnp.where(ends, size, jnp.minimum(steps.y, size - 1)))
            solver = self.inner.restarting(_Restarting(self.inner.process))  # pyright: ignore[reportCallIssue]
            found = solver.solve(request._replace(steps=inner, start=start and start.fresh))

        if want == "predictions":
            # The restart has weight 1 under every task, so the others are a share of its mass.
            log_masses, log_total = jnp.split(found.law.log_probs, [size], axis=2)
            log_probs = log_masses - jnp.where(log_total > -jnp.inf, log_total, 0.0)
            read = jnp.minimum(_places(steps.y), lengths(steps.y)[:, None])
            log_probs = tasks.with_delimiters(log_probs, read % ((tasks.every or 0) + 1))
            return Solution(law=Categorical(log_probs), ok=found.ok)
        terms = over_time(terms, rows=want in ("trajectory", "beliefs"))
        found = found._replace(log_likelihoods=found.log_likelihoods.plus(terms))
        if want != "states":
            return found
        position = (position + lengths(steps.y)[:, None]) % ((tasks.every or 0) + 1)
        position = jnp.broadcast_to(position, (len(steps.y), tasks.num_tasks))
        return found._replace(state=DelimitedState(found.state, None, position))

    def _by_example(self, want: Any, tokens: Texts) -> Solution:
        """Examples of one length are independent, so they are read side by side as short texts."""
        examples = self._cut(tokens)
        if want != "scores":  # A row for the delimiter, which is the start law of the next.
            examples = jnp.pad(examples, ((0, 0), (0, 0), (0, 1)), constant_values=PAD)
        found = self.inner.solve(Request(want, Steps.of_tokens(lax.collapse(examples, 0, 2))))
        ok = None if found.ok is None else found.ok.reshape(len(tokens), -1).all(axis=1)
        each = jax.tree.map(lambda x: x.reshape(len(tokens), -1, x.shape[1]), found.log_likelihoods)
        # Each example's sum is two floats, and both are carried into the sum of the text.
        sums = over_time(RunningSum.of(each.total), steps=tokens.shape[1])
        sums = sums.add(each.error.sum(axis=1)).plus(over_time(self._layout(tokens)[1]))
        if want == "scores":
            return Solution(sums, ok=ok)
        hidden = found.hidden.reshape(len(tokens), -1, *found.hidden.shape[2:])
        hidden = hidden[:, : tokens.shape[1]]
        hidden = repeat_last_row(hidden, tokens) if want == "smoothed" else hidden
        return Solution(sums, hidden=hidden, ok=ok)

    def _layout(
        self, tokens: Texts, position: Any = 0
    ) -> tuple[Bool[Array, "batch time"], RunningSum]:
        """Where an example ends, and the factor that the layout gives each token."""
        tasks, real = self.process, tokens != PAD
        places = (position + _places(tokens)) % ((tasks.every or 0) + 1)
        ends = tokens >= tasks.token if tasks.every is None else real & (places == tasks.every)
        # With 1 in place of the inner law, that factor is all that a token's probability holds.
        ones = jnp.zeros((2, tasks.tasks.vocab_size), float_dtype())
        table = tasks.with_delimiters(ones, jnp.array([0, tasks.every or 0]))
        terms: Float[Array, "batch time"] = table[ends.astype(jnp.int32), jnp.maximum(tokens, 0)]
        return ends, RunningSum.of(jnp.where(real, terms, 0.0)[..., None])

    def _cut(self, tokens: Texts) -> Int[Array, "batch example every"]:
        every = min(self.process.every, tokens.shape[1])
        examples = in_blocks(tokens.T, every + 1, PAD).transpose(2, 0, 1)[..., :-1]
        return jnp.minimum(examples, self.process.tasks.vocab_size - 1)


class _Restarting(AbstractTasks):
    """A family with one more token, which has weight 1 and starts every task afresh."""

    tasks: AbstractTasks

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.tasks.vocab_size + 1

    def initial_state(self) -> Any:
        return self.tasks.initial_state()

    def advance(self, state: Any, token: Array) -> Any:
        after = self.tasks.advance(state, jnp.minimum(token, self.tasks.vocab_size - 1))
        return select(token == self.tasks.vocab_size, self.tasks.initial_state(), after)

    def next_log_probs(self, state: Any) -> Array:
        return jnp.pad(self.tasks.next_log_probs(state), ((0, 0), (0, 1)))

    def token_log_probs(self, state: Any, token: Array) -> Array:
        inner = self.tasks.token_log_probs(state, jnp.minimum(token, self.tasks.vocab_size - 1))
        return jnp.where(token == self.tasks.vocab_size, 0.0, inner)

    def log_beliefs(self, state: Any) -> Array:
        return self.tasks.log_beliefs(state)

    def belief_vectors(self, state: Any) -> Array:
        return self.tasks.belief_vectors(state)


def _places(tokens: Texts) -> Int[Array, "1 time"]:
    return jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
