"""The priors: a pool of labelled items, and bursty prompts from one."""

import math
from typing import Any, ClassVar, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, choice, count, positive, require, spell
from .._arguments.module import replaced
from .._arguments.ours import built_in
from .._arguments.parameters import lawful
from .._arguments.points import UNKNOWN, as_labels, as_pairs, last_of
from .._arguments.tables import (
    Logs,
    TableLike,
    as_array,
    is_traced,
    namespace,
    on_device,
    probability,
)
from .._numerics.draws import as_key
from .._reader.errors import ImpossibleEvidence
from ..extend import Categorical, Reader, Steps, saved_as
from ._bursts import Bursts, count_groupings
from ._items import Items
from ._repeats import Repeats
from ._sampling import LabelledPrompts, Test, drawn

_MOST_PAIRS, _MOST_GROUPS, _MOST_STATE = 2**10, 2**20, 2**23


class AbstractClassificationPrior(Reader):
    input_rank: ClassVar[int | None] = 1

    @property
    def dimension(self) -> int:
        return self._items.dimension

    @property
    def num_labels(self) -> int:
        return len(self._items.places)

    def as_steps(self, x: Any, y: Any, mask: Any = None) -> Steps:
        return self._marked(x, y, mask, query=True)

    def as_history(self, x: Any, y: Any, mask: Any = None) -> Steps:
        return self._marked(x, y, mask, query=False)

    def predict(
        self, x: TableLike, y: TableLike, mask: Any = None, *, throw: bool = True
    ) -> Categorical:
        """The law of each label, given the pairs before it and its own x.

        Args:
            x: `[..., points, dimension]`. The last point is the query.
            y: The labels, `[..., points]`. The query's is not read, and may be -1.
            mask: False at the points to leave out, such as padding. The query is then the last
                point that is True, and the rows after it are NaN.
            throw: Whether a prompt that no items explain is an error, or gives NaN.

        Returns:
            The `.log_probs` and `.probs`, `[..., points, label]`.
        """
        # The reader would also refuse a query's impossible label, which is not to be read.
        law = super().predict(x, y, mask, throw=False).law
        xp = jnp if is_traced(law) else np
        log_density = xp.asarray(law.log_density)
        counted = np.ones(log_density.shape, bool) if mask is None else as_array(mask, "mask")
        is_query, known = last_of(counted), log_density > -np.inf
        if throw and xp is np and (bad := is_query & ~known).any():
            *prompt, query = np.argwhere(bad)[0].tolist()
            point = min(int(np.sum(~np.isnan(log_density[*prompt]))) - 1, query)
            message = self.impossible.format(step=point, sequence=prompt or [0])
            raise ImpossibleEvidence(message, tuple(prompt), point)
        # A masked point has a prediction only if it comes before the query.
        known &= counted | (xp.cumsum(is_query, axis=-1, dtype=np.int32) == 0)
        laws = xp.where(known[..., None], xp.asarray(law.log_probs), np.nan)
        return Categorical(on_device(laws))

    @property
    def _items(self) -> Items:
        return self.process.items

    def _marked(self, x: Any, y: Any, mask: Any, query: bool) -> Steps:
        """A process is told which point is the query by one more entry of x."""
        x, y, mask, _ = as_pairs(x, y, mask, self.dimension)
        marks, xp = last_of(mask) & query, namespace(x, mask)
        is_known = not is_traced(mask) and mask.size and mask.shape[-1] > 1
        if is_known and marks[..., -2].all():  # In regression, that is how a query is hidden.
            raise ValueError(
                "The mask hides the last point of every prompt, which would make the one before it "
                f"the query. If the last is the query, leave it unmasked, with the label "
                f"{UNKNOWN}. If it is padding, cut it off."
            )
        y = as_labels(y, self.num_labels, marks)
        x = xp.concatenate([x, marks[..., None].astype(x.dtype)], axis=-1)
        # An unknown label is masked, so any valid label can stand in for it.
        return Steps(x, namespace(y).maximum(y, 0), mask & (y != UNKNOWN))

    def _sample(self, key: Any, num: int, points: int, burst: int, test: Test) -> LabelledPrompts:
        shape, items = (count(num, "num"), count(points, "points", 1)), lawful(self._items)
        check_size((*shape, self.dimension), "The sample", "Draw it in parts, each with a key.")
        if test is not None:
            choice(test, "test", "new items", "swapped labels", "unshown item")
        if test in ("swapped labels", "unshown item") and not is_traced(items):
            alive = np.flatnonzero(np.asarray(items.log_probs) > -np.inf)
            if len(set(alive if test == "unshown item" else np.asarray(items.labels)[alive])) < 2:
                what = "items" if test == "unshown item" else "labels"
                raise ValueError(f"The test {test!r} needs a pool that has two {what} or more.")
        return drawn(items, self.log_prior, as_key(key), shape, burst, test)


