"""A spec's texts as a model scores them: the whole prompt at once, or each part alone."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from .._arguments.limits import choice, require
from . import _wording
from ._model import Model, Scores
from ._spec import Spec
from ._tokens import Pieces, TooLong

Scoring = Literal["separate", "whole"]
Evidence = Literal["outputs", "all"]

T = TypeVar("T")

TOO_LONG = "The whole prompt is longer than the model's context, so each part is scored alone"


class Contributions(NamedTuple):
    """The log-likelihood of each part of a prompt under each task.

    The difference between two tasks' columns is what that part adds to their log-odds.
    """

    inputs: Float[np.ndarray, "demonstration task"]
    """A demonstration that is one text counts as an input."""
    outputs: Float[np.ndarray, "demonstration task"]
    """Given its input. The steps of a chain of thought are added up."""
    query: Float[np.ndarray, " task"]


class Setting:
    """A checked spec, and how it is to be scored."""

    def __init__(self, spec: Spec, model: Model, scoring: str, evidence: str | None) -> None:
        require(spec, Spec, "spec")
        require(model, Model, "model")
        self.spec, self._model = spec, model
        self.whole = choice(scoring, "scoring", "separate", "whole") == "whole"
        self.scoring: Scoring = "whole" if self.whole else "separate"
        self.outputs = counts_outputs(spec, evidence)
        self.examples = [_wording.pieces(spec, x) for x in spec.demonstrations]
        self.query = _wording.query(spec)
        with np.errstate(divide="ignore"):
            self.log_prior = np.log(np.array(spec.prior or [1 / len(spec.tasks)] * len(spec.tasks)))

    def scores(
        self, texts: Sequence[Pieces], *, answers: bool = False, plain: bool = False
    ) -> list[Scores]:
        headers = [""] if plain else list(self.spec.tasks.values())
        chat = self.spec.chat_options if self.spec.chat else None
        # Scores by piece and token are for this package. Users have `Model.log_probs`.
        return self._model._scores(headers, texts, chat=chat, answers=answers)  # noqa: SLF001

    def prompt(self, shown: int | None = None) -> Pieces:
        return _wording.joined(self.examples[:shown], self.query)


def by_scoring(
    work: Callable[[Setting], T],
    spec: Spec,
    model: Model,
    scoring: str | None,
    evidence: str | None,
    warning: str = "",
) -> T:
    """The work's result. By default scoring is whole, and falls back on separate if too long."""
    if scoring is not None:
        return work(Setting(spec, model, scoring, evidence))
    # Only tokenising shows whether the prompt fits, so whole scoring is simply tried.
    with contextlib.suppress(TooLong):
        return work(Setting(spec, model, "whole", evidence))
    result = work(Setting(spec, model, "separate", evidence))
    if warning:
        warnings.warn(warning, stacklevel=3)
    return result


def counts_outputs(spec: Spec, evidence: str | None) -> bool:
    """Whether the outputs alone are the evidence."""
    every = (*spec.demonstrations, *spec.pool)
    if evidence is None:
        return any(isinstance(x, Mapping) for x in every)
    outputs = choice(evidence, "evidence", "outputs", "all") == "outputs"
    if outputs and any(isinstance(x, str) for x in every):
        raise ValueError(
            'To count the outputs alone, give each demonstration an "input" and an "output".'
        )
    return outputs


def parts_of(scores: Sequence[Scores], examples: Sequence[Pieces]) -> Contributions:
    """From the scores of the examples' pieces and then the query, in one text or in several."""
    totals = np.concatenate([x.totals for x in scores])
    *each, query = np.split(totals, np.cumsum([len(x) for x in examples], dtype=int))
    shape = len(examples), totals.shape[1]
    inputs, outputs = [x[0] for x in each], [x[1:].sum(axis=0) for x in each]
    return Contributions(np.reshape(inputs, shape), np.reshape(outputs, shape), query[0])


def counted(parts: Contributions, outputs: bool) -> Float[np.ndarray, " task"]:
    """The log-likelihood of the outputs alone, or else of the whole prompt."""
    return parts.outputs.sum(axis=0) + (0 if outputs else parts.inputs.sum(axis=0) + parts.query)
