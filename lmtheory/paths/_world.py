"""From prompts to step tables, posteriors and responses."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from .._arguments.limits import check_power, choice, count, require
from .._arguments.module import Module, replaced
from .._arguments.parameters import as_laws, lawful
from .._arguments.tables import (
    Logs,
    TableLike,
    as_parameter,
    entries,
    is_traced,
    log_laws,
    log_table,
    on_device,
)
from .._execution.compiling import compiled
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import bare
from .._language.examples import without_chance_delimiters
from .._language.language import Language
from .._language.naming import in_named_order, task_ids
from .._numerics.logspace import log_normalize, logsumexp
from .._reader.sharding import split_over
from .._tasks.built_in import check_tasks
from .._text.axes import in_order_of, unlabelled
from .._text.batch import Batch, warn_of_length
from .._text.labelled import by_name
from .._text.prompt import Prompt
from .._text.tokens import Tokens, screen
from ..extend import saved_as
from . import _layout, _scoring
from ._arrays import all_paths, as_paths
from ._ending import Ending, unending
from ._layout import Layout, Lengths
from ._listed import AbstractListedPrior, Codebook, ListSolver
from ._posterior import PathPosterior, infer
from ._prior import AbstractPrior, first_impossible, require_tasks, unexplained
from ._prompts import PromptScorer, as_prompts
from ._roles import EVERY_PATH, LISTED_PATHS, Roles, without_queries
from ._separation import feasible, require_values
from ._tasks import HiddenPathTasks, PathTasks

Prompts = Prompt | Sequence[Prompt]

_THEN = " > "


def step_log_likelihoods(
    language: Language, prompt: Prompts | Any, *, steps: int | None = None
) -> Float[Array, "*prompt steps task"]:
    """Entry [j, t] is the log-probability, under task t, of step j of all the demonstrations.

    Each task follows the whole text with its own state, and steps may differ in length. The queries
    are left out, which is exact when their tasks do not depend on the path; `World` includes them.

    Args:
        language: A language of atomic tasks, or one from `World.as_language`, whose atomic tasks
            are then used. If that one shows every step, `prompt` may also be tokens.
        prompt: A `Prompt` with no hidden step, or a list of them.
        steps: Needed only if there is no demonstration.

    Returns:
        The step table, for a prior's `posterior`.
    """
    require(language, Language, "language")
    prompts, tasks = as_prompts(prompt), bare(language.tasks)
    if isinstance(tasks, PathTasks | HiddenPathTasks) and steps not in (None, tasks.roles.steps):
        raise ValueError(f"steps is {steps}, but this language's paths have {tasks.roles.steps}.")
    if isinstance(tasks, PathTasks) and not isinstance(prompts[0], Prompt):
        return _document_tables(tasks, language.encode(prompt))
    if isinstance(tasks, PathTasks | HiddenPathTasks):
        roles = tasks.roles
    else:
        given = None if steps is None else count(steps, "steps", 1)
        roles = Roles((tasks,), None, 0, _layout.count_steps(prompts, given))
    return PromptScorer(language, roles).step_tables(prompt, with_queries=False)


def _document_tables(tasks: PathTasks, tokens: Tokens) -> Float[Array, "*batch steps task"]:
    """The step table of each document, without its queries."""
    warn_of_length(tokens)
    batch = Batch(tokens)
    return batch.per_sequence(_read_documents(lawful(tasks), batch.tokens))


@compiled
def _read_documents(tasks: PathTasks, tokens: Array) -> Float[Array, "batch steps task"]:
    clean, spoilt = screen(tokens, tasks.vocab_size)
    impossible = spoilt[:, -1] | tasks.misplaces_delimiter(clean)
    labels = jnp.broadcast_to(without_queries(tasks.labels(tokens.shape[1])), tokens.shape)
    tables = _scoring.read_sums(tasks.roles, clean, labels)[0].value
    # No task scores a delimiter, so a missing one would leave no trace in the table.
    return jnp.where(impossible[:, None, None], -jnp.inf, tables)


@saved_as("world", parts=["language", "prior", "_roles"])
@final
class World(Module):
    """Atomic tasks and a prior over their paths: Equation 6 of Jiao et al. (2026).

    All demonstrations of a prompt, and the response, follow one path. Each query has a task of its
    own. Delimiters come only between demonstrations, and have probability 1 there, whatever the
    `rate` or the `kinds` of a `Delimited` family. A world stays a law when an optimiser moves its
    arrays.

    Methods take `step_lengths`, one number or one for each step: the number of tokens in a hidden
    step and in a step of the response. If the language has an `eos`, a response may end with it at
    any token, and is then filled up with it. So a long last step gives answers of any length up to
    that. No demonstration can hold `eos`, and a hidden step is summed over the ways that do not
    write it.

    Args:
        language: The atomic tasks, with their names and a delimiter.
        prior: The law of the path. If its tables have labels, as a DataFrame does, they are matched
            to the language's `task_names`.
        query_step: Tie each query's task to the task of this step. By default it is independent.
            With "all" it depends on the whole path, and the prior's paths are then listed.
        query_probs: The law of a query's task. If independent, `[task]`, by default the language's
            prior. If tied, `[the step's task, task]`, by default the identity. With "all", a table
            with one axis for each step before the task's, or a JAX function of the path. Only the
            table can be saved.
        step_tasks: A family for each step, in place of the language's own (Assumption 27).
    """

    language: Language
    prior: AbstractPrior
    _step_tasks: tuple[AbstractTasks, ...]
    _log_query_probs: Float[Array, "row task"] | Callable[[Array], Any] | None
    """None for the default, which follows the language."""
    _query_step: int | None = eqx.field(static=True)

    def __init__(
        self,
        language: Language,
        prior: AbstractPrior,
        *,
        query_step: int | Literal["all"] | None = None,
        query_probs: TableLike | Callable[[Array], Any] | None = None,
        step_tasks: Sequence[AbstractTasks] = (),
    ) -> None:
        require(language, Language, "language")
        require(prior, AbstractPrior, "prior")
        size = language.num_tasks
        require_tasks(prior, size)
        by_path = isinstance(query_step, str) and choice(query_step, "query_step", "all")
        if callable(query_probs) and not by_path:
            raise ValueError('query_probs is a function of the path, so pass query_step="all".')
        if (
            query_step is not None
            and not by_path
            and count(query_step, "query_step") >= prior.steps
        ):
            raise ValueError(f"query_step is {query_step}, but the steps end at {prior.steps - 1}.")
        if len(step_tasks) not in (0, prior.steps):
            raise ValueError(f"step_tasks has {len(step_tasks)} families for {prior.steps} steps.")
        for family in step_tasks:
            check_tasks(family)
            if (family.num_tasks, family.vocab_size) != (size, language.vocab_size):
                raise ValueError("step_tasks need the language's numbers of tasks and of tokens.")
        self.language, tokens, names = language, language.vocabulary, language.task_names
        self.prior = unlabelled(in_order_of(names, "task", prior, "task_names"))
        self._step_tasks = tuple(in_named_order(x, tokens, names) for x in step_tasks)
        table = by_name(query_probs, given_names(language), size, "task", "query_probs")
        if by_path:
            self._log_query_probs = _law_by_path(table, size, prior.steps)
            self._query_step = EVERY_PATH
            return
        if table is None:
            self._log_query_probs = None
        elif query_step is None:
            self._log_query_probs = log_table(table, "query_probs", task_=size)[None]
        else:
            self._log_query_probs = log_table(table, "query_probs", task_=size, task__=size)
        self._query_step = None if query_step is None else int(query_step)

    def step_log_likelihoods(self, prompt: Prompts) -> Float[Array, "*prompt steps task"]:
        """The step table with the queries added, so that a path sums to log q(prompt | path).

        Args:
            prompt: A `Prompt` whose demonstrations have steps.

        Returns:
            The step table, `[..., steps, task]`.
        """
        return scorer_of(self).step_tables(prompt, with_queries=True)

    def posterior(
        self, prompt: Prompts, *, step_lengths: Lengths = 1, throw: bool = True
    ) -> PathPosterior:
        """Which chain of tasks wrote a prompt: q(path | prompt), with its evidence.

        Hidden steps, and queries that depend on the whole path, tie the steps together. Each path
        is then scored in turn, which takes one prompt at a time and a prior of at most 2^20 paths.
        If the tasks reset at the delimiter, each demonstration's hidden tokens are summed out
        alone. If not, those of the whole prompt are summed out jointly.

        Args:
            prompt: A `Prompt` whose demonstrations have steps.
            step_lengths: The tokens in each step of the response, and in each hidden step: one
                number, or one for each step.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            The dominant path, the ambiguity and each step's marginal law.
        """
        scorer, hides = scorer_of(self), isinstance(prompt, Prompt) and _layout.hides_steps(prompt)
        if isinstance(prompt, Prompt) and (hides or scorer.roles.by_path):
            listed = self._reweighted(scorer.pieces(prompt, step_lengths))
            # The list's weights hold the likelihood already, so the step table adds nothing.
            result = infer(listed, np.zeros((self.prior.steps, self.language.num_tasks)))
        else:
            table = scorer.step_tables(prompt, with_queries=True)
            result = self.prior.posterior(table, throw=False)
        if not throw or (index := first_impossible(result)) is None:
            return result
        cause = "however its hidden steps are filled in, no path of the prior can produce it"
        if not hides:  # If the steps alone are at fault, this says how.
            self.prior.posterior(scorer.step_tables(prompt, with_queries=False))
            cause = "its steps are possible, but not together with its queries"
        raise unexplained(index, cause)

    def feasible(
        self, prompt: Prompt, *, step_lengths: Lengths = 1
    ) -> Int[np.ndarray, "path steps"]:
        """The paths of the prior that can produce the prompt, its queries included.

        Their `min_distance` is the separation K of Assumption 24. This runs outside `jit`.

        Args:
            prompt: A `Prompt` whose demonstrations have steps.
            step_lengths: The tokens in each step of the response, and in each hidden step: one
                number, or one for each step.

        Returns:
            Task ids `[path, steps]`.
        """
        listed = self._reweighted(scorer_of(self).pieces(prompt, step_lengths))
        require_values(listed)
        return listed.support(np.ones((self.prior.steps, self.language.num_tasks), bool))

    def all_response_log_probs(
        self, prompt: Prompt, *, step_lengths: Lengths = 1, path: Any = None, throw: bool = True
    ) -> Float[Array, " *response"]:
        """The whole law of the steps y1 ... yL that answer a prompt's query.

        With a `path`, the reader is told it. Costs one evaluation of the evidence for each of the
        V^r responses, of which there may be 2^24.

        Args:
            prompt: A `Prompt` whose demonstrations have steps.
            step_lengths: The tokens in each step of the response, and in each hidden step: one
                number, or one for each step.
            path: The path to tell the reader, as its tasks' names or ids.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            Log-probabilities, with one axis for each token.
        """
        if path is not None:
            told = self._told(path)
            return told.all_response_log_probs(prompt, step_lengths=step_lengths, throw=throw)
        scorer, lengths = scorer_of(self), _layout.step_lengths(step_lengths, self.prior.steps)
        # The earlier pieces are independent of the response given the path, so they are summed
        # once, into the prior, and not for each response.
        *earlier, last = scorer.pieces(prompt, lengths)
        whole = scorer.with_response(last, prompt, lengths)
        if len(last.holes) or scorer.roles.by_path:  # No step table holds all that a path scores.
            listed, kept = self._reweighted(earlier), range(len(last.holes), len(whole.holes))
            log_joint = _scoring.path_log_likelihoods(scorer.roles, whole, listed.paths, kept)
            log_weights = logsumexp(log_joint + listed.log_probs[None])
        else:
            solver = self._reweighted(earlier) if earlier else self.prior.choose_solver()
            log_weights = _scoring.log_evidences(scorer.roles, whole, solver)
        impossible = jnp.all(jnp.isneginf(log_weights))
        if throw and not is_traced(log_weights) and impossible:
            self.posterior(prompt, step_lengths=lengths)  # Raises, with the cause.
        log_probs = jnp.where(impossible, jnp.nan, log_normalize(log_weights))
        return log_probs.reshape((self.language.vocab_size,) * sum(lengths))

    def answer_log_probs(
        self, prompt: Prompt, *, step_lengths: Lengths = 1, path: Any = None, throw: bool = True
    ) -> Float[Array, " *answer"]:
        """The law of the last step of the response, with the earlier ones summed out.

        Args:
            prompt: A `Prompt` whose demonstrations have steps.
            step_lengths: The tokens in each step of the response, and in each hidden step: one
                number, or one for each step.
            path: The path to tell the reader, as its tasks' names or ids.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            Log-probabilities, with one axis for each token of the answer.
        """
        law = self.all_response_log_probs(prompt, step_lengths=step_lengths, path=path, throw=throw)
        shape = law.shape[-_layout.step_lengths(step_lengths, self.prior.steps)[-1] :]
        return logsumexp(law.reshape(-1, *shape), axis=0)

    def as_language(
        self,
        *,
        query_length: int = 1,
        step_lengths: Lengths = 1,
        show: Literal["steps", "answer"] | Sequence[int] = "steps",
        paths: Any = None,
    ) -> Language:
        """This world as a `Language` whose tasks are paths, to sample, train on and score.

        Args:
            query_length: The number of tokens in a query. To have a predictor write the steps, give
                it to `lt.sample_prompts` too, whose queries otherwise hold the steps.
            step_lengths: The number of tokens in each step.
            show: Every step, the last alone, or the steps with these indices. The others are summed
                out into a table, which needs tasks that reset at the delimiter.
            paths: The paths to list, by default the prior's support. They are `.tasks.paths`.

        Returns:
            The language.
        """
        language, steps = self.language, self.prior.steps
        if language.delimiter is None:
            raise ValueError("The language needs a delimiter: wrap its tasks in lt.Delimited.")
        shown = _layout.shown_steps(show, steps)
        lengths = count(query_length, "query_length"), *_layout.step_lengths(step_lengths, steps)
        paths, log_prior = self._listed(paths)
        if not is_traced(log_prior) and np.isneginf(log_prior).all():
            raise ValueError("The prior gives every one of these paths probability zero.")
        roles = self._roles
        if len(shown) == steps:  # The language ends its documents itself.
            roles = replaced(roles, families=tuple(map(unending, roles.families)))
        elif language.eos is not None and steps - 1 not in shown:
            raise ValueError("A hidden last step could end the text unseen, with eos. Show it.")
        tasks = PathTasks(roles, paths, lengths, language.delimiter)
        names, labels = language.task_names, None
        if not is_traced(paths):
            labels = [path_name(names, path) for path in paths.tolist()]
        return Language(
            tasks if len(shown) == steps else HiddenPathTasks(tasks, shown),
            Logs(log_normalize(log_prior)),
            vocabulary=language.vocabulary,
            task_names=labels,
            delimiter=language.delimiter,
            eos=language.eos,
        )

    @property
    def _roles(self) -> Roles:
        """Derived each time, so that `eqx.tree_at` and gradients on `language` take effect."""
        families = tuple(map(without_chance_delimiters, (self.language.tasks, *self._step_tasks)))
        if self.language.eos is not None:
            families = tuple(Ending(family, self.language.eos) for family in families)  # pyright: ignore[reportCallIssue]
        log_probs = self._log_query_probs
        # Tied to a step, None stays None, which `Roles` reads as that step's own task.
        if log_probs is None and self._query_step is None:
            log_probs = as_laws(self.language.log_prior)[None]
        return Roles(families, log_probs, self._query_step or 0, self.prior.steps)

    @classmethod
    def from_saved(cls, language: Language, prior: AbstractPrior, roles: Roles) -> "World":
        world = cls(language, prior)
        require(roles, Roles, "roles")
        sizes = language.num_tasks, language.vocab_size, prior.steps
        if (roles.num_tasks, roles.vocab_size, roles.steps) != sizes:
            raise ValueError("The roles do not fit the language and the prior.")
        log_probs: Any = roles.log_query_probs
        step, step_tasks = roles.query_step, tuple(map(unending, roles.families[1:]))
        if roles.by_path:
            if step == LISTED_PATHS or len(log_probs) != _count_paths(*sizes[::2]):
                raise ValueError("The queries need one law for every path.")
        # A file holds the derived roles. Undoing the default lets the queries follow the language's
        # prior again.
        elif log_probs is not None and np.array_equal(log_probs, language.log_prior[None]):
            log_probs, step = None, None
        elif log_probs is not None and len(log_probs) < language.num_tasks:
            step = None  # One law for all queries, which are then tied to no step.
        return replaced(world, _step_tasks=step_tasks, _log_query_probs=log_probs, _query_step=step)

    def _told(self, path: Any) -> "World":
        certain = Codebook(one_path(self, path)[None], num_tasks=self.language.num_tasks)
        return eqx.tree_at(lambda world: world.prior, self, certain)

    def _listed(self, paths: Any = None) -> tuple[Any, Float[Array, " path"]]:
        """Paths that cover the prior, and their log-probabilities."""
        prior, size = self.prior, self.language.num_tasks
        if paths is not None:
            Codebook(paths, num_tasks=size)  # For its checks.
            paths = as_paths(paths, "paths", prior.steps)
        elif not is_traced(prior):
            paths = feasible(prior)
        elif isinstance(prior, AbstractListedPrior):
            return prior.paths, lawful(prior).log_probs
        else:  # A traced prior's zeros are unknown.
            paths = all_paths(size, prior.steps)
        return paths, prior.log_prob(paths)

    def _reweighted(self, pieces: Sequence[Layout]) -> ListSolver:
        """The listed prior times the likelihood of the pieces, not normalised."""
        paths, log_joint = self._listed()
        for piece in pieces:
            log_joint += _scoring.path_log_likelihoods(self._roles, piece, paths)[0]
        return ListSolver(on_device(paths), log_joint)


def scorer_of(world: World) -> PromptScorer:
    """For the shifts and the theorems, which need a world's likelihoods apart from its prior."""
    return PromptScorer(world.language, world._roles)  # noqa: SLF001  (users see no roles)


