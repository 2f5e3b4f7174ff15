"""What a chain-of-thought prompt means to two worlds, as tables over their listed paths."""

import functools
import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int

from .._arguments.limits import check_size, require, require_float64
from .._arguments.module import replaced
from .._arguments.parameters import as_laws
from .._language.language import Language
from .._reader.errors import no_marking
from .._text.batch import bucket
from .._text.prompt import Prompt
from .._text.tokens import stack
from ..paths import AbstractPrior, Stationary, World, feasible, min_distance, separation
from ..paths._evidence_shift import check_comparable, shifts
from ..paths._layout import Lengths, hides_steps, step_lengths
from ..paths._shift import mismatch_on
from ..paths._world import one_path, scorer_of
from . import _responses
from ._bounds import ChainTables, Shift, Sizes
from ._history import Measured, leaks, resets
from ._in_context import Parts
from ._responses import Law

MAX_ENTRIES = 2**26


@final
class Comparison:
    """The inference world, the pretraining world and one prompt. Each part is computed on use."""

    def __init__(
        self,
        world: World,
        prompt: Prompt,
        pretraining: World | AbstractPrior | None,
        lengths: Lengths,
    ) -> None:
        require_float64("lt.theory")
        require(world, World, "world")
        require(prompt, Prompt, "prompt")
        language, steps = world.language, world.prior.steps
        if hides_steps(prompt):
            raise ValueError(
                "The theorems on chain of thought need a prompt with every step shown."
            )
        self.world, self.prompt = world, prompt
        self.derived = not isinstance(pretraining, World) or pretraining is world
        """Whether the pretraining world was made from the other, and so has its queries."""
        self.pretraining = _pretraining_world(world, pretraining)
        self.scorer = scorer_of(world)
        self.roles = scorer_of(self.pretraining).roles, self.scorer.roles
        self.lengths = step_lengths(lengths, steps)
        self.length = _responses.response_length(language, sum(self.lengths))
        with no_marking():
            self.dominant = np.asarray(world.posterior(prompt).dominant)
        self.parts = Parts.of(language, prompt)
        self.tokens = self.parts.joined()
        self.longest = len(self.tokens) + self.length - 1
        """The most tokens that a token of the response follows."""
        listed = np.concatenate([feasible(each.prior) for each in (self.pretraining, world)])
        self.paths: Int[np.ndarray, "path steps"] = np.unique(listed, axis=0)
        shape = len(self.paths), language.vocab_size**self.length
        remedy = "List fewer paths in a Codebook, or use shorter steps."
        check_size(shape, "The laws of the response under each path", remedy, MAX_ENTRIES)
        self.after = View(world, self)

    @functools.cached_property
    def before(self) -> "View":
        advice = "That is in the pretraining world. Pass a pretraining= that allows the prompt."
        with no_marking(advice):
            self.pretraining.posterior(self.prompt)  # Raises if it is impossible there.
        return View(self.pretraining, self)

    @functools.cached_property
    def gaps(self) -> Law:
        """The pretraining reader's law less the inference world's."""
        # Both readers may be very near one path's law. Taking it from each keeps their difference.
        likeliest = self.before.laws[self.before.posterior.argmax()]
        return self.before.less(likeliest) - self.after.less(likeliest)

    @functools.cached_property
    def leak(self) -> Measured:
        worlds = [self.world] if self.same_tasks else [self.world, self.pretraining]
        ends = self.parts.delimiters
        found = [leaks(each, self.longest, sample=True, delimiters=ends) for each in worlds]
        return Measured.of([x for each in found for x in each], self.longest)

    @property
    def resets(self) -> bool:
        delimiter = self.world.language.delimiter
        return all(resets(family, delimiter) for each in self.roles for family in each.families)

    @functools.cached_property
    def token_shift(self) -> Measured:
        if self.same_tasks:
            return Measured(0.0, True)
        found = shifts(self.pretraining, self.world, self.longest, sample=True)
        return Measured.of(found, self.longest)

    @functools.cached_property
    def sizes(self) -> Sizes:
        return self.parts.sizes(self.length, self.leak.value)

    @functools.cached_property
    def same_tasks(self) -> bool:
        return bool(eqx.tree_equal(*(each.families for each in self.roles), rtol=1e-12))

    @property
    def same_queries(self) -> bool:
        queries = ((each.log_query_probs, each.query_step) for each in self.roles)
        return bool(eqx.tree_equal(*queries, rtol=1e-12))

    def index(self, path: Sequence[int | str] | np.ndarray | None) -> int:
        """The row of a path, by default of the dominant one."""
        chosen = one_path(self.world, self.dominant if path is None else path)
        rows = np.flatnonzero((self.paths == chosen).all(axis=1) & (self.after.log_joint > -np.inf))
        if not len(rows):
            raise ValueError(
                f"The path {chosen.tolist()} has posterior probability zero in this world, so no "
                "bound covers it."
            )
        return int(rows[0])

    def steps(self) -> ChainTables:
        language, roles, prompt = self.world.language, self.scorer.roles, self.prompt
        shown = len(prompt.demonstrations)
        rows = bucket(shown)  # Empty rows fill the tables up, so that prompts share programs.
        alone = [Prompt([parts]) for parts in prompt.demonstrations] + [Prompt()] * (rows - shown)
        queries = [parts[0] for parts in prompt.demonstrations] + [()] * (rows - shown)
        queries = [language.vocabulary.encode_part(x or ()) for x in (*queries, prompt.query)]
        each = np.asarray(Language(roles.families[0]).task_log_likelihoods(stack(queries)))
        laws = np.asarray(roles.query_laws(self.paths))
        factors = np.zeros(len(laws))
        for query, row in zip(queries, each, strict=True):
            factors += np.logaddexp.reduce(laws + row, axis=1) if len(query) else 0.0
        # A path that the queries rule out has no weight, so the bound need not count it as a rival.
        ruled_out = roles.by_path & np.isneginf(factors)
        tables = (
            as_laws(language.log_prior),
            each,
            self.scorer.step_tables(alone, with_queries=False),
            np.arange(rows) < shown,
            self.paths,
            np.where(ruled_out, -np.inf, self.after.log_prior),
            factors,
            self.after.log_joint > -np.inf,
            np.float64(self.after.separation()),
        )
        return ChainTables(*jax.device_put(tables))

    def shift(self, token_shift: float) -> Shift:
        before, after = self.before, self.after
        mismatch = mismatch_on(self.pretraining, self.world.prior, self.prompt)
        with np.errstate(divide="ignore"):
            log_gaps = np.log(np.abs(np.exp(before.log_prior) - np.exp(after.log_prior)))
        numbers = (
            np.array([before.log_evidence, after.log_evidence]),
            np.float64(math.log(mismatch) if mismatch else -math.inf),
            np.logaddexp.reduce(log_gaps + before.log_likelihoods),
            np.float64(token_shift),
        )
        return Shift(*jax.device_put(numbers))

    def alone(self, index: int) -> Law:
        """q~(y | x, path), after the query alone."""
        if self.leak == (0, True):
            return self.after.laws[index]
        query = Prompt([], self.prompt.query)
        return self.scorer.response_laws(query, self.lengths, self.paths)[index]


