"""What every prior over regression tasks can do."""

import abc
from types import EllipsisType
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._execution.options import Execution
from .._inference.errors import ImpossibleEvidence
from .._inference.posterior import Posterior, summarize
from .._numerics.compiling import compiled
from .._numerics.devices import in_force
from .._numerics.draws import as_key
from .._numerics.laws import Lawful, lawful
from .._numerics.limits import check_size, count
from .._numerics.logspace import HIGHEST, float_dtype
from .._numerics.sums import RunningSum
from .._numerics.tables import TableLike, as_array, as_table, check_shape, is_traced
from ._mixing import Forecast, Likelihoods
from ._normal import as_noise, normal, root_of
from ._points import Points, Prediction, Prompts, as_points, each_prompt
from ._training import Lessons


class AbstractRegressionPrior(Lawful):
    """A law of the weights w and the noise, with its exact Bayes reader.

    Methods take `x` `[..., points, dimension]` and `y` `[..., points]`, and work under `jit`,
    `vmap` and `grad`. A `mask` of y's shape is False at points to leave out, such as the padding of
    short prompts, or a query whose y is unknown. Such a point is predicted, but not learned from.

    Noiseless data that no task explains raises `lt.ImpossibleEvidence`. With `throw=False`, or
    under a trace, the results from there on are NaN.
    """

    log_probs: eqx.AbstractVar[Float[Array, " task"]]
    dimension: eqx.AbstractVar[int]

    @property
    def num_tasks(self) -> int:
        """What `posterior` is over: the pool's tasks, the supports, or the parts of a mixture."""
        return len(self.log_probs)

    @property
    def mesh(self) -> Mesh | None:
        """The devices over which `lt.shard` split the tasks."""
        return self._run.mesh

    def predict(
        self, x: TableLike, y: TableLike, mask: Any = None, *, throw: bool = True
    ) -> Prediction:
        """The law of each y, given the pairs before it and its own x.

        Args:
            x: The inputs.
            y: The outputs.
            mask: Which points count; by default all.
            throw: Whether impossible data is an error, or gives NaN.

        Returns:
            The mean, the variance and the log-density of the observed y, each `[..., points]`.

        Example:
            ```python
            prior = lt.regression.Gaussian(1, noise=1.0)
            print(prior.predict([[1.0], [2.0]], [3.0, 5.0]).mean)
            # [0. 3.]
            ```
        """
        result = self._each(_predict, x, y, mask)
        if throw and not is_traced((self, result)):
            _require_possible(np.asarray(result.log_density))
        return result

    def posterior(
        self, x: TableLike, y: TableLike, mask: Any = None, *, throw: bool = True
    ) -> Posterior:
        """What the reader believes of the task after all the pairs.

        Args:
            x: The inputs.
            y: The outputs.
            mask: Which points count; by default all.
            throw: Whether impossible data is an error, or gives NaN.

        Returns:
            The posterior over `num_tasks` tasks, with the dominant one and the ambiguity.
        """
        batch = as_table(y, "y", may_be_empty=True).shape[:-1]
        check_size((*batch, self.num_tasks), "The result", "Pass fewer prompts.")
        result = self._each(_posterior, x, y, mask)
        if throw and not is_traced((self, result)) and not np.asarray(result.possible).all():
            self.predict(x, y, mask)  # It names the point.
        return result

    def sample(
        self,
        key: PRNGKeyArray,
        num: int,
        points: int,
        *,
        x: TableLike | None = None,
        x_covariance: TableLike = 1.0,
        noise: ArrayLike | None = None,
    ) -> Prompts:
        """Draw prompts: for each, weights from the prior, and then its pairs.

        The options shift the prompts away from what the reader expects.

        Args:
            key: A JAX random key.
            num: The number of prompts.
            points: The pairs in each.
            x: Your own inputs, `[num, points, dimension]`, such as features of other numbers.
            x_covariance: That of normal inputs: a number to scale them, or a vector or a matrix to
                skew them. The scale is its root.
            noise: The deviation of the noise, in place of the prior's.

        Returns:
            `x`, `y` and the true `weights`.
        """
        shape = count(num, "num"), count(points, "points"), self.dimension
        check_size(shape, "The sample", "Draw it in parts, each with its own key.")
        root = root_of(x_covariance, self.dimension, "x_covariance")
        if x is not None:
            x = as_table(x, "x", may_be_empty=True)
            check_shape(x, "x", num=num, points=points, dimension=self.dimension)
            x = as_points(x, np.zeros(shape[:2])).x
        return _sample(
            lawful(self), as_key(key), shape, x, root, None if noise is None else as_noise(noise)
        )

    @abc.abstractmethod
    def with_execution(self, *, memory_budget: int | EllipsisType = ...) -> Self:
        """The same prior, with so many bytes for work on pairs of a prompt and a task.

        Args:
            memory_budget: On each device, 512 MiB at first. If it is not given, it stays.

        Returns:
            A prior with the same answers.
        """

    @property
    @abc.abstractmethod
    def _run(self) -> Execution: ...

    @property
    @abc.abstractmethod
    def _effort(self) -> int:
        """About the operations that one point takes."""

    @property
    def _scale(self) -> float:
        """What errors are divided by, so that guessing 0 has an error of about 1."""
        return self.dimension

    @abc.abstractmethod
    def _draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        """Weights `[num, dimension]`, and the deviation of each prompt's noise."""

    @abc.abstractmethod
    def _forecast(self, points: Points, eps: float) -> Forecast: ...

    @abc.abstractmethod
    def _likelihoods(self, points: Points, eps: float) -> Likelihoods: ...

    def _training_data(self, model: Any, reference: Any, *sizes: Any) -> Lessons:
        if reference is not None and not isinstance(reference, AbstractRegressionPrior):
            raise TypeError("For regression, reference must be a prior of lt.regression.")
        return Lessons(self, model, *sizes)

    def _each(self, function: Any, x: Any, y: Any, mask: Any) -> Any:
        if self.mesh is not None:
            in_force(self.mesh)
        # Data that was made in float32 is exact only to float32's rounding.
        points, prior = as_points(x, y, mask, self.dimension), lawful(self)
        kinds = [as_array(each, "x or y").dtype for each in (x, y)]
        floats = [kind for kind in (*kinds, float_dtype()) if jnp.issubdtype(kind, jnp.floating)]
        eps = max(float(jnp.finfo(kind).eps) for kind in floats)
        alone = is_traced(self) or bool(self.mesh)
        return each_prompt(lambda flat: function(prior, flat, eps), points, self._effort, alone)