def given_names(language: Language) -> tuple[str, ...] | None:
    """The tasks' names, or None where `task_names` only counts them."""
    return language._task_names  # noqa: SLF001  (no public member tells the two apart)


def path_name(task_names: Sequence[str], path: Sequence[int]) -> str:
    """The name that `one_path` reads back."""
    return _THEN.join(task_names[task] for task in path)


def one_path(world: World, path: Any) -> Any:
    """The task ids of a path that is given by ids, by names, or as `as_language` names it."""
    language = world.language
    if isinstance(path, str):
        path = path.split(_THEN)
    if isinstance(path, list | tuple) and any(isinstance(task, str) for task in path):
        path = task_ids(path, language.task_names, language.num_tasks, len(path))
    ids = as_paths(path, "path", world.prior.steps, language.num_tasks)
    if ids.ndim != 1:
        raise ValueError(f"path must be one path, but has shape {ids.shape}.")
    return ids


def _count_paths(num_tasks: int, steps: int) -> int:
    return check_power(num_tasks, steps, "paths", "Give query_probs as a function.", 2**26)


def _law_by_path(given: Any, size: int, steps: int) -> Any:
    """A function that `jit` can take as part of a world, or the logs of a row for every path."""
    if given is None:
        raise ValueError('query_step="all" needs query_probs, the law of a query\'s task by path.')
    if callable(given):
        shape = jax.eval_shape(
            lambda path: jnp.asarray(given(path)), np.zeros(steps, np.int32)
        ).shape
        if shape != (size,):
            raise ValueError(f"query_probs must return [task={size}], but returns shape {shape}.")
        # A bare function would be a leaf that `jit` refuses. A `Partial` keeps it in the tree's
        # structure.
        return given if isinstance(given, eqx.Module) else jax.tree_util.Partial(given)
    table = entries(given, "query_probs")
    if table.shape != (size,) * (steps + 1):
        raise ValueError(
            f"query_probs needs an axis of {size} tasks for each of the {steps} steps, and one for "
            f"the query's task, but has shape {table.shape}."
        )
    return as_parameter(log_laws(table, given, "query_probs").reshape(-1, size))


@split_over.register
def _(world: World, mesh: Mesh) -> World:
    return replaced(world, prior=split_over(world.prior, mesh))
