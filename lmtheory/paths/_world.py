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
)
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import bare
from .._language.language import Language
from .._language.naming import in_named_order
from .._numerics.logspace import log_normalize, logsumexp
from .._reader.errors import ImpossibleEvidence
from .._reader.sharding import split_over
from .._storage.saving import saved_as
from .._tasks.built_in import check_tasks
from .._tasks.delimited import without_chance_delimiters
from .._text.axes import in_order_of, unlabelled
from .._text.prompt import Prompt
from . import _layout, _scoring
from ._arrays import all_paths, as_paths
from ._ending import Ending, unending
from ._layout import HOLE, Layout
from ._listed import AbstractListedPrior, Codebook
from ._posterior import PathPosterior
from ._prior import AbstractPrior, unexplained
from ._roles import EVERY_PATH, IGNORED, LISTED_PATHS, QUERY, Roles
from ._separation import feasible
from ._tasks import HiddenPathTasks, PathTasks

Prompts = Prompt | Sequence[Prompt]
Lengths = int | Sequence[int]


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
    prompts, tasks = _as_list(prompt), bare(language.tasks)
    if isinstance(tasks, PathTasks | HiddenPathTasks) and steps not in (None, tasks.roles.steps):
        raise ValueError(f"steps is {steps}, but this language's paths have {tasks.roles.steps}.")
    if isinstance(tasks, PathTasks) and not isinstance(prompts[0], Prompt):
        return tasks.step_tables(language.encode(prompt))
    if isinstance(tasks, PathTasks | HiddenPathTasks):
        roles = tasks.roles
    else:
        given = None if steps is None else count(steps, "steps", 1)
        roles = Roles((tasks,), None, 0, _layout.count_steps(prompts, given))
    return step_tables(language, roles, prompt, with_queries=False)


