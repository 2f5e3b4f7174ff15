"""What a generator of cases draws from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from ..._arguments.limits import check_size, count, counts, require
from ..._language.language import Language
from ..._numerics.logspace import safe_log
from ..._tasks.delimited import Delimited
from ..._tasks.ngram import NGramTasks
from ..._text.prompt import Prompt
from ...markov import Source
from ...paths import Codebook, World
from ...paths._arrays import all_paths
from .choices import Integers, Kind, Laws, Reals
from .code import Recipes

Shape = int | Sequence[int]
Options = int | Sequence[int]

_MOST_NUMBERS = 2**20


@final
class Draw:
    """What a generator of cases draws from.

    A search moves and shrinks the values that these methods return, each within its own kind. So a
    law stays a law, and a case stays among those that the generator can give.

    The methods that build a language, a world, a prompt or a source take each size as one number,
    or as several to choose from. List those from the smallest, since a witness shrinks toward the
    first. Such a case cannot be traced, so `search` runs it as plain Python.

    Args:
        values: What the draws are to return, in order. `search` makes its own `Draw`, so this is
            only for running a generator again on the values of a witness.
    """

    def __init__(
        self, values: Iterable[Any] | Callable[[Kind], Any], recipes: Recipes | None = None
    ) -> None:
        self._choose = values if callable(values) else _in_order(values)
        self._call = (recipes or Recipes()).call

    def normal(self, shape: Shape = ()) -> Float[Array, "..."]:
        """Standard normal numbers, cut off at 4 on each side.

        Args:
            shape: The shape of the result.

        Returns:
            The numbers.
        """
        return jax.device_put(self._choose(Reals(_sizes(shape), normal=True)))

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, shape: Shape = ()) -> Array:
        """Numbers between `low` and `high`.

        Args:
            low: The least value.
            high: The greatest.
            shape: The shape of the result.

        Returns:
            The numbers.
        """
        kind = Reals(_sizes(shape), jnp.asarray(low, float), jnp.asarray(high, float))
        return jax.device_put(self._choose(kind))

    def law(self, shape: Shape, *, positive: bool = False) -> Float[Array, "..."]:
        """Laws on the last axis, from uniform to certain, with exact zeros and ties among them.

        Args:
            shape: The shape of the result.
            positive: Whether to leave out the laws that have a zero.

        Returns:
            Probabilities.
        """
        if not all(_sizes(shape)[-1:] or [0]):
            raise ValueError("A law needs a last axis, with at least one outcome.")
        return jax.device_put(self._choose(Laws(_sizes(shape), bool(positive))))

    def log_law(self, shape: Shape, *, positive: bool = False) -> Float[Array, "..."]:
        """The logs of `law`, in which a zero is `-inf`.

        Args:
            shape: The shape of the result.
            positive: Whether to leave out the laws that have a zero.

        Returns:
            Log-probabilities.
        """
        return safe_log(self.law(shape, positive=positive))

    def integers(self, low: int, high: int, shape: Shape = ()) -> Int[Array, "..."]:
        """Uniform int32 from `low` to `high - 1`.

        Args:
            low: The least value.
            high: One more than the greatest.
            shape: The shape of the result.

        Returns:
            The numbers.
        """
        low = count(low, "low", -(2**31))
        if (high := count(high, "high", low + 1)) > 2**31:
            raise ValueError(f"high is {high:,}, and the limit for int32 is 2^31.")
        return jax.device_put(self._choose(Integers(_sizes(shape), low, high)))

    def language(
        self,
        *,
        tasks: Options = (2, 3),
        tokens: Options = (2, 3),
        length: Options = 2,
        carry: float = 0.0,
        positive: bool = False,
    ) -> Language:
        """A small language whose tasks are Markov chains, with a delimiter after each example.

        Args:
            tasks: The number of tasks. Each has a positive prior.
            tokens: The number of tokens besides the delimiter, which has the next id.
            length: The tokens in an example.
            carry: How much of the history survives a delimiter, as in `lt.Delimited`.
            positive: Whether every task must allow every token.

        Returns:
            The language.
        """
        sizes = self._one(tasks, "tasks"), self._one(tokens, "tokens"), self._one(length, "length")
        return self._language(*sizes, positive, **({"carry": carry} if carry else {}))

    def world(
        self,
        *,
        tasks: Options = 2,
        tokens: Options = (2, 3),
        steps: Options = (1, 2, 3),
        positive: bool = False,
    ) -> World:
        """A small world for chains of thought, in which a query and each step are one token.

        Its prior is any law over the paths. A query's task is independent of the path in half of
        the worlds, and depends on the first step's task in the others.

        Args:
            tasks: The number of atomic tasks.
            tokens: The number of tokens besides the delimiter.
            steps: The number of steps in a path.
            positive: Whether every task must allow every token, and the prior every path.

        Returns:
            The world.
        """
        size, steps = self._one(tasks, "tasks"), self._one(steps, "steps")
        vocab_size, tied = self._one(tokens, "tokens"), self._one((0, 1), "tied", 0)
        language = self._language(size, vocab_size, steps + 1, positive)
        weights = self._laws(size**steps, positive)
        prior = self._call("paths.Codebook", Codebook, all_paths(size, steps), weights)
        queries = (
            {"query_step": 0, "query_probs": self._laws((size, size), positive)} if tied else {}
        )
        return self._call("paths.World", World, language, prior, **queries)

    def prompt(self, language: Language | World, demonstrations: Options = (0, 1, 2, 3)) -> Prompt:
        """A prompt that the language or the world can write, however rarely.

        Each token is uniform among those that are possible, so rare prompts are tried often.

        Args:
            language: A language whose examples have a fixed length, of which the last token is the
                answer. Or a world in which a query and each step are one token.
            demonstrations: How many to show.

        Returns:
            The prompt, with a query.
        """
        shown = self._one(demonstrations, "demonstrations", 0)
        steps = 1
        if isinstance(language, World):
            steps, language = language.prior.steps, language.as_language()
        require(language, Language, "language")
        every, delimiter = language.tasks.text_structure().every, language.delimiter
        if every is None or delimiter is None:
            raise TypeError("A prompt needs examples of one length, as from lt.Delimited(every=).")
        # The query is drawn first, so that it stays when shrinking drops a demonstration.
        picks = np.asarray(self._choose(Integers((shown + 1, every), 0, language.vocab_size)))
        text: list[int] = []
        # Each row gets a pick for its delimiter. The cut drops the query's answer and delimiter.
        for pick in np.column_stack([picks, picks[:, 0]])[::-1].ravel()[: -steps - 1]:
            (possible,) = np.nonzero(np.asarray(language.next_log_probs(text))[-1] > -np.inf)
            text.append(int(pick if pick in possible else possible[pick % len(possible)]))
        names = language.vocabulary
        words = text if names[0] == "0" else [names[token] for token in text]
        *rows, query = (words[i : i + every] for i in range(0, len(text) + 1, every + 1))
        examples = [(row[:-steps], *([x] for x in row[-steps:])) for row in rows]
        return self._call("Prompt", Prompt, examples, query)

    def source(
        self, *, tokens: Options = (2, 3), order: Options = (1, 2), positive: bool = False
    ) -> Source:
        """A small source of one long text.

        Args:
            tokens: The number of tokens.
            order: The tokens of context.
            positive: Whether every token can follow every context, so that the source mixes.

        Returns:
            The source.
        """
        size, order = self._one(tokens, "tokens"), self._one(order, "order", 0)
        return self._call("markov.Source", Source, self._laws((size,) * (order + 1), positive))

    def _one(self, options: Options, name: str, least: int = 1) -> int:
        listed = counts(np.atleast_1d(options).tolist(), name, least)
        return listed[int(self._choose(Integers((), 0, len(listed))))]

    def _laws(self, shape: Shape, positive: bool) -> np.ndarray:
        return np.asarray(self._choose(Laws(_sizes(shape), bool(positive))))

    def _language(
        self, size: int, tokens: int, every: int, positive: bool, **rest: Any
    ) -> Language:
        prior, start = self._laws(size, True), self._laws((size, tokens), positive)
        moves = self._laws((size, tokens, tokens), positive)
        chains = self._call("NGramTasks", NGramTasks, moves, initial=start)
        family = self._call("Delimited", Delimited, chains, every=every, **rest)
        return self._call("Language", Language, family, prior)


def _in_order(values: Iterable[Any]) -> Callable[[Kind], Any]:
    left = iter(values)

    def choose(kind: Kind) -> Any:
        value = next(left, None)
        if value is None or np.shape(value) != kind.sizes:
            raise ValueError(
                f"The generator draws shape {kind.sizes}, but the next value is {value}."
            )
        return jnp.asarray(value, np.int32 if isinstance(kind, Integers) else float)

    return choose


def _sizes(shape: Shape) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    sizes = tuple(count(size, "A size in shape") for size in sizes)
    check_size(sizes, "One draw", "Draw a smaller case.", _MOST_NUMBERS)
    return sizes
