"""`fit`: the language of a given shape that is nearest to some text, or to a model."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, final

import numpy as np

from .._arguments.limits import count, positive, require
from .._arguments.tables import is_traced
from .._execution.progress import Show, progress_display
from .._language.language import Language
from .._language.masks import Where
from .._numerics.logspace import with_x64
from .._predictors.predictor import Predictor
from .._text.columns import Columns
from .._text.names import quote
from .._text.vocabulary import Text
from . import uncertainty
from .descent import Descent, FitRules
from .parameters import Vector
from .problem import Problem
from .targets import Corpus, read_corpus

_MUCH_OUTSIDE = 0.01


@final
@dataclass(frozen=True, eq=False)
class Fit:
    """What `lt.fit` found. Losses are in nats for each token."""

    language: Language = field(repr=False)
    """The start, with the fitted numbers in it."""
    history: Columns = field(repr=False)
    """A table with a row for the start and for each step: `step`, `loss` and, if asked for,
    `held_out`. With pseudo-counts, it is the column `penalised` that never rises."""
    predictor: Language = field(repr=False)
    """What has this loss. It is `language`, unless a temperature or forgetting was fitted."""
    values: dict[str, Any] = field(repr=False)
    """Each free parameter, by its name. An n-gram of order 2 or more has the laws of its first
    tokens as `initial_1`, `initial_2` and so on. A grammar's `probs` is `[grammar, symbol, rule]`,
    with the symbols and their rules in the order in which they were written."""
    low: dict[str, Any] = field(repr=False)
    """With `high`, a 95% interval for each of the `values`. They are NaN in a fit to text, with
    fewer than 16 texts, and with more than 256 free numbers."""
    high: dict[str, Any] = field(repr=False)
    loss: float
    """The negative log-likelihood of the text, or in a fit to a model, the KL."""
    kl: float | None
    """The KL(model || predictor) that is left, on average over the prefixes and the models. If it
    is large, no such language explains them. It is None in a fit to text."""
    held_out: float | None
    """The same loss on the held-out texts."""
    outside: float | None
    """The mean probability that the model gave to tokens which the language lacks or rules out.
    The fit is to what is left, scaled up."""
    converged: bool
    method: Literal["em", "gradient"]
    start_losses: tuple[float, ...] = field(repr=False)
    """The loss that each start ended with. The first is that of the given language."""


def fit(
    language: Language,
    tokens: Text,
    *,
    to: Predictor | Sequence[Predictor] | None = None,
    free: str | Sequence[str] | None = None,
    where: Where = None,
    held_out: Text | None = None,
    pseudo_count: float = 0.0,
    restarts: int = 0,
    seed: int = 0,
    tolerance: float = 1e-6,
    max_steps: int = 2000,
    progress: bool = True,
) -> Fit:
    """Fit a language to text, or to what a model predicts along it. Call it outside `jit`.

    On text it raises the likelihood, by EM where the family allows and by L-BFGS elsewhere. With
    `to`, it lowers the mean KL(model || language) over the prefixes of the texts. The answer to
    "what prior does my model have?" is `fit(language, tokens, to=model, free="prior")`.

    Args:
        language: The start. It fixes the shape, and its zeros stay zeros.
        tokens: Texts, in any form that `Language.encode` takes.
        to: A model, or a list of the models of several seeds.
        free: What may move, by name: "prior", "tasks", or a table such as "transitions" or "alpha".
            By default it is all of these. "temperature" and "forgetting" move only if named.
        where: Which tokens count, as in `kl`.
        held_out: Texts on which the loss is measured at each step. They play no part in the fit.
        pseudo_count: What is added to the count of each free entry of a law.
        restarts: How many random starts are tried besides `language`. The best is kept.
        seed: Fixes those starts.
        tolerance: It stops when less than this is left to gain, in nats for each token.
        max_steps: The most steps from each start. A fit that needs more gives a warning.
        progress: Whether to show how far a long fit has come.

    Returns:
        The fitted `language`, the `history` of its loss, and for a model the `kl` and intervals.

    Example:
        ```python
        coins = lt.Language(lt.NGramTasks([[0.9, 0.1], [0.2, 0.8]], order=0))
        model = coins.with_prior([0.25, 0.75])
        tokens = coins.sample(jax.random.key(0), 64, 8).tokens
        print(lt.fit(coins, tokens, to=model, free="prior").language.prior.round(3))
        # [0.25 0.75]
        ```
    """
    require(language, Language, "language")
    require(progress, bool, "progress")
    restarts, rng = count(restarts, "restarts"), np.random.default_rng(count(seed, "seed"))
    rules = FitRules(
        positive(pseudo_count, "pseudo_count", or_zero=True),
        positive(tolerance, "tolerance", or_zero=True),
        count(max_steps, "max_steps", 1),
    )
    models = None if to is None else list(to) if isinstance(to, list | tuple) else [to]
    if models == []:
        raise ValueError("to is an empty list. Give a model, or the models of several seeds.")
    if is_traced((language, tokens, models)):
        raise TypeError("A fit takes as many steps as it needs, so call it outside jit.")
    problem = Problem(language, free)
    by_rows = where is not None or problem.is_tempered
    read = partial(read_corpus, problem.language, models, where, by_rows)
    corpus, apart = read(tokens, "tokens"), None if held_out is None else read(held_out, "held_out")
    problem.check_laws(corpus.tokens)

    steps = rules.max_steps * (restarts + 1)
    with with_x64(problem.in_float64), progress_display(steps, "Step", progress) as show:
        log = _Log(show, steps, corpus.entropy)
        best, history, ends = _best_start(problem, corpus, apart, rules, restarts, rng, log)
        found, alone = _intervals(problem, corpus, best.vector, rules, log)

    fitted, predictor = problem.languages(best.vector)
    result = Fit(
        language=fitted,
        history=history,
        predictor=predictor,
        values=problem.parameters.shown(best.vector),
        low=problem.ends(found.low),
        high=problem.ends(found.high),
        loss=float(history["loss"][-1]),
        kl=None if models is None else float(history["loss"][-1]),
        held_out=None if apart is None else float(history["held_out"][-1]),
        outside=corpus.outside,
        converged=all(x.converged for x in (best, *alone)),
        method=best.method,
        start_losses=ends,
    )
    for doubt in _doubts(result, problem, found.unsettled, corpus, best.is_stuck):
        warnings.warn(doubt, stacklevel=2)
    return result


def _best_start(
    problem: Problem,
    corpus: Corpus,
    apart: Corpus | None,
    rules: FitRules,
    restarts: int,
    rng: np.random.Generator,
    log: "_Log",
) -> tuple[Descent, Columns, tuple[float, ...]]:
    """The best run, its history, and the loss that each run ended with."""
    own, objective = problem.parameters, problem.objective(corpus.tokens, corpus.targets)
    test = None if apart is None else problem.objective(apart.tokens, apart.targets)

    def descend(start: Vector) -> tuple[Descent, list[float]]:
        tested = []

        def watch(vector: Vector, loss: float) -> None:
            log.step(loss)
            if test is not None:
                tested.append(test.value(vector))

        return Descent(objective, start, rules, watch), tested

    runs = [descend(own.start)]
    if not math.isfinite(runs[0][0].losses[0]):
        raise ValueError("The loss of the start is not finite. Look for NaN in the tasks' laws.")
    restarts = restarts or int(own.stayed_alike(runs[0][0].vector))
    runs += [descend(own.drawn(rng)) for _ in range(restarts)]
    # A start that gains nothing real would only put the tasks or states in another order.
    ends = np.array([x.penalised[-1] for x, _ in runs])
    best, tested = runs[np.argmax(ends <= np.nanmin(ends) + 2 * rules.tolerance)]

    history = {"step": np.arange(len(best.losses)), "loss": corpus.excess(best.losses)}
    if rules.pseudo_count:
        history["penalised"] = corpus.excess(best.penalised)
    if apart is not None:
        history["held_out"] = apart.excess(tested)
    return best, history, tuple(corpus.excess([x.losses[-1] for x, _ in runs]).tolist())


def _intervals(
    problem: Problem, corpus: Corpus, best: Vector, rules: FitRules, log: "_Log"
) -> tuple[uncertainty.Intervals, list[Descent]]:
    """With the fit to each seed's model alone, if there are several."""
    size, alone = len(problem.parameters), []
    if not corpus.aims or size > uncertainty.MOST_FREE:
        unknown = np.full(size, np.nan)
        return uncertainty.Intervals(unknown, unknown, np.zeros(size, bool)), alone
    if len(corpus.aims) > 1:
        each = (problem.objective(corpus.tokens, x.targets) for x in corpus.aims)
        watch = partial(log.aside, "Fitting each seed alone")
        alone = [Descent(x, best, rules, watch) for x in each]
    kept = 2 * size * problem.language.vocab_size
    local = problem.objective(corpus.tokens, corpus.targets, kept)
    return uncertainty.intervals(local, best, len(corpus.tokens), [x.vector for x in alone]), alone


