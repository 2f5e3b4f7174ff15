"""From a language and the names in `free` to what is fitted, and from there back to a language."""

import math
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.module import replaced
from .._arguments.parameters import as_laws, lawful
from .._arguments.tables import Logs, as_parameter, log_coin
from .._execution.compiling import compiled
from .._language.language import Language
from .._numerics.arrays import in_dtypes_of
from .._reader.bayes import unsharded
from .._reader.sharding import shard
from .._reader.widening import with_all_digits, works_in_float64
from .._tasks.tempered import TemperedTasks
from .._text.names import quote
from .._text.tokens import PAD
from .objective import Objective, Subject, Targets, with_leaves
from .parameters import Parameters, Vector, chosen, tables_of

_TEMPERING = "temperature", "forgetting"
_FIRST_FORGETTING = 0.02
"""A rate of exactly 0 would stay there."""
_CHECKED_TOKENS = 64


@final
class Problem:
    """A language, and which of its numbers are free."""

    def __init__(self, language: Language, free: Any) -> None:
        self._mesh, self.language = language.mesh, unsharded(language)
        own, none = self.language, log_coin(np.zeros(()))
        tables = lawful(own.tasks), as_laws(own.log_prior), as_parameter(np.zeros(())), none
        self._subject = Subject(*tables, own.eos, own.execution, False)

        # If a family has a prior or a temperature of its own, that is the one that is meant.
        every = tables_of(self._subject)
        inner = {x.name.rpartition(".")[2] for x in every if "." in x.name}
        others = *_TEMPERING, *["prior"] * (own.num_tasks == 1)
        hidden = inner & {*others}
        picked = chosen([x for x in every if x.name not in hidden], free, others)
        named = {x.name for x in picked} & {*_TEMPERING} - hidden
        self.is_tempered = bool(named)
        first = log_coin(np.array(_FIRST_FORGETTING)) if "forgetting" in named else none
        self._subject = replaced(self._subject, log_forgetting=first, is_tempered=bool(named))
        self.parameters = Parameters(self._subject, picked)
        if not len(self.parameters):
            what = "This language has" if free is None else f"free={free!r} leaves"
            raise ValueError(
                f"{what} nothing to fit. A zero stays zero, so a law with only one outcome cannot "
                "move, and nor can the prior of a single task or a rate of exactly 0."
            )
        self.in_float64 = works_in_float64([own.tasks])
        """Over thousands of steps, the gains are soon below the rounding of float32."""

    def objective(self, tokens: np.ndarray, targets: Targets | None, kept: int = 0) -> Objective:
        """In the precision that is in force."""
        return Objective(with_all_digits(self._subject), self.parameters, tokens, targets, kept)

    def check_laws(self, tokens: Int[np.ndarray, "text time"]) -> None:
        """Refuse an array that the family does not normalise, which would grow without end."""
        own, rng = self.parameters, np.random.default_rng(0)
        text = tokens[0, :_CHECKED_TOKENS]
        for table in (x for x in own.tables if not x.holds_logs):
            array = np.asarray(jax.tree.leaves(self._subject)[table.leaf])
            # Each entry by another factor, so that the change cannot cancel.
            moved = (array * rng.uniform(1.005, 1.015, array.shape)).astype(array.dtype)
            tasks = with_leaves(self._subject, (table.leaf,), [moved]).tasks
            totals = np.asarray(_totals(tasks.sized_for(len(text) + 1), text[text != PAD]))
            if (np.abs(totals[totals > 0] - 1) > 1e-4).any():
                raise ValueError(
                    f"Once {quote(table.name)} moves, the tasks' laws no longer sum to 1, so a fit "
                    "would mean nothing. Normalise them in next_log_probs, as with log_softmax, or "
                    'name the other parameters in free, as in free="prior".'
                )

    def languages(self, vector: Vector) -> tuple[Language, Language]:
        """The language with these numbers, and its reader with the temperature and forgetting."""
        own, tasks = self.parameters, self.language.tasks
        values = [as_parameter(x) for x in own.unpacked(vector)]
        # The user's own family stands in for its twin, whose leaves are in the same order.
        found = with_leaves(replaced(self._subject, tasks=tasks), own.places, values)
        fitted = replaced(self.language, _tasks=found.tasks, log_prior=found.log_prior)
        fitted = predictor = fitted if self._mesh is None else shard(fitted, self._mesh)
        if self.is_tempered:
            settings = math.exp(found.log_temperature), math.exp(found.log_forgetting[1])
            reader = TemperedTasks(found.tasks, *settings, Logs(found.log_prior))
            one = as_parameter(np.zeros(1))
            predictor = replaced(self.language, _tasks=reader, log_prior=one, _task_names=None)
        return fitted, predictor

    def ends(self, vector: Vector) -> dict[str, np.ndarray]:
        """One end of the intervals. If there are none, the entries that cannot move are NaN too."""
        found = self.parameters.shown(vector)
        return {k: x * np.nan for k, x in found.items()} if np.isnan(vector).all() else found


@compiled
def _totals(tasks: Any, text: Int[Array | np.ndarray, " time"]) -> Float[Array, "time+1 task"]:
    def step(state: Any, token: Array) -> tuple[Any, Array]:
        totals = jnp.exp(tasks.next_log_probs(state)).sum(axis=1)
        return in_dtypes_of(state, tasks.advance(state, token)), totals

    return lax.scan(step, tasks.initial_state(), jnp.pad(text, (0, 1)))[1]