@saved_as(
    "classification-pool",
    settings=["num_labels"],
    logs=["log_probs"],
    arrays=["items", "labels", "variance"],
)
@built_in
@final
class Pool(AbstractClassificationPrior):
    """A list of labelled items, with the prompts of Wurgaft et al. (2025) and their exact reader.

    A point is (item + sqrt(variance / dimension) * standard normal noise) / sqrt(1 + variance),
    and has its item's label. Each point of the context draws an item. The query repeats the item
    of a uniformly drawn point of the context, with new noise.

    It is an `lt.extend.Reader`, so it works under `jit`, `vmap` and `grad`. Its `log_prob` is that
    of the points and the labels together.

    Args:
        items: `[item, dimension]`. The noise suits items whose length is about 1.
        labels: `[item]`, whole numbers from 0.
        variance: The squared length of the noise, on average. It may be 0.
        probs: The probability of each item, uniform by default.
        num_labels: By default, one more than the largest label, and at least 2.

    Example:
        ```python
        prior = lt.classification.Pool([[1.0], [0.9], [-1.0]], [0, 1, 1], variance=0.5)
        print(prior.predict([[0.8], [0.7]], [1, -1]).probs.round(2))  # The query repeats a 1.
        # [[0.5 0.5]
        #  [0.  1. ]]
        ```
    """

    impossible: ClassVar[str] = (
        "No item explains point {step} of prompt {sequence}. Its label must be that of an item "
        "whose probability is above 0, and a query must repeat an item of its context. With a "
        "variance of 0, x must be that item."
    )

    def __init__(
        self,
        items: TableLike,
        labels: TableLike,
        variance: ArrayLike,
        *,
        probs: TableLike | None = None,
        num_labels: int | None = None,
    ) -> None:
        Reader.__init__(self, Repeats(Items(items, labels, variance, probs, num_labels)))

    @classmethod
    def random(
        cls,
        size: int,
        dimension: int = 8,
        variance: float = 0.5,
        *,
        num_labels: int = 2,
        zipf: float = 0.0,
        seed: int = 0,
    ) -> "Pool":
        """A pool of normal items, whose coordinates have the variance 1 / dimension.

        The defaults are Wurgaft et al.'s. Reddy (2024) has 63 dimensions and 32 labels, and his
        epsilon is the root of the variance.

        Args:
            size: The number of items.
            dimension: The size of each.
            variance: As for `Pool`.
            num_labels: The items take the labels in turn, so item k has k mod `num_labels`.
            zipf: Item k has a probability in proportion to (k + 1)^-zipf.
            seed: Fixes the items. A larger pool of the same seed starts with the same ones.

        Returns:
            The pool.
        """
        shape = count(size, "size", 1), count(dimension, "dimension", 1)
        check_size(shape, "The pool", "Use fewer items.", 2**28)
        items = np.random.default_rng(count(seed, "seed")).standard_normal(shape) / shape[1] ** 0.5
        ranks, labels = np.arange(shape[0]), count(num_labels, "num_labels", 2)
        logs = -positive(zipf, "zipf", or_zero=True) * np.log(ranks + 1)
        probs = Logs(logs - np.logaddexp.reduce(logs))
        return cls(items, ranks % labels, variance, probs=probs, num_labels=labels)  # pyright: ignore[reportArgumentType]

    @property
    def items(self) -> Float[Array, "item dimension"]:
        return self._items.items

    @property
    def labels(self) -> Int[Array, " item"]:
        return self._items.labels

    @property
    def variance(self) -> Float[Array, ""]:
        own = self._items.variance  # An optimiser may have taken it past 0.
        return own if not is_traced(own) and own >= 0 else abs(own)

    @property
    def log_probs(self) -> Float[Array, " item"]:
        """The log-probability of each item."""
        return lawful(self._items).log_probs

    def sample(
        self, key: PRNGKeyArray, num: int, points: int, *, test: Test = None
    ) -> LabelledPrompts:
        """Draw prompts, as the reader expects them or as a test of how a model learned.

        Args:
            key: A JAX random key.
            num: The number of prompts.
            points: The pairs in each, the query included.
            test: "new items" has standard normal items, over the root of the dimension, with
                uniform labels. "swapped labels" gives each of the pool's items a wrong label, the
                same one throughout a prompt. Only learning in context can pass those two. In
                "unshown item" the query's item is not in the context, so only learning in the
                weights can pass it.

        Returns:
            `x`, `y` and the `items` behind them.
        """
        return self._sample(key, num, points, 1, test)