@saved_as("world", parts=["language", "prior", "_roles"])
@final
class World(Module):
    """Atomic tasks and a prior over their paths: Equation 6 of Jiao et al. (2026).

    All demonstrations of a prompt, and the response, follow one path. Each query has a task of its
    own. Delimiters come only between demonstrations, and have probability 1 there.

    Methods take `step_lengths`, one number or one for each step: the number of tokens in a hidden
    step and in a step of the response. If the language has an `eos`, a response may end with it at
    any token, and is then filled up with it.

    Args:
        language: The atomic tasks, with their names and a delimiter.
        prior: The law of the path.
        query_step: Tie each query's task to the task of this step. By default it is independent.
            With "all" it depends on the whole path, and the prior's paths are then listed.
        query_probs: The law of a query's task. If independent, `[task]`, by default the language's
            prior. If tied, `[the step's task, task]`, by default the identity. With "all", a table
            with one axis for each step before the task's, or a JAX function of the path.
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
        prior._check_tasks(size)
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
        table = language._by_task(query_probs, "query_probs")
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
        return step_tables(self.language, self._roles, prompt, with_queries=True)

    def posterior(
        self, prompt: Prompts, *, step_lengths: Lengths = 1, throw: bool = True
    ) -> PathPosterior:
        """Which chain of tasks wrote a prompt: q(path | prompt), with its evidence.

        Hidden steps, and queries that depend on the whole path, tie the steps together. Each path
        is then scored in turn, which takes one prompt at a time and a prior of at most 2^20 paths.

        Args:
            prompt: A `Prompt` whose demonstrations have steps.
            step_lengths: The tokens in each step of the response, and in each hidden step: one
                number, or one for each step.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            The dominant path, the ambiguity and each step's marginal law.
        """
        hides = isinstance(prompt, Prompt) and _layout.hides_steps(prompt)
        if isinstance(prompt, Prompt) and (hides or self._roles.by_path):
            prior = self._reweighted(self._pieces(prompt, step_lengths))
            table = np.zeros((prior.steps, prior.num_tasks))
        else:
            prior, table = self.prior, self.step_log_likelihoods(prompt)
        try:
            return prior.posterior(table, throw=throw)
        except ImpossibleEvidence as error:
            sequence = error.sequence
        cause = "however its hidden steps are filled in, no path of the prior can produce it"
        if not hides:  # If the steps alone are at fault, this says how.
            self.prior.posterior(
                step_tables(self.language, self._roles, prompt, with_queries=False)
            )
            cause = "its steps are possible, but not together with its queries"
        raise unexplained(sequence, cause)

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
        return feasible(self._reweighted(self._pieces(prompt, step_lengths)))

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
            path: The path to tell the reader.
            throw: Whether impossible input is an error, or is marked with NaN.

        Returns:
            Log-probabilities, with one axis for each token.
        """
        world = self if path is None else self._told(path)
        lengths = _layout.step_lengths(step_lengths, self.prior.steps)
        *earlier, last = world._pieces(prompt, lengths)
        whole = self._with_response(last, prompt, lengths)
        prior = world._reweighted(earlier) if earlier else world.prior
        if len(last.holes) or self._roles.by_path:  # No step table holds all that a path scores.
            paths, log_prior = (prior.paths, prior.log_probs) if earlier else world._listed()  # pyright: ignore[reportAttributeAccessIssue]
            kept = range(len(last.holes), len(whole.holes))
            log_joint = _scoring.path_log_likelihoods(self._roles, whole, paths, kept)
            log_weights = logsumexp(log_joint + log_prior[None])
        else:
            log_weights = _scoring.log_evidences(self._roles, whole, prior)
        impossible = jnp.all(jnp.isneginf(log_weights))
        if throw and not is_traced(log_weights) and impossible:
            world.posterior(prompt, step_lengths=lengths)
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
            path: The path to tell the reader.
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
            query_length: The number of tokens in a query.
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
            labels = [" > ".join(names[task] for task in path) for path in paths.tolist()]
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
        elif log_probs is not None and np.array_equal(log_probs, language.log_prior[None]):
            log_probs, step = None, None
        elif log_probs is not None and len(log_probs) < language.num_tasks:
            step = None  # One law for all queries, which are then tied to no step.
        return replaced(world, _step_tasks=step_tasks, _log_query_probs=log_probs, _query_step=step)

    def _with_response(self, text: Layout, prompt: Prompt, lengths: Sequence[int]) -> Layout:
        query = self.language.encode(prompt.query)
        self._roles.check_example_length(len(query) + sum(lengths), "The query with its response")
        return Layout.join([text, *(Layout.of([HOLE] * n, j) for j, n in enumerate(lengths))])

    def _response_laws(
        self, prompt: Prompt, lengths: Sequence[int], paths: np.ndarray
    ) -> Float[np.ndarray, "path response"]:
        """q(y | prompt, path) with every step shown, also if the path cannot give the prompt."""
        (text,) = self._pieces(prompt, lengths)
        unscored = Layout(text.tokens, np.full_like(text.roles, IGNORED))
        whole = self._with_response(unscored, prompt, lengths)
        kept = range(sum(lengths))
        return np.exp(_scoring.path_log_likelihoods(self._roles, whole, paths, kept)).T

    def _path_log_likelihoods(
        self, prompt: Prompt, paths: np.ndarray
    ) -> Float[np.ndarray, " path"]:
        """log q(prompt | path), with every step shown."""
        (text,) = self._pieces(prompt, 1)
        return np.asarray(_scoring.path_log_likelihoods(self._roles, text, paths)[0])

    def _told(self, path: Any) -> "World":
        path = as_paths(path, "path", self.prior.steps, self.language.num_tasks)
        certain = Codebook(path[None], num_tasks=self.language.num_tasks)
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

    def _pieces(self, prompt: Prompt, lengths: Lengths) -> list[Layout]:
        """The prompt in parts whose holes can be summed out apart. The last ends with the query."""
        steps = _layout.count_steps([prompt], self.prior.steps)
        examples = _layout.examples(
            self.language, self._roles, prompt, _layout.step_lengths(lengths, steps)
        )
        if not self._roles.resets:
            return [Layout.join(examples)]
        whole = [example for example in examples if not len(example.holes)]
        return [*(example for example in examples if len(example.holes)), Layout.join(whole)]

    def _reweighted(self, pieces: Sequence[Layout]) -> Codebook:
        """The listed prior times the likelihood of the pieces, not normalised."""
        paths, log_joint = self._listed()
        for piece in pieces:
            log_joint += _scoring.path_log_likelihoods(self._roles, piece, paths)[0]
        uniform = Codebook(paths, num_tasks=self.language.num_tasks)
        return replaced(lawful(uniform), log_probs=log_joint)  # A twin is read as it is.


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
        return given if isinstance(given, eqx.Module) else jax.tree_util.Partial(given)
    table = entries(given, "query_probs")
    if table.shape != (size,) * (steps + 1):
        raise ValueError(
            f"query_probs needs an axis of {size} tasks for each of the {steps} steps, and one for "
            f"the query's task, but has shape {table.shape}."
        )
    return as_parameter(log_laws(table, given, "query_probs").reshape(-1, size))


def step_tables(language: Language, roles: Roles, prompt: Any, *, with_queries: bool) -> Array:
    if isinstance(prompt, list | tuple) and not prompt:
        raise ValueError("The list of prompts is empty.")
    prompts = _as_list(prompt)
    _layout.count_steps(prompts, roles.steps)
    if roles.by_path and with_queries:
        raise ValueError(
            "Queries that depend on the whole path fit in no step table. World.posterior takes "
            "them one prompt at a time, and lt.paths.step_log_likelihoods leaves them out."
        )
    if roles.by_path:
        roles = replaced(roles, log_query_probs=None, query_step=0)
    layouts = []
    for one in prompts:
        if _layout.hides_steps(one):
            raise ValueError(
                "A hidden step ties the steps together, so this prompt has no step table. "
                "World.posterior sums it out for each path, one prompt at a time."
            )
        tokens, labels = Layout.join(_layout.examples(language, roles, one, ()))
        layouts.append(
            Layout(tokens, labels if with_queries else np.where(labels == QUERY, IGNORED, labels))
        )
    tables = _scoring.tables(roles, layouts)
    return tables[0] if isinstance(prompt, Prompt) else tables


def _as_list(prompt: Any) -> list[Any]:
    return list(prompt) if isinstance(prompt, list | tuple) and prompt else [prompt]


@split_over.register
def _(world: World, mesh: Mesh) -> World:
    return replaced(world, prior=split_over(world.prior, mesh))
