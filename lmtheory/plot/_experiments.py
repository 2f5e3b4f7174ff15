"""The report's figures. Each takes the table of the function of that name in `lt.experiments`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec

import numpy as np

from .._evaluation.seeds import across_seeds
from .._numerics.limits import choice
from .._text.columns import Columns, MissingColumn, distinct, numbers_of, rows_where
from ._curves import curves
from ._maps import patching, phases
from ._simplex import simplex

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_X_LABELS = {
    "demonstrations": "demonstrations m",
    "documents": "documents N",
    "pool": "chains in the pool",
    "threshold": "deviation exceeded",
    "tokens": "tokens N",
}
_ERROR = "mean error in probability"

P = ParamSpec("P")


def _figure(draw: Callable[P, "Axes"]) -> Callable[P, "Axes"]:
    """Say whose table a figure needs, as its caller never typed the names of the columns."""

    @functools.wraps(draw)
    def explained(*args: P.args, **kwargs: P.kwargs) -> "Axes":
        try:
            return draw(*args, **kwargs)
        except MissingColumn as error:
            raise ValueError(
                f"This figure needs the table of lt.experiments.{draw.__name__}, and "
                f"lt.plot.curves draws any other. {error}"
            ) from None

    return explained


@_figure
def einstein_demonstrations(
    table: Columns, y: Literal["ambiguity", "error"] = "ambiguity", *, ax: "Axes | None" = None
) -> "Axes":
    """The mean ambiguity, or the error, with a line for each carry.

    Args:
        table: From `lt.experiments.einstein_demonstrations`.
        y: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    label = _ERROR if choice(y, "y", "ambiguity", "error") == "error" else "mean ambiguity"
    return _lines(table, y, label, by="carry", log_y=True, ax=ax)


