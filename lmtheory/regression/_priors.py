"""The priors: Gaussian, a pool, sparse, and mixtures of them."""

import itertools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._execution.options import Execution
from .._execution.placement import split
from .._numerics.devices import place
from .._numerics.draws import categorical
from .._numerics.laws import LAWS, as_laws
from .._numerics.limits import count, require, spell
from .._numerics.logspace import HIGHEST, float_dtype
from .._numerics.module import replaced
from .._numerics.sums import add_up
from .._numerics.tables import TableLike, as_parameter, check_shape, is_traced, log_table, namespace
from .._storage.saving import saved_as
from . import _mixing
from ._mixing import Forecast, Likelihoods
from ._normal import as_noise, finite, normal, root_of
from ._points import Points
from ._prior import AbstractRegressionPrior
from ._tasks import Known, Normal

MAX_SUPPORTS = 2**22
_MOST_NONZERO = 256


class _AbstractOneFamily(AbstractRegressionPrior):
    _tasks: Any
    log_probs: Float[Array, " task"] = eqx.field(metadata=LAWS)
    dimension: int = eqx.field(static=True)
    _execution: Execution = eqx.field(static=True, repr=False)

    def _set(self, tasks: Known | Normal, dimension: int, probs: Any = None) -> None:
        self._tasks, self.dimension, self._execution = tasks, dimension, Execution()
        self.log_probs = _log_probs(probs, tasks.num_tasks)

    @property
    def noise(self) -> Float[Array, ""]:
        """The standard deviation of y around w . x."""
        return abs(self._tasks.noise)  # An optimiser may have taken it past 0.

    def with_execution(self, *, memory_budget: int | EllipsisType = ...) -> Self:
        if memory_budget is ...:
            return self
        budget = count(memory_budget, "memory_budget", 1)
        return replaced(self, _execution=self._execution._replace(memory_budget=budget))

    @property
    def _run(self) -> Execution:
        return self._execution

    @property
    def _effort(self) -> int:
        return 2 * self.num_tasks * self._tasks.lane

    @property
    def _whole(self) -> Any:
        placement = self._execution.placement
        return placement.whole(self._tasks) if placement else self._tasks

    def _sharded(self, mesh: Mesh) -> Self:
        tasks, placement = split(self._whole, mesh)
        run, log_probs = self._execution._replace(placement=placement), place(self.log_probs, mesh)
        return replaced(self, _tasks=tasks, log_probs=log_probs, _execution=run)

    def _forecast(self, points: Points, eps: float) -> Forecast:
        return _mixing.forecast(*self._cast, points, eps, self._execution)

    def _likelihoods(self, points: Points, eps: float) -> Likelihoods:
        return _mixing.likelihoods(*self._cast, points, eps, self._execution)

    @property
    def _cast(self) -> tuple[Any, Array]:
        """In the dtype that inference runs in."""
        parts = self._tasks, self.log_probs
        return jax.tree.map(
            lambda x: x.astype(float_dtype()) if eqx.is_inexact_array(x) else x, parts
        )

    def _draw_tasks(self, key: PRNGKeyArray, num: int) -> tuple[Any, Array]:
        tasks = self._cast[0].subfamily(categorical(key, self.log_probs, (num,))) or self._cast[0]
        return tasks, jnp.broadcast_to(tasks.noise, (num,))


@saved_as("regression-gaussian", arrays=["mean", "_root", "noise"])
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
        self._set(Normal(centre, root, None, *_noise(noise)), size)

    @classmethod
    def _restore(cls, mean: np.ndarray, _root: np.ndarray, noise: np.ndarray) -> "Gaussian":
        prior = cls(len(mean), noise, mean=mean)
        check_shape(_root, "root", row=len(mean), column=len(mean))
        return replaced(
            prior, _tasks=replaced(prior._tasks, root=as_parameter(finite(_root, "root")))
        )

    @property
    def mean(self) -> Float[Array, " dimension"]:
        return self._tasks.mean

    @property
    def covariance(self) -> Float[Array, "dimension dimension"]:
        return jnp.matmul(self._root, self._root.T, precision=HIGHEST)

    @property
    def _root(self) -> Float[Array, "dimension dimension"]:
        return self._tasks.root

    def _draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        tasks, noise = self._draw_tasks(key, num)
        steps = jnp.matmul(normal(key, (num, self.dimension)), tasks.root.T, precision=HIGHEST)
        return tasks.mean[None] + steps, noise


@saved_as("regression-pool", logs=["log_probs"], arrays=["weights", "noise"])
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
        self._set(Known(as_parameter(table), *_noise(noise)), table.shape[1], probs)

    @property
    def weights(self) -> Float[Array, "task dimension"]:
        return self._whole.weights

    def _draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        tasks, noise = self._draw_tasks(key, num)
        return tasks.weights, noise


