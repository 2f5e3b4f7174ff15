"""Readers of composed languages, with a trained transformer beside each."""

from typing import Any, Literal

import numpy as np
from jax import random

from .. import zoo
from .._arguments.limits import count
from .._drawing.style import Axes
from .._language.language import Language
from .._statistics.intervals import with_intervals
from .._tasks.dirichlet import DirichletTasks
from .._tasks.switching import SwitchingTasks
from .._text.columns import Columns, combine, rows_where
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._training import trained


def order_and_switch(
    *, length: int = 32, num: int = 512, steps: int = 200, seed: int = 0
) -> Columns:
    """How the Bayes reader finds the order of a chain, and the place of a switch.

    The first language draws a new chain of order 0, 1 or 2 for each text. The second switches
    between two chains, and its texts are written by the first chain up to the middle, and then by
    the second.

    Args:
        length: The tokens in a text.
        num: The texts that each point is a mean over.
        steps: The training steps of each transformer.
        seed: Fixes the texts and the training.

    Returns:
        A table of `value` by `tokens`, for each `curve` of four kinds of `measure`: "order", the
        posterior of the true order; "switch", the belief in the second chain; and the loss of the
        reader and the transformer on each language.
    """
    model_key, text_key = random.split(random.key(seed))
    half, places = count(length, "length", 2) // 2, np.arange(length + 1)

    def curves(values: dict[str, np.ndarray], within: tuple[int, int] | None = (0, 1)) -> Columns:
        each = {
            k: {"tokens": places[: x.shape[1]]} | with_intervals("value", x.T, within=within)
            for k, x in values.items()
        }
        return combine("curve", each)

    def losses(language: Language, tokens: np.ndarray) -> Columns:
        both = {
            "Bayes reader": language,
            "transformer": trained(language, length, steps, model_key),
        }
        rows = {k: np.asarray(x.next_log_probs(tokens))[:, :-1] for k, x in both.items()}
        nats = {k: -np.take_along_axis(x, tokens[..., None], 2)[..., 0] for k, x in rows.items()}
        return curves(nats, within=None)

    orders = Language(DirichletTasks(4, [0, 1, 2], 0.3))
    truth = np.arange(count(num, "num", 3)) % 3
    texts = np.asarray(orders.sample(text_key, num, length, truth).tokens)
    probs = np.asarray(orders.posterior_trajectory(texts).probs)

    chains: Any = zoo.markov_pool(2, 4, alpha=0.5)
    switching, rng = Language(SwitchingTasks(chains.tasks, 0.05)), np.random.default_rng(seed)
    edges, switched = (
        np.exp(np.asarray(chains.tasks.log_rows)).cumsum(axis=2),
        np.full((num, length), -1),
    )
    for t in range(length):  # Row 0 is the first token's law, and the column before it holds -1.
        rows = edges[int(t >= half), switched[:, t - 1] + 1, :-1]
        switched[:, t] = (rng.random((num, 1)) > rows).sum(axis=1)
    beliefs = {"so far": switching.beliefs, "in hindsight": switching.smoothed_beliefs}
    measures = {
        "order": curves({f"order {k}": probs[truth == k, :, k] for k in range(3)}),
        "order loss": losses(orders, texts),
        "switch": curves({k: np.asarray(x(switched))[:, :, 0, 1] for k, x in beliefs.items()}),
        "switch loss": losses(switching, switched),
    }
    return combine("measure", measures)


@figure(order_and_switch)
def draw(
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
    rows = rows_where(table, measure=measure)
    label = labels.get(measure, "loss on the next token (nats)")
    return lines(rows, "value", label, x=("tokens", "tokens read"), by="curve", ax=ax)


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        order_and_switch,
        draw,
        full={"num": 4096, "steps": 2000},
        cost=2,
        over_seeds=averaged("measure", "curve", "tokens"),
    )
]


def section(result: Result) -> Section:
    table, settings = result.table, result.settings
    middle = settings["length"] // 2

    def values(measure: str, curve: str) -> np.ndarray:
        return rows_where(table, measure=measure, curve=curve)["value"]

    def noticed(curve: str) -> str:
        after = np.flatnonzero(values("switch", curve)[middle + 1 :] > 0.5)
        return f"token {middle + 1 + after[0]}" if len(after) else "no token"

    orders = [values("order", f"order {order}")[-1] for order in range(3)]
    excess = {
        x: (values(f"{x} loss", "transformer") - values(f"{x} loss", "Bayes reader")).mean()
        for x in ("order", "switch")
    }
    return Section(
        "Finding the order of a chain, and the place of a switch",
        "A Bayes reader weighs kinds of explanation as it weighs tasks. It should find how much "
        "context a new chain uses, and notice a switch late, but place it well in hindsight.",
        f"The true order ends with a mean posterior of {np.mean(orders):.2f}. A switch at token "
        f"{middle + 1} is noticed at {noticed('so far')}, and placed at {noticed('in hindsight')} "
        "in hindsight.",
        f"The texts have {settings['length']} tokens of 4 kinds, and each point is a mean over "
        f"{settings['num']:,} of them, or over a third of them for one order. A switch counts as "
        "noticed where the mean belief passes 1/2. Each transformer is trained for "
        f"{settings['steps']:,} steps. {result.seeds_note}",
        [
            result.chart("A new chain in every text: the posterior of its order."),
            result.chart("The loss on those texts.", measure="order loss"),
            result.chart("A switch in the middle: who wrote each token?", measure="switch"),
            result.chart("The loss around that switch.", measure="switch loss"),
        ],
        figures={
            f"The transformer's excess loss in nats, {k}": f"{x:.3f}" for k, x in excess.items()
        },
    )