@_figure
def ginc_accuracy(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The accuracy, with a line for each length of example.

    Args:
        table: From `lt.experiments.ginc_accuracy`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _lines(table, "accuracy", "accuracy", by="k", ax=ax)


@_figure
def arithmetic_accuracy(
    table: Columns, *, leak: float | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The accuracy of each kind of prompt at one leak, by default the table's last.

    Args:
        table: From `lt.experiments.arithmetic_accuracy`.
        leak: Which leak to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _accuracy(table, leak, "prompt", ax)


@_figure
def separated_paths(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The log-ambiguity, with a line for each distance K.

    Args:
        table: From `lt.experiments.separated_paths`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _lines(table, "log_ambiguity", "mean log ambiguity (nats)", by="K", ax=ax)


@_figure
def hamming_shells(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The posterior mass, with a line for each distance from the true path.

    Args:
        table: From `lt.experiments.hamming_shells`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _lines(table, "mass", "mean posterior mass", by="distance", ax=ax)


@_figure
def pretraining_error(
    table: Columns, y: Literal["sup", "tv"] = "sup", *, ax: "Axes | None" = None
) -> "Axes":
    """The largest error, or the mean total variation, with a line for each predictor.

    Args:
        table: From `lt.experiments.pretraining_error`.
        y: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    label = "largest error" if choice(y, "y", "sup", "tv") == "sup" else "mean total variation"
    return _lines(table, y, label, x="documents", by="predictor", log_y=True, ax=ax)


@_figure
def trained_few_shot(
    table: Columns, y: Literal["error", "kl"] = "error", *, ax: "Axes | None" = None
) -> "Axes":
    """The error of both predictors, or the KL from the Bayes reader to the transformer.

    Args:
        table: From `lt.experiments.trained_few_shot`.
        y: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    if choice(y, "y", "error", "kl") == "error":
        return _lines(table, y, _ERROR, by="predictor", log_y=True, ax=ax)
    ax = _lines(rows_where(table, predictor="transformer"), y, "mean KL (nats)", ax=ax)
    ax.set_ylim(bottom=0)
    return ax


@_figure
def trained_chain_of_thought(
    table: Columns, *, leak: float | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The accuracy of both predictors at one leak, by default the table's last.

    Args:
        table: From `lt.experiments.trained_chain_of_thought`.
        leak: Which leak to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _accuracy(table, leak, "predictor", ax)


@_figure
def task_diversity(
    table: Columns, *, chains: Literal["seen", "fresh"] = "seen", ax: "Axes | None" = None
) -> "Axes":
    """The KL from each reader to the model, on the pool's chains or on fresh ones.

    Args:
        table: From `lt.experiments.task_diversity`.
        chains: Which texts to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows, label = rows_where(table, chains=chains), f"mean KL on {chains} chains (nats)"
    return _lines(rows, "kl", label, x="pool", by="reader", log_y=True, ax=ax)


@_figure
def belief_probe(
    table: Columns,
    *,
    model: Literal["trained", "untrained"] | None = "trained",
    ax: "Axes | None" = None,
) -> "Axes":
    """The beliefs read from a model, coloured by the exact ones. With None, the exact ones.

    Args:
        table: From `lt.experiments.belief_probe`.
        model: Whose beliefs to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows = rows_where(table, model=model or "trained")
    read, exact = (
        np.column_stack([numbers_of(rows, f"{source}_{state}") for state in range(3)])
        for source in ("read", "exact")
    )
    return simplex(exact if model is None else read, colors=exact, ax=ax)


@_figure
def copying_deviations(
    table: Columns, *, flip: float | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The measured and the promised deviations at one flip, by default the table's last.

    Args:
        table: From `lt.experiments.copying_deviations`.
        flip: Which source to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    flip = numbers_of(table, "flip")[-1] if flip is None else flip
    return _deviations(rows_where(table, flip=flip), f"largest deviation, flip {flip:g}", ax)


@_figure
def english_deviations(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The measured and the promised deviations, and that of the real text.

    Args:
        table: From `lt.experiments.english_deviations`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    return _deviations(table, "largest deviation", ax)


@_figure
def printed_bound_failures(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The share of texts that exceed each deviation, with a line for each choice of windows.

    Args:
        table: From `lt.experiments.printed_bound_failures`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    ax = _lines(table, "rate", "share of texts", x="threshold", by="estimate", ax=ax)
    at, promised = numbers_of(table, "threshold"), numbers_of(table, "promised")
    left, right, most = at[promised < 1].min(), at.max(), promised.min()
    ax.fill_between([left, right], 0, most, color="0.88", linewidth=0)
    ax.text(
        (left + right) / 2, most / 2, "what Theorem 4 allows", ha="center", va="center_baseline"
    )
    ax.set_ylim(0, 1.04)
    return ax


@_figure
def bounds_by_prompt(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The exact error and both of its bounds, with a colour for each kind of prompt.

    Args:
        table: From `lt.experiments.bounds_by_prompt`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names = "error", "printed bound", "corrected bound"
    return _lines(table, names, "error in probability", by="prompt", log_y=True, ax=ax)


@_figure
def steps_and_answers(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The measured ambiguity and both of its bounds, with a colour for each kind of prompt.

    Args:
        table: From `lt.experiments.steps_and_answers`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names = "measured", "upper bound", "lower bound"
    return _lines(table, names, "mean ambiguity of the path", by="prompt", log_y=True, ax=ax)


@_figure
def loss_split(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """The loss that no reader can avoid, the entropy that it equals, and the model's own.

    Args:
        table: From `lt.experiments.loss_split`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names = "information", "entropy_drop", "own"
    return _lines(table, names, "excess loss so far (nats)", x="tokens", ax=ax)


@_figure
def order_and_switch(
    table: Columns,
    *,
    measure: Literal["order", "order loss", "switch", "switch loss"] = "order",
    ax: "Axes | None" = None,
) -> "Axes":
    """One of the four measures, token by token.

    Args:
        table: From `lt.experiments.order_and_switch`.
        measure: Which measure to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    labels = {"order": "posterior of the true order", "switch": "belief in the second chain"}
    ax = curves(rows_where(table, measure=measure), "value", x="tokens", by="curve", ax=ax)
    ax.set(xlabel="tokens read", ylabel=labels.get(measure, "loss on the next token (nats)"))
    return ax


@_figure
def induction_circuit(
    table: Columns,
    y: Literal["previous", "duplicate", "induction", "ablated_kl"] = "ablated_kl",
    *,
    run: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """A score of each head of one run, or the KL from the Bayes reader without that head.

    Args:
        table: From `lt.experiments.induction_circuit`.
        y: Which measure to draw.
        run: Which training run to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    rows = rows_where(table, run=run)
    values = numbers_of(rows, y).reshape(len(distinct(rows, "block")), -1)
    label = "KL without the head (nats)" if y == "ablated_kl" else f"{y} score"
    return patching(values, label=label, ax=ax)


@_figure
def strategy_phases(table: Columns, *, pool: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """The strategies' weights over steps and pools, or for one `pool` with the runs' range.

    Args:
        table: From `lt.experiments.strategy_phases`.
        pool: The one pool to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    mean = across_seeds(table)
    if pool is None:
        ax = phases(mean, ax=ax)
        ax.set(xlabel="training step", ylabel=_X_LABELS["pool"])
        return ax
    ax = curves(rows_where(mean, pool=pool), "weight", x="step", by="strategy", log_x=True, ax=ax)
    ax.set(xlabel="training step", ylabel=f"weight, pool of {pool}")
    return ax


@_figure
def regression_diversity(
    table: Columns, *, tasks: Literal["seen", "fresh"] = "fresh", ax: "Axes | None" = None
) -> "Axes":
    """The distance from each reader to the model, on the pool's tasks or on fresh ones.

    Args:
        table: From `lt.experiments.regression_diversity`.
        tasks: Which prompts to draw.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    ax = curves(
        rows_where(table, tasks=tasks), "distance", x="pool", by="reader", log_y=True, ax=ax
    )
    ax.set(xlabel="tasks in the pool", ylabel=f"squared distance on {tasks} tasks")
    return ax


def _lines(table: Columns, y: Any, label: str, x: str = "demonstrations", **options: Any) -> "Axes":
    ax = curves(table, y, x=x, **options)
    ax.set(xlabel=_X_LABELS[x], ylabel=label)
    return ax


def _accuracy(table: Columns, leak: float | None, by: str, ax: "Axes | None") -> "Axes":
    leak = numbers_of(table, "leak")[-1] if leak is None else leak
    ax = _lines(rows_where(table, leak=leak), "accuracy", f"accuracy, leak {leak:g}", by=by, ax=ax)
    ax.set_ylim(0, 1.04)
    return ax


def _deviations(table: Columns, label: str, ax: "Axes | None") -> "Axes":
    return _lines(table, "deviation", label, x="tokens", by="curve", log_y=True, ax=ax)
