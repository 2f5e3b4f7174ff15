"""A next-token law with a finite context."""

import math
import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias, final

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.containers import stated_shape
from .._arguments.limits import check_power, check_size, choice, count, positive
from .._arguments.tables import TableLike, as_array, as_known_table, conditional, normalized
from .._language.language import Language
from .._predictors.predictor import Predictor
from .._storage.saving import saved_as
from .._storage.text import read_text
from .._tasks.ngram import NGramTasks
from .._text.axes import rank_of
from .._text.characters import UNKNOWN, Unit, split, visible
from .._text.labelled import by_name, require_same_ids, token_names
from .._text.names import as_names
from .._text.tokens import as_ids, as_tokens
from .._text.vocabulary import Vocabulary
from . import _fitting, _sampling
from ._chain import Analysis, Chain
from ._mixing import LEAST_XI, Mixing
from ._printed_mixing import PrintedMixing
from ._shift import MAX_ENTRIES
from ._spectrum import spectral_gap

MAX_BYTES = 64 * 2**20

Start: TypeAlias = TableLike | str | None
"""The m tokens before a text: their law `[c1, ..., cm]`, or one context as ids or text.
If m = 1, also a single id, or a dict or pandas Series of probabilities by token name."""


@saved_as("source", settings=["vocabulary", "unit", "max_steps"], arrays=["transitions"])
@final
class Source:
    """A text in which each token depends on the m before it: the target f of Snoeck (2025).

    Laws and times are worked out on the host in float64, whatever JAX's precision, and are kept.
    Texts are drawn on the device.

    Args:
        transitions: `[c1, ..., cm, token]`, oldest token first, with up to 2^27 entries. A chain
            may be a `scipy.sparse` matrix, or a pandas DataFrame labelled with `vocabulary`.
        vocabulary: A name for each token; "0", "1", ... by default.
        unit: How `encode` splits text: into "words" at white space, or into "characters".
        max_steps: How many steps an iteration over more than 4,096 contexts may take before it
            raises `NotConverged`. The default is a few minutes' work at most.
    """

    order: int
    """The context length m."""
    vocab_size: int
    vocabulary: Vocabulary
    """A tuple of the tokens' names, in the order of their ids."""
    unit: Unit
    max_steps: int | None

    def __init__(
        self,
        transitions: TableLike,
        *,
        vocabulary: Sequence[str] | None = None,
        unit: Unit = "words",
        max_steps: int | None = None,
    ) -> None:
        check_size(stated_shape(transitions), "The source", "Lower the order.", MAX_ENTRIES)
        if vocabulary is not None:
            vocabulary = tuple(vocabulary)
            transitions = by_name(transitions, vocabulary, len(vocabulary), "token", "transitions")
        table = as_known_table(transitions, "transitions")
        if len(set(table.shape)) != 1:
            raise ValueError(
                "transitions must have shape [c1, ..., cm, token], with the vocabulary's size on "
                f"every axis, but has shape {table.shape}."
            )
        self.order = table.ndim - 1
        self.vocab_size = len(table)
        choice(unit, "unit", "words", "characters")
        self.unit = unit
        self.vocabulary = _names(vocabulary, self.vocab_size, self.unit)
        self.max_steps = None if max_steps is None else count(max_steps, "max_steps", 1)
        # Read-only, because `transitions` hands out a view, and results that depend on it are kept.
        rows = np.ascontiguousarray(normalized(table, "transitions")).reshape(-1, self.vocab_size)
        rows.flags.writeable = False
        self._analysis, self._mixings = Analysis(rows, self.max_steps), {}

    @classmethod
    def from_predictor(cls, predictor: Predictor, order: int, **options: Any) -> "Source":
        """`predictor` cut to its last `order` tokens, which it reads as the start of a document.

        Where it has no law after a context, which is impossible or has ended, it reads the longest
        suffix that has one.

        Args:
            predictor: Any predictor, such as a language.
            order: The tokens of context that the source has.

        Returns:
            The source.
        """
        if isinstance(predictor, Language):
            options.setdefault("vocabulary", predictor.vocabulary.spellings)
            options.setdefault("unit", predictor.unit)
        names = token_names(predictor), options.get("vocabulary")
        require_same_ids(*names, "token", ("the predictor", "vocabulary"))
        return cls(_fitting.cut(predictor, count(order, "order")), **options)

    @classmethod
    def from_text(
        cls,
        text: str,
        order: int,
        *,
        unit: Unit = "characters",
        smoothing: float = 1.0,
        max_vocab: int | None = None,
        max_steps: int | None = None,
    ) -> "Source":
        """A source fitted to real text by counting.

        Args:
            text: The text.
            order: The context length m.
            unit: Whether a token is a character or a word between white space.
            smoothing: The weight, in counts, that each context gives to the law with one token
                less. A context that the text lacks takes that law, also with no smoothing.
            max_vocab: The most tokens to keep. The last, `<unk>`, then stands for all rare ones.
            max_steps: As for `Source`.

        Returns:
            The source.
        """
        order = count(order, "order")
        smoothing = positive(smoothing, "smoothing", or_zero=True)
        pieces = split(text, choice(unit, "unit", "words", "characters"))
        if len(pieces) <= order:
            raise ValueError(f"The text has {len(pieces)} {unit}, too few for order {order}.")
        most = None if max_vocab is None else count(max_vocab, "max_vocab", 2)
        names = _fitting.commonest(pieces, most)
        _fitting.check_table(len(names), order, "Lower the order, or set max_vocab.")
        tokens = Vocabulary(names).look_up(pieces, UNKNOWN)
        table = _fitting.smoothed_counts(tokens, len(names), order, smoothing)
        return cls(table, vocabulary=names, unit=unit, max_steps=max_steps)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], order: int, **options: Any) -> "Source":
        """`from_text` on a file of up to 64 MiB, in UTF-8, UTF-16 or UTF-32.

        Args:
            path: The file.
            order: The tokens of context that the source has.

        Returns:
            The source.
        """
        with Path(path).expanduser().open("rb") as file:
            text = read_text(file, str(path), MAX_BYTES)
        return cls.from_text(text, order, **options)

    @classmethod
    def from_saved(cls, transitions: np.ndarray, **settings: Any) -> "Source":
        source = cls(transitions, **settings)
        rows = transitions.reshape(-1, source.vocab_size)
        if rows.dtype == np.float64 and np.allclose(rows.sum(axis=1), 1, rtol=0, atol=1e-14):
            source._analysis.table = rows  # Scaling again moved the last digits.
            rows.flags.writeable = False
        return source

    def __repr__(self) -> str:
        return f"Source(order={self.order}, vocab_size={self.vocab_size})"

    @property
    def transitions(self) -> Float[np.ndarray, "*context token"]:
        return self._analysis.table.reshape((self.vocab_size,) * (self.order + 1))

    @cached_property
    def chain(self) -> Chain:
        """The chain Q on contexts, which moves on by one token."""
        return Chain(self._analysis, 1, self.transitions.shape[:-1], partial(start_law, self))

    @cached_property
    def block_chain(self) -> Chain:
        """The paper's chain Q^m. It can have several recurrent classes where Q has one."""
        stride = max(self.order, 1)
        return Chain(self._analysis, stride, self.transitions.shape[:-1], partial(start_law, self))

    def encode(self, text: str) -> Int[np.ndarray, " time"]:
        """The ids of a text's words or characters, as `unit` says.

        Args:
            text: A string.

        Returns:
            The ids.
        """
        return self.vocabulary.look_up(self.vocabulary.split(text), UNKNOWN)

    def decode(self, tokens: ArrayLike) -> Any:
        """A string for one sequence, and nested lists of strings for a batch.

        Args:
            tokens: Ids `[..., time]`.

        Returns:
            The text.
        """
        ids = np.asarray(as_tokens(tokens, self.vocab_size))
        return self.vocabulary.decode(ids)

    def sample(
        self, key: PRNGKeyArray, num: int, length: int, start: Start = None
    ) -> Int[Array, "num length"]:
        """Texts that follow a context drawn from `start`, by default the stationary law.

        Args:
            key: A JAX random key.
            num: The number of texts.
            length: The tokens in each.
            start: The law of the first context, or one context, which for m = 1 may be a single
                token. It is needed where the chain has several recurrent classes.

        Returns:
            Ids `[num, length]`.
        """
        return _sampling.texts(self._edges, start_law(self, start), key, num, length)[1]

    def as_language(self, start: Start = None) -> Language:
        """A language of one task whose documents are the texts of `sample`.

        It reads and writes text as the source does. In its `vocabulary`, white space and control
        characters are named as in `<U+0020>`.

        Args:
            start: The law of the first context, or one context. It is needed where the chain has
                several recurrent classes.

        Returns:
            The language.
        """
        # `start` is the context before a text, and a family wants the law of its first m tokens.
        law = start_law(self, start)
        for _ in range(self.order):
            law = law @ self._analysis.matrix
        initial = law.reshape(1, *self.transitions.shape[:-1])
        tasks = NGramTasks(self.transitions[None], initial, order=self.order)
        return Language(tasks, vocabulary=list(map(visible, self.vocabulary)), unit=self.unit)

    def stationary(self, start: Start = None) -> Float[np.ndarray, " *context"]:
        """The long-run law of a context. `start` is needed if there are several recurrent classes.

        Up to 4,096 contexts, a nearly reducible chain keeps the relative accuracy of every entry.

        Args:
            start: The law of the first context, or one context. It is needed where the chain has
                several recurrent classes.

        Returns:
            A law with one axis for each token of the context.
        """
        return self.chain.stationary(start)

    def window_law(self, length: int, start: Start = None) -> Float[np.ndarray, " *window"]:
        """The long-run law of `length` tokens in a row: the paper's pi^(length).

        Args:
            length: The tokens in a window.
            start: The law of the first context, or one context. It is needed where the chain has
                several recurrent classes.

        Returns:
            A law with one axis for each token.
        """
        length = count(length, "length")
        check_power(self.vocab_size, length, "windows", "Lower the length.", MAX_ENTRIES)
        law, table = self.stationary(start).ravel(), self._analysis.table
        for _ in range(length - self.order):
            # The newest m tokens are the lowest digits of a window's number, and so are its
            # context.
            law = (law.reshape(-1, len(table), 1) * table).ravel()
        # A window that is shorter than a context has the older tokens summed out.
        return law.reshape(-1, self.vocab_size**length).sum(0).reshape((self.vocab_size,) * length)

    def best_predictor(self, n: int, start: Start = None) -> Float[np.ndarray, "*context token"]:
        """The table of least risk with a context of n tokens. Uniform after an impossible one.

        Args:
            n: The tokens of context that a predictor reads.
            start: The law of the first context, or one context. It is needed where the chain has
                several recurrent classes.

        Returns:
            A table `[c1, ..., cn, token]`.
        """
        return np.asarray(conditional(self.window_law(count(n, "n") + 1, start)))

    def mixing_time(self, n: int, xi: float) -> int | float:
        """After how many tokens the source has forgotten its start.

        This is tau: the least t with `mixing_curve(n, t) <= xi`, for xi from 1e-12 to 1.

        It is `inf` unless the chain has one recurrent class, which is aperiodic.

        Args:
            n: The tokens of context that a predictor reads.
            xi: The total variation distance that counts as mixed.

        Returns:
            A number of tokens.

        Example:
            ```python
            print(lt.markov.Source([[0.9, 0.1], [0.3, 0.7]]).mixing_time(n=1, xi=0.01))
            # 8
            ```
        """
        n, xi = count(n, "n"), _checked_xi(xi)
        return self._mixing(n).time(xi) if self._analysis.mixes else math.inf

    def mixing_curve(self, n: int, times: ArrayLike) -> Float[np.ndarray, " *shape"]:
        """After each number of tokens, how far the next n + 1 can be from their stationary law.

        That is the largest total variation distance over all starting contexts, to within about
        1e-15. A step costs V^(m+1) * V^min(n+1, m); up to 4,096 contexts, long times are squared.

        Args:
            n: The tokens of context that a predictor reads.
            times: The numbers of tokens.

        Returns:
            One distance for each time.
        """
        if np.size(times) and np.asarray(times).dtype.kind == "f":
            raise TypeError("times must be integers. Round them, as with .astype(int).")
        require_one_class(self, "A mixing curve")
        steps = np.asarray(as_ids(times, "times"))
        check_size(steps.shape, "The curve", "Pass fewer times, such as log-spaced ones.", 2**22)
        if (steps < 0).any():
            raise ValueError(f"times must be at least 0, but holds {steps.min()}.")
        return self._mixing(count(n, "n")).distances(steps.ravel().tolist()).reshape(steps.shape)

    def printed_mixing_time(self, n: int, xi: float) -> int | float:
        """T of Definition 3 as printed.

        It counts from the start of one window to the start of the next, and conditions on n + 1
        tokens only. If m > n + 1, the text is taken as stationary, and T can be far too short: use
        `mixing_time` for guarantees.

        Args:
            n: The tokens of context that a predictor reads.
            xi: The total variation distance that counts as mixed.

        Returns:
            A number of tokens.
        """
        n, xi = count(n, "n"), _checked_xi(xi)
        if not self._analysis.mixes:
            return math.inf
        if ("printed", n) not in self._mixings:
            self._mixings["printed", n] = PrintedMixing(self._analysis, self.window_law(n + 1))
        return self._mixings["printed", n].time(xi)

    def spectral_gap(self) -> float:
        """1 minus the second largest modulus of an eigenvalue of the one-token chain.

        A gap that rounding would hide raises `NotConverged`. That is a gap below 1e-12 times the
        largest probability of a move, or below 1e-10 with more than 1,024 contexts. It is also the
        gap of a chain so far from reversible that two runs, with different rounding, differ in the
        first four digits.

        Returns:
            The gap. The smaller it is, the slower the source mixes.
        """
        return spectral_gap(self._analysis)

    @cached_property
    def _edges(self) -> _sampling.Edges:
        return _sampling.Edges.of(self._analysis.table)

    def _mixing(self, n: int) -> Mixing:
        # Past m tokens, both laws go on in the same way, so a longer window is no further off.
        length = min(n + 1, max(self.order, 1))
        if length not in self._mixings:
            self._mixings[length] = Mixing(self._analysis, self.window_law(length))
        return self._mixings[length]