class _Log:
    """The progress of all the starts. A quick fit has no news, and so prints no line."""

    def __init__(self, show: Show, most: int, entropy: float) -> None:
        self._show, self._entropy, self._began = show, entropy, time.monotonic()
        self._steps, self._most, self._news, self._due = -1, most, "", 5.0

    def step(self, loss: float) -> None:
        self._steps += 1
        self.aside(f"loss {max(loss - self._entropy, 0):.6g}")

    def aside(self, news: str, *_: Any) -> None:
        if (spent := time.monotonic() - self._began) > self._due:
            self._news, self._due = news, 1.3 * spent
        self._show(min(self._steps, self._most), self._news)


def _doubts(
    result: Fit, problem: Problem, unsettled: np.ndarray, corpus: Corpus, is_stuck: bool
) -> list[str]:
    """What the user must hear before trusting the result."""
    found, losses = [], result.history.get("penalised", result.history["loss"])
    if is_stuck:
        found.append(
            "The fit has not converged: the loss still has a slope, but no step lowers it. So it "
            "has a kink or a jump here, as where signed terms cancel. Try restarts, or free less."
        )
    elif not result.converged:
        found.append(
            f"The fit has not converged in {len(losses) - 1:,} steps: the last one still gained "
            f"{-np.diff(losses[-2:]).sum():.2g} nats a token. Raise max_steps or tolerance, or fit "
            "again from the result's .language."
        )
    eos = problem.language.eos
    if eos is not None and corpus.targets is None and not (corpus.tokens == eos).any():
        found.append(
            f"No text has the end token {quote(problem.language.vocabulary[eos])}, so the fit has "
            "learned that texts go on. If they are whole, end each with that token."
        )
    if result.held_out == math.inf:
        found.append(
            "The fitted language rules out a held-out text, which has something that the other "
            "texts lack. So the held-out loss is inf. Pass a pseudo_count, such as 0.1."
        )
    if (share := max((x.ruled_out for x in corpus.aims), default=0)) > _MUCH_OUTSIDE:
        found.append(
            f"The model puts {share:.0%} of its probability on tokens that the language rules out. "
            "The fit is to the rest, scaled up, so its kl leaves that error out."
        )
    for name, marks in problem.parameters.by_name(unsettled.astype(float), 0.0).items():
        if name == "prior" and marks.shape == (problem.language.num_tasks,) and marks.any():
            tasks = [quote(problem.language.task_names[i]) for i in np.flatnonzero(marks)]
            found.append(
                f"These texts cannot tell priors apart that move weight among the tasks "
                f"{', '.join(tasks[:12])}{', ...' * (len(tasks) > 12)}. Read their intervals, and "
                "not their values. Longer texts, or texts from those tasks, may tell more."
            )
        elif marks.any():
            found.append(
                f"These texts do not settle {quote(name)}: other values predict almost the same. "
                "Read its interval, or leave it out of free."
            )
    return found
