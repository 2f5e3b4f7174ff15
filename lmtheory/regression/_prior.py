"""What every prior over regression tasks can do."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.parameters import lawful
from .._arguments.points import as_pairs, as_points
from .._arguments.tables import TableLike, as_table, check_shape
from .._execution.compiling import compiled
from .._numerics.draws import as_key, normal
from .._numerics.logspace import HIGHEST
from ..extend import Reader, Steps
from ._normal import as_noise, root_of
from ._points import Prediction, Prompts, noiseless


class AbstractRegressionPrior(Reader):
    """A law of the function behind a prompt and of its noise, with its exact Bayes reader.

    Methods take `x` `[..., points, dimension]` and `y` `[..., points]`, and work under `jit`,
    `vmap` and `grad`. A `mask` of y's shape is False at points to leave out, such as the padding of
    short prompts, or a query whose y is unknown. Such a point is predicted, but not learned from.

    Noiseless data that no task explains raises `lt.ImpossibleEvidence`. With `throw=False`, or
    under a trace, the results from there on are NaN.

    It is an `lt.extend.Reader`. For a prior of your own, subclass it with a process whose laws are
    `Normal` or `Moments`, and give `dimension` and `draw`.
    """

    dimension: eqx.AbstractVar[int]
    input_rank: ClassVar[int | None] = 1
    impossible: ClassVar[str] = (
        "No task explains y at point {step} of prompt {sequence}. With no noise, y must be w . x "
        "to within rounding, so give the prior a noise if y is noisy or was rounded, and centre x "
        "if its columns are collinear to within rounding. With a noise, the squares of these "
        "values overflow."
    )

    @property
    def log_probs(self) -> Float[Array, " task"]:
        """The logs of the prior, over the pool's tasks, the supports, or a mixture's parts."""
        return self.log_prior

    @property
    def error_scale(self) -> float:
        """What squared errors are divided by, so that guessing 0 has an error of about 1."""
        return self.dimension

    @property
    def loss_scale(self) -> float:
        """What training divides squared errors by: the dimension, or 1 for trees."""
        return self.dimension

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, num: int) -> tuple[Any, Array]:
        """Draw tasks, as `sample` does for its prompts.

        Args:
            key: A JAX random key.
            num: How many.

        Returns:
            Weights `[num, dimension]`, and the standard deviation of the noise under each. In place
            of weights it may give a module that maps x `[num, points, dimension]` to y.
        """

    def as_steps(self, x: Any, y: Any, mask: Any = None) -> Steps:
        return Steps(*as_pairs(x, y, mask, self.dimension))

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
        law, log_density = super().predict(x, y, mask, throw=throw)
        return Prediction(law.mean, law.variance, log_density)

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


@compiled
def _sample(
    prior: AbstractRegressionPrior, key: PRNGKeyArray, shape: tuple, x: Any, root: Array, noise: Any
) -> Prompts:
    task_key, x_key, noise_key = random.split(key, 3)
    weights, own = prior.draw(task_key, shape[0])
    x = jnp.matmul(normal(x_key, shape), root.T, precision=HIGHEST) if x is None else x
    noise = own[:, None] if noise is None else noise
    y = noiseless(weights, x) + noise * normal(noise_key, shape[:2])
    return Prompts(x, y, weights)