def start_law(source: Source, start: Start) -> Float[np.ndarray, " context"]:
    """Any form of `Start` as a law over the numbered contexts."""
    shape, size = source.transitions.shape[:-1], source.vocab_size**source.order
    if start is None:
        return source.stationary().ravel()
    if source.order == 1 or rank_of(start) == source.order:
        start = by_name(start, source.vocabulary, source.vocab_size, "token", "start")
    values = source.encode(start) if isinstance(start, str) else as_array(start, "start")
    values = np.atleast_1d(values) if source.order else np.asarray(values)
    if values.shape == (source.order,) and (values.dtype.kind in "iu" or not source.order):
        if ((values < 0) | (values >= source.vocab_size)).any():
            raise ValueError(f"start is {values.tolist()}, but ids end at {source.vocab_size - 1}.")
        return (np.arange(size) == np.ravel_multi_index(tuple(values), shape)).astype(float)
    if isinstance(start, str) or values.shape not in (shape, (size,)):
        raise ValueError(
            f"start must be a law of shape {shape}, or a context of {source.order} tokens, but "
            f"has shape {values.shape}."
        )
    return np.asarray(normalized(as_known_table(values, "start").ravel(), "start"))


def require_one_class(source: Source, what: str) -> None:
    if (classes := len(source.chain.periods)) > 1:
        raise ValueError(
            f"{what} needs one stationary law, but the source has {classes} recurrent classes."
        )


def _checked_xi(xi: float) -> float:
    if not LEAST_XI <= positive(xi, "xi") <= 1:
        raise ValueError(
            f"xi must lie between {LEAST_XI}, for rounding's sake, and 1, but is {xi}."
        )
    return float(xi)


def _names(vocabulary: Sequence[str] | None, size: int, unit: str) -> Vocabulary:
    names = tuple(map(str, range(size)) if vocabulary is None else vocabulary)
    if len(names) != size:
        raise ValueError(f"vocabulary has {len(names)} names, but the table has {size} tokens.")
    if unit == "characters":
        return Vocabulary.of(names, unit)
    # A word of real text may hold a control character, which a language's names may not.
    as_names([visible(x) if isinstance(x, str) else x for x in names], "vocabulary", spaces=False)
    for name in (name for name in names if split(name, unit) != [name]):
        raise ValueError(f"vocabulary holds {name!r}, which is not one of the text's words.")
    return Vocabulary(names)