@compiled
def _predict(prior: AbstractRegressionPrior, points: Points, eps: float) -> Prediction:
    _, mean, variance, log_density, _ = prior._forecast(points, eps)
    lost = jnp.pad(~(log_density > -jnp.inf), ((0, 0), (1, 0)))[:, :-1]
    return Prediction(*(jnp.where(lost, jnp.nan, x) for x in (mean, variance, log_density)))


@compiled
def _posterior(prior: AbstractRegressionPrior, points: Points, eps: float) -> Posterior:
    logs, hits = prior._likelihoods(points, eps)
    log_joint: RunningSum = logs.add(prior.log_probs[None])
    return summarize(Likelihoods(log_joint, hits).leading()[0])


@compiled
def _sample(
    prior: AbstractRegressionPrior, key: PRNGKeyArray, shape: tuple, x: Any, root: Array, noise: Any
) -> Prompts:
    task_key, x_key, noise_key = random.split(key, 3)
    weights, own = prior._draw(task_key, shape[0])
    x = jnp.matmul(normal(x_key, shape), root.T, precision=HIGHEST) if x is None else x
    noise = own[:, None] if noise is None else noise
    y = jnp.sum(x * weights[:, None], axis=2) + noise * normal(noise_key, shape[:2])
    return Prompts(x, y, weights)


def _require_possible(log_density: np.ndarray) -> None:
    if (log_density > -np.inf).all():
        return
    *prompt, point = np.argwhere(~(log_density > -np.inf))[0].tolist()
    raise ImpossibleEvidence(
        f"No task explains y at point {point} of prompt {prompt or [0]}. With no noise, y must be "
        "w . x to within rounding, so give the prior a noise if y is noisy or was rounded, and "
        "centre x if its columns are collinear to within rounding. With a noise, the squares of "
        "these values overflow.",
        tuple(prompt),
        point,
    )