@saved_as("classification-bursty", settings=["burst", "pairs"], logs=["log_prior"], parts=["pool"])
@built_in
@final
class Bursty(AbstractClassificationPrior):
    """The bursty prompts of Reddy (2024) and Chan et al. (2022), with their exact reader.

    A bursty context draws `pairs / burst` items from the pool, with replacement, and shows each
    `burst` times, in a random order. Its query repeats one of them. In any other prompt every point
    draws its own item, the query too. `posterior` is over these two kinds, the bursty one first.

    Args:
        pool: The items, which those papers call classes.
        burst: How often an item is shown. It must divide `pairs`.
        pairs: The points in a context. The reader sums over the ways to group them, which for
            most bursts are too many beyond 14 pairs.
        share: The probability that a prompt is bursty.

    Example:
        ```python
        prior = lt.classification.Bursty(lt.classification.Pool.random(64), burst=4, share=0.5)
        x, y, items = prior.sample(jax.random.key(0), 100)
        print(prior.predict(x, y).log_probs.shape)
        # (100, 9, 2)
        ```
    """

    impossible: ClassVar[str] = (
        "No items explain the labels up to point {step} of prompt {sequence}. Each must be that of "
        "an item whose probability is above 0. With share=1, each must also come in whole bursts, "
        "and the query must repeat one. With a variance of 0, x must be an item."
    )

    def __init__(self, pool: Pool, burst: int, *, pairs: int = 8, share: ArrayLike = 1.0) -> None:
        require(pool, Pool, "pool")
        burst, pairs = count(burst, "burst", 1), count(pairs, "pairs", 1)
        if pairs % burst or pairs > _MOST_PAIRS:
            raise ValueError(
                f"pairs is {pairs:,}, and must be a multiple of the burst of {burst:,}, up to "
                f"{_MOST_PAIRS:,}."
            )
        if (ways := count_groupings(pairs, burst)) > (most := _MOST_GROUPS * burst // pairs):
            raise ValueError(
                f"There are {spell(ways)} ways to group {pairs} pairs into bursts of {burst}, and "
                f"the limit is {most:,}. Use fewer pairs, or a burst nearer to 1 or to pairs."
            )
        items, chance = pool.process.items, probability(share, "share")
        shape = math.comb(pairs, burst), max(items.places.shape)
        remedy = "Use fewer pairs, or a smaller pool."
        check_size(shape, "One prompt's table of groups by items", remedy, _MOST_STATE)
        prior = namespace(chance).stack([chance, 1 - chance])
        Reader.__init__(self, Bursts(items, pairs, burst), prior)

    @classmethod
    def from_saved(cls, prior: Any, **settings: Any) -> "Bursty":
        return cls(**settings).with_prior(prior)

    @property
    def pool(self) -> Pool:
        # The constructor would check the items again, and refuse them under `jit`.
        return replaced(Pool([[0.0]], [0], 0.0), _tasks=Repeats(self._items))

    @property
    def burst(self) -> int:
        return self.process.burst

    @property
    def pairs(self) -> int:
        return self.process.pairs

    def as_steps(self, x: Any, y: Any, mask: Any = None) -> Steps:
        steps = super().as_steps(x, y, mask)
        if steps.y.shape[-1] != 1:  # A stream's query comes alone.
            self._require_whole(steps.y.shape[-1])
        return steps

    def sample(
        self, key: PRNGKeyArray, num: int, points: int | None = None, *, test: Test = None
    ) -> LabelledPrompts:
        """Draw prompts, as the reader expects them or as a test of how a model learned.

        Args:
            key: A JAX random key.
            num: The number of prompts.
            points: It can only be one more than `pairs`.
            test: As in `Pool.sample`. With new items or swapped labels, every prompt is bursty.

        Returns:
            `x`, `y` and the `items` behind them.
        """
        self._require_whole(self.pairs + 1 if points is None else count(points, "points"))
        return self._sample(key, num, self.pairs + 1, self.burst, test)

    def _require_whole(self, points: int) -> None:
        if points != self.pairs + 1:
            raise ValueError(
                f"These prompts have {self.pairs + 1} points, which are {self.pairs} pairs and the "
                f"query, not {points}. For others, give Bursty another pairs=."
            )