@saved_as("regression-sparse", settings=["dimension", "nonzero"], arrays=["noise"])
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
        parts = as_parameter(np.zeros(used)), as_parameter(np.eye(used)), supports
        self._set(Normal(*parts, *_noise(noise)), size)

    @property
    def nonzero(self) -> int:
        return self._tasks.supports.shape[1]

    @property
    def supports(self) -> Int[Array, "task nonzero"]:
        """The coordinates of each task, in lexicographic order."""
        return self._whole.supports

    @property
    def _scale(self) -> float:
        return self.nonzero

    def _twin(self) -> Self:
        # Only the noise is a parameter. The other arrays are read as they are drawn and saved.
        twin, root = super()._twin(), self._tasks.root
        identity = jnp.eye(self.nonzero, dtype=root.dtype)
        tasks = replaced(self._tasks, mean=jnp.zeros_like(root[0]), root=identity)
        even = jnp.full_like(self.log_probs, -math.log(self.num_tasks))
        return replaced(twin, _tasks=tasks, log_probs=even)

    def _draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        support_key, value_key = random.split(key)
        (tasks, noise), values = (
            self._draw_tasks(support_key, num),
            normal(value_key, (num, self.nonzero)),
        )
        zeros = jnp.zeros((num, self.dimension), values.dtype)
        return zeros.at[jnp.arange(num)[:, None], tasks.supports].set(values), noise


@saved_as("regression-mixture", logs=["log_probs"], parts=["priors"])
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

    priors: tuple[AbstractRegressionPrior, ...]
    log_probs: Float[Array, " part"] = eqx.field(metadata=LAWS)

    def __init__(
        self, priors: Sequence[AbstractRegressionPrior], probs: TableLike | None = None
    ) -> None:
        if not isinstance(priors, list | tuple) or not priors:
            raise TypeError("priors must be a list of at least one prior.")
        for prior in priors:
            require(prior, AbstractRegressionPrior, "Each of priors")
        if len(set(sizes := [prior.dimension for prior in priors])) > 1:
            raise ValueError(f"The priors must have one dimension, but have {sizes}.")
        self.priors, self.log_probs = tuple(priors), _log_probs(probs, len(priors))

    @property
    def dimension(self) -> int:
        return self.priors[0].dimension

    def with_execution(self, *, memory_budget: int | EllipsisType = ...) -> Self:
        priors = tuple(x.with_execution(memory_budget=memory_budget) for x in self.priors)
        return replaced(self, priors=priors)

    @property
    def _run(self) -> Execution:
        return next((x for x in self.priors if x.mesh), self.priors[0])._run

    @property
    def _effort(self) -> int:
        return sum(prior._effort for prior in self.priors)

    @property
    def _scale(self) -> float:
        return float(np.exp(np.asarray(as_laws(self.log_probs))) @ [x._scale for x in self.priors])

    def _sharded(self, mesh: Mesh) -> Self:
        parts: Any = self.priors
        priors = tuple(prior._sharded(mesh) for prior in parts)
        return replaced(self, priors=priors, log_probs=place(self.log_probs, mesh))

    def _draw(self, key: PRNGKeyArray, num: int) -> tuple[Array, Array]:
        part_key, *keys = random.split(key, len(self.priors) + 1)
        each = [prior._draw(key, num) for prior, key in zip(self.priors, keys, strict=True)]
        chosen = categorical(part_key, self.log_probs, (num,)), jnp.arange(num)
        return jax.tree.map(lambda *x: jnp.stack(x)[chosen], *each)

    def _forecast(self, points: Points, eps: float) -> Forecast:
        parts, log_probs = self._parts(points, eps), self.log_probs.astype(float_dtype())
        parts = [x._replace(log_mass=x.log_mass + p) for x, p in zip(parts, log_probs, strict=True)]
        return _mixing.combined(parts, points.mask)

    def _likelihoods(self, points: Points, eps: float) -> Likelihoods:
        each = jax.tree.map(lambda *x: jnp.stack(x, axis=-1), *self._parts(points, eps))
        logs = add_up(lambda x: jnp.sum(x, axis=1), each.log_density, max(points.y.shape[1], 1))
        return Likelihoods(logs, jnp.sum(each.hits, axis=1, dtype=jnp.int32))

    def _parts(self, points: Points, eps: float) -> list[Forecast]:
        return [prior._forecast(points, eps) for prior in self.priors]


def _noise(noise: Any) -> tuple[Array, bool]:
    """The deviation, and whether it may be 0."""
    return as_noise(noise), is_traced(noise) or not finite(noise, "noise")


def _log_probs(probs: Any, size: int) -> Float[Array, " task"]:
    return log_table(np.full(size, 1 / size) if probs is None else probs, "probs", task_=size)
