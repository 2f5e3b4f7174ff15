"""The priors: Gaussian, a pool, sparse, trees, and mixtures of them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.limits import count, require, spell
from .._arguments.ours import built_in
from .._arguments.tables import (
    TableLike,
    as_parameter,
    check_shape,
    finite,
    is_traced,
    log_table,
    namespace,
)
from .._numerics.draws import categorical, normal
from .._numerics.logspace import HIGHEST
from ..extend import Reader, saved_as
from ._decision_tree import DecisionTree
from ._normal import as_noise, root_of
from ._points import noiseless
from ._prior import AbstractRegressionPrior
from ._tasks import Filtered, Known
from ._trees import AllTrees, count_state

MAX_SUPPORTS = 2**22
_MOST_NONZERO = 256
_MOST_DEPTH, _MOST_STATE = 12, 2**24


class _AbstractOneFamily(AbstractRegressionPrior):
    dimension: int = eqx.field(static=True)

    @property
    def noise(self) -> Float[Array, ""]:
        """The standard deviation of y around the function."""
        return abs(self.process.noise)  # An optimiser may have taken it past 0.

    def _drawn(self, key: PRNGKeyArray, num: int) -> tuple[Any, Array]:
        tasks = self.process.with_tables()
        # A single Gaussian or tree task has no subfamily, and then serves every prompt.
        tasks = tasks.subfamily(categorical(key, self.log_prior, (num,))) or tasks
        return tasks, jnp.broadcast_to(tasks.noise, (num,))


@saved_as("regression-gaussian", arrays=["mean", "_root", "noise"])
@built_in
@final
class Gaussian(_AbstractOneFamily):
    """Normal weights, drawn afresh for every prompt. The posterior mean is ridge regression.

    With no noise it is the least-squares solution that is nearest to the prior's mean.

    Args:
        dimension: The size of x.
        noise: The standard deviation of y around w . x. It may be 0.
        mean: That of the weights: a number, or one for each coordinate.
        covariance: That of the weights: a number, a diagonal, or a positive semi-definite matrix.

    Example:
        ```python
        prior = lt.regression.Gaussian(4, noise=0.0)
        x, y, _ = prior.sample(jax.random.key(0), 1, 6)
        print(prior.predict(x, y).variance[0] == 0)  # Four pairs settle four weights.
        # [False False False False  True  True]
        ```
    """

    def __init__(
        self,
        dimension: int,
        noise: ArrayLike,
        *,
        mean: TableLike = 0.0,
        covariance: TableLike = 1.0,
    ) -> None:
        size = count(dimension, "dimension", 1)
        root, centre = root_of(covariance, size, "covariance"), finite(mean, "mean")
        if centre.shape not in ((), (size,)):
            raise ValueError(f"mean must be a number or [{size}], but has shape {centre.shape}.")
        centre = as_parameter(namespace(centre).broadcast_to(centre, (size,)))
        Reader.__init__(self, Filtered(**_noise(noise), mean=centre, root=root))
        self.dimension = size

    @classmethod
    def from_saved(cls, mean: np.ndarray, _root: np.ndarray, noise: np.ndarray) -> "Gaussian":
        prior = cls(len(mean), noise, mean=mean)
        check_shape(_root, "root", row=len(mean), column=len(mean))
        return eqx.tree_at(lambda x: x.process.root, prior, as_parameter(finite(_root, "root")))

    @property
    def mean(self) -> Float[Array, " dimension"]:
        return self.process.mean

    @property
    def covariance(self) -> Float[Array, "dimension dimension"]:
        return jnp.matmul(self._root, self._root.T, precision=HIGHEST)

    @property
    def _root(self) -> Float[Array, "dimension dimension"]:
        return self.process.root

    def draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        tasks, noise = self._drawn(key, num)
        steps = jnp.matmul(normal(key, (num, self.dimension)), tasks.root.T, precision=HIGHEST)
        return tasks.mean[None] + steps, noise


@saved_as("regression-pool", logs=["log_probs"], arrays=["weights", "noise"])
@built_in
@final
class Pool(_AbstractOneFamily):
    """A fixed list of weight vectors. The posterior mean is the dMMSE of Raventós et al. (2023).

    Args:
        weights: `[task, dimension]`.
        noise: The standard deviation of y around w . x. It may be 0.
        probs: The probability of each task, uniform by default.

    Example:
        ```python
        prior = lt.regression.Pool([[1.0], [-1.0]], noise=0.5)
        print(prior.posterior([[2.0]], [-1.5]).dominant)
        # 1
        ```
    """

    def __init__(
        self, weights: TableLike, noise: ArrayLike, probs: TableLike | None = None
    ) -> None:
        table = finite(weights, "weights")
        check_shape(table, "weights", task=None, dimension=None)
        Reader.__init__(self, Known(**_noise(noise), weights=as_parameter(table)))
        self.dimension, self.log_prior = table.shape[1], _log_probs(probs, len(table))

    @property
    def weights(self) -> Float[Array, "task dimension"]:
        return self.process.weights

    def draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        tasks, noise = self._drawn(key, num)
        return tasks.weights, noise


@saved_as(
    "regression-sparse", settings=["dimension", "nonzero"], logs=["log_uneven"], arrays=["noise"]
)
@built_in
@final
class Sparse(_AbstractOneFamily):
    """A few standard normal weights at uniformly drawn places, as in Garg et al. (2022).

    The reader mixes every possible support exactly, of which there may be 2^22.

    Args:
        dimension: The size of x.
        nonzero: How many weights are not 0.
        noise: The standard deviation of y around w . x. It may be 0.

    Example:
        ```python
        prior = lt.regression.Sparse(6, 2, noise=0.0)
        x, y, weights = prior.sample(jax.random.key(0), 1, 4)
        print((weights[0, prior.supports[prior.posterior(x, y).dominant[0]]] != 0).all())
        # True
        ```
    """

    nonzero: int = eqx.field(static=True)

    def __init__(self, dimension: int, nonzero: int, noise: ArrayLike) -> None:
        size, used = count(dimension, "dimension", 1), count(nonzero, "nonzero", 1)
        if used > min(size, _MOST_NONZERO):
            raise ValueError(f"nonzero is {used}, and at most {min(size, _MOST_NONZERO)} can be.")
        if (number := math.comb(size, used)) > min(MAX_SUPPORTS, 8 * MAX_SUPPORTS // used):
            raise ValueError(
                f"There are {spell(number)} supports of {used} among {size}, which is too many. "
                "Lower nonzero or the dimension."
            )
        listed = itertools.chain.from_iterable(itertools.combinations(range(size), used))
        supports = jax.device_put(np.fromiter(listed, np.int32).reshape(number, used))
        Reader.__init__(self, Filtered(**_noise(noise), supports=supports))
        self.dimension, self.nonzero = size, used

    @classmethod
    def from_saved(cls, uneven: Any = None, **settings: Any) -> "Sparse":
        return cls(**settings) if uneven is None else cls(**settings).with_prior(uneven)

    @property
    def log_uneven(self) -> Float[Array, " task"] | None:
        """`log_probs` if the supports are not equally likely. Only then does a file list them."""
        return None if np.ptp(np.asarray(self.log_prior)) == 0 else self.log_prior

    @property
    def supports(self) -> Int[Array, "task nonzero"]:
        """The coordinates of each task, in lexicographic order."""
        return self.process.supports

    @property
    def error_scale(self) -> float:
        return self.nonzero

    def draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        support_key, value_key = random.split(key)
        tasks, noise = self._drawn(support_key, num)
        values = normal(value_key, (num, self.nonzero))
        zeros = jnp.zeros((num, self.dimension), values.dtype)
        return zeros.at[jnp.arange(num)[:, None], tasks.supports].set(values), noise


@saved_as("regression-trees", settings=["dimension", "depth"], arrays=["noise"])
@built_in
@final
class Trees(_AbstractOneFamily):
    """Random decision trees, as in Garg et al. (2022). The reader sums over all of them exactly.

    Each inner node of a full binary tree tests whether one coordinate is above 0. That coordinate
    is drawn uniformly, and may repeat one from further up. The leaves are standard normal.

    Args:
        dimension: The size of x.
        depth: The number of tests from the root to a leaf. In 20 dimensions it may be 5.
        noise: The standard deviation of y around its leaf. It may be 0.

    Example:
        ```python
        prior = lt.regression.Trees(2, 1, noise=0.0)
        print(prior.predict([[1, 1], [-1, 1], [5, -5]], [0.3, 0.7, 0.3]).mean)
        # [0.   0.15 0.3 ]
        ```
    """

    impossible: ClassVar[str] = (
        "No tree explains y at point {step} of prompt {sequence}. With no noise, all the points "
        "in a leaf have one y. Give the prior a noise, or a greater depth."
    )

    def __init__(self, dimension: int, depth: int, noise: ArrayLike) -> None:
        size, levels = count(dimension, "dimension", 1), count(depth, "depth", 1)
        fits = (x for x in range(_MOST_DEPTH, 0, -1) if count_state(size, x) <= _MOST_STATE)
        if levels > (most := next(fits, 0)):
            raise ValueError(
                f"There are too many trees of depth {levels} to sum. In {size:,} dimensions the "
                f"limit is a depth of {most}, as one prompt may keep {_MOST_STATE:,} numbers and "
                f"no depth may pass {_MOST_DEPTH}. Lower the depth or the dimension."
            )
        Reader.__init__(self, AllTrees(**_noise(noise), dimension=size, depth=levels))
        self.dimension = size

    @classmethod
    def from_saved(cls, **saved: Any) -> "Trees":
        return cls(**saved)  # It need not equal what was saved, whose noise may be below 0.

    @property
    def depth(self) -> int:
        return self.process.depth

    @property
    def error_scale(self) -> float:
        return 1

    @property
    def loss_scale(self) -> float:
        return 1

    def draw(self, key: PRNGKeyArray, num: int) -> tuple[DecisionTree, Array]:
        (test_key, leaf_key), size = random.split(key), 2**self.depth
        tests = random.randint(test_key, (num, size - 1), 0, self.dimension, jnp.int32)
        return DecisionTree(tests, normal(leaf_key, (num, size))), self._drawn(key, num)[1]


@saved_as("regression-mixture", logs=["log_probs"], parts=["priors"])
@built_in
@final
class Mixture(AbstractRegressionPrior):
    """Each prompt comes from one of several priors, which may differ in their noise too.

    Args:
        priors: Of one dimension. They may be mixtures themselves.
        probs: The probability of each, uniform by default.

    Example:
        ```python
        quiet, loud = lt.regression.Gaussian(1, noise=0.1), lt.regression.Gaussian(1, noise=1.0)
        print(lt.regression.Mixture([quiet, loud]).posterior([[1.0], [1.0]], [0.0, 2.0]).dominant)
        # 1
        ```
    """

    def __init__(
        self, priors: Sequence[AbstractRegressionPrior], probs: TableLike | None = None
    ) -> None:
        if not isinstance(priors, list | tuple) or not priors:
            raise TypeError("priors must be a list of at least one prior.")
        for prior in priors:
            require(prior, AbstractRegressionPrior, "Each of priors")
        if len(set(sizes := [prior.dimension for prior in priors])) > 1:
            raise ValueError(f"The priors must have one dimension, but have {sizes}.")
        Reader.__init__(self, priors)
        self.log_prior = _log_probs(probs, len(priors))

    @property
    def priors(self) -> tuple[AbstractRegressionPrior, ...]:
        return self.process

    @property
    def dimension(self) -> int:
        return self.priors[0].dimension

    @property
    def error_scale(self) -> float:
        return float(np.asarray(self.prior) @ [x.error_scale for x in self.priors])

    @property
    def loss_scale(self) -> float:
        return max(x.loss_scale for x in self.priors)

    def draw(self, key: PRNGKeyArray, num: int) -> tuple[Any, Array]:
        part_key, *keys = random.split(key, len(self.priors) + 1)
        # Every part draws for every prompt, as the number that choose it is not known under jit.
        each = [prior.draw(key, num) for prior, key in zip(self.priors, keys, strict=True)]
        chosen = categorical(part_key, self.log_probs, (num,))
        weights, noises = zip(*each, strict=True)
        noise = jnp.stack(noises)[chosen, jnp.arange(num)]
        if any(map(callable, weights)):
            return jax.tree_util.Partial(_of_chosen, chosen, weights), noise
        return jnp.stack(weights)[chosen, jnp.arange(num)], noise


def _of_chosen(chosen: Int[Array, " *num"], each: tuple, x: Any) -> Float[Array, "*num points"]:
    values = jnp.stack([noiseless(weights, jnp.asarray(x, float)) for weights in each])
    return jnp.take_along_axis(values, chosen[None, ..., None], axis=0)[0]


def _noise(noise: Any) -> dict[str, Any]:
    """The deviation, and whether it may be 0."""
    return {"noise": as_noise(noise), "noiseless": is_traced(noise) or not finite(noise, "noise")}


def _log_probs(probs: Any, size: int) -> Float[Array, " task"]:
    return log_table(np.full(size, 1 / size) if probs is None else probs, "probs", task_=size)