@final
class View:
    """One world's posterior over the listed paths, and each path's law of the response."""

    def __init__(self, world: World, both: Comparison) -> None:
        self.prior, self.paths, self.table = world.prior, both.paths, None
        scorer = scorer_of(world)
        # A query that depends on the whole path leaves no table of steps by tasks to add up.
        if scorer.roles.by_path:
            self.log_likelihoods = scorer.log_likelihoods(both.prompt, both.paths)
        else:
            self.table = np.asarray(world.step_log_likelihoods(both.prompt))
            self.log_likelihoods = self.table[np.arange(len(self.table)), both.paths].sum(axis=1)
        self.log_prior = np.asarray(world.prior.log_prob(both.paths))
        self.log_joint = self.log_prior + self.log_likelihoods
        self.log_evidence = float(np.logaddexp.reduce(self.log_joint))
        self.posterior = np.exp(self.log_joint - self.log_evidence)
        self.laws = scorer.response_laws(both.prompt, both.lengths, both.paths)
        _responses.require_whole(
            self.laws[self.log_joint > -np.inf], len(both.tokens) + both.length
        )
        self.law: Law = self.posterior @ self.laws

    def separation(self) -> int:
        if self.table is None:
            return min_distance(self.paths[self.log_joint > -np.inf])
        return separation(self.prior, self.table)

    def less(self, target: Law) -> Law:
        """The reader's law less one path's. Only rivals add to it, so it keeps its digits."""
        return self.posterior @ (self.laws - target)


def _pretraining_world(world: World, given: World | AbstractPrior | None) -> World:
    language, steps = world.language, world.prior.steps
    if given is None:
        given = Stationary(np.exp(np.asarray(as_laws(language.log_prior))), steps)
    if isinstance(given, AbstractPrior):  # The language's own tasks, and the same queries.
        given = replaced(world, prior=World(language, given).prior, _step_tasks=())
    if not isinstance(given, World):
        raise TypeError(f"pretraining must be a World or a prior, not {type(given).__name__}.")
    check_comparable(given.language, language)
    if given.prior.steps != steps:
        raise ValueError(f"One world has {given.prior.steps} steps and the other {steps}.")
    if (given.language.vocabulary, given.language.delimiter) != (
        language.vocabulary,
        language.delimiter,
    ):
        raise ValueError("The two worlds need the same vocabulary and the same delimiter.")
    return given
