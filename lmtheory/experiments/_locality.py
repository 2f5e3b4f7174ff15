"""Steps help in a Bayes net when the training texts are local (Prystawski et al., 2023)."""

import itertools
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float

from .. import nn, zoo
from .._arguments.limits import count
from .._drawing.style import Axes
from .._predictors.predictor import Predictor, predictions
from .._tasks.bayes_net import FIRST_NAME, BayesNetTasks
from .._text.columns import Columns, cell, combine, rows_where
from .._text.tokens import as_batch
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._training import DEFAULTS

_WAYS = "direct", "through steps"


class _Tagged(eqx.Module):
    """A transformer to which each value comes as a token that also says whose value it is.

    A small model would spend most of its training on learning to join a value with its name.
    """

    inner: nn.Transformer
    vocab_size: int = eqx.field(static=True)

    def next_log_probs(self, tokens: Array) -> Array:
        names = jnp.roll(tokens, 1, axis=-1)
        tagged = jnp.where(tokens < FIRST_NAME, (1 + tokens) * self.vocab_size + names, tokens)
        rows = self.inner.next_log_probs(tagged.at[..., :1].set(tokens[..., :1]))
        return jax.nn.log_softmax(rows[..., : self.vocab_size])


def locality_of_steps(
    *, nodes: int = 20, radius: int = 2, steps: int = 1200, seed: int = 0
) -> Columns:
    """How well a transformer infers one node from another that it never saw in the same text.

    One model is trained on local texts of `zoo.bayes_net`, and one on whole texts. Each is told one
    node of a held-out pair, and is asked for the other. It answers directly, or first writes the
    values of the nodes between the two, which are then summed out exactly. The Bayes reader of the
    whole net is asked in the same ways, at step 0.

    Args:
        nodes: The nodes in the net, which has as many edges.
        radius: How far a local text reaches.
        steps: The training steps of each model.
        seed: Fixes the net and everything else that is random.

    Returns:
        A table of mean squared errors in the probability, which `lt.plot.locality_of_steps` draws.
        `marginal` is the error of an answer that ignores the given node.
    """
    model_key, data_key = random.split(random.key(seed))
    net = zoo.bayes_net(nodes, radius=None, held_out=0, seed=seed)
    local, whole = (zoo.bayes_net(nodes, radius=x, seed=seed) for x in (radius, None))
    routes = _routes(cast(BayesNetTasks, local.tasks))
    ends = [(route[0], route[-1]) for route in routes]
    truth = _estimates(net, ends)
    marginal = _estimates(net, [route[-1:] for route in routes])

    def errors(predictor: Predictor) -> Columns:
        found = *(_estimates(predictor, x) for x in (ends, routes)), marginal
        squares = (np.mean((x - truth) ** 2).reshape(1) for x in found)
        return dict(zip((*_WAYS, "marginal"), squares, strict=True))

    tables = {"Bayes reader": combine("step", {0: errors(net)})}
    steps = count(steps, "steps", 1)
    kept = sorted({max(steps * i // 4, 1) for i in range(1, 5)})
    for name, language in ("local texts", local), ("whole texts", whole):
        widest = int(np.sum(cast(BayesNetTasks, language.tasks).regions, axis=1).max())
        length = 2 * max(widest, *map(len, routes))
        size = language.vocab_size
        inner = nn.Transformer(3 * size, length, width=32, depth=2, heads=4, key=model_key)
        # The names are given in every question, so only the values are learned.
        options = DEFAULTS | {"where": lambda tokens: tokens < FIRST_NAME, "snapshots": kept}
        run = nn.train(
            _Tagged(inner, size), language, length=length, steps=steps, key=data_key, **options
        )
        tables[name] = combine("step", {k: errors(x) for k, x in run.snapshots.items()})
    return combine("predictor", tables)


def _routes(tasks: BayesNetTasks) -> list[tuple[int, ...]]:
    """A shortest way along the edges between the nodes of each held-out pair, in each direction."""
    from scipy.sparse import csgraph

    joined = np.array([np.isin(range(len(tasks.parents)), own) for own in tasks.parents])
    before = csgraph.shortest_path(joined, directed=False, return_predecessors=True)[1]
    routes = []
    for first, last in tasks.held_out:
        route = [last]
        while before[first, route[-1]] not in (first, -9999):  # SciPy's mark for no way at all.
            route.append(int(before[first, route[-1]]))
        routes += [(*route, first), (first, *route[::-1])]
    if not routes:
        raise ValueError("This net has no held-out pair. Use more nodes.")
    return routes


def _estimates(predictor: Predictor, routes: list) -> Float[np.ndarray, "route given"]:
    """The chance that each route's last node is 1, for each value of its first.

    The predictor is given each name in turn. A route of one node has nothing to be given.
    """
    texts, owners = [], []
    for index, route in enumerate(routes):
        names = [FIRST_NAME + node for node in route]
        for given, *between in itertools.product((0, 1), repeat=max(len(route) - 1, 1)):
            pairs = zip(names[:-1], (given, *between), strict=False)
            texts.append([names[-1], *itertools.chain(*pairs), names[-1]])
            owners.append((index, given))
    rows = np.asarray(predictions(predictor, as_batch(texts), None), np.float64)[
        :, 2::2, :FIRST_NAME
    ]
    found = np.zeros((len(routes), 2))
    for text, owner, logs in zip(texts, owners, rows, strict=True):
        values = [*text[2::2], 1]
        logs = logs[: len(values)] - np.logaddexp.reduce(logs[: len(values)], 1, keepdims=True)
        # The first value is given, so its own probability does not count.
        found[owner] += np.exp(logs[range(len(values)), values][min(len(values) - 1, 1) :].sum())
    return found


@figure(locality_of_steps)
def draw(table: Columns, *, ax: "Axes | None" = None) -> "Axes":
    """Both models' errors as they train, beside that of ignoring the given node.

    Args:
        table: From `lt.experiments.locality_of_steps`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    reader = rows_where(table, predictor="Bayes reader")
    rows = {k: np.asarray(x)[np.asarray(table["step"]) > 0] for k, x in table.items()}
    axis = "step", "training step"
    ax = lines(rows, _WAYS, "mean squared error", axis, by="predictor", ax=ax)
    for column, label in ("marginal", "ignoring the given node"), (_WAYS[1], "Bayes reader"):
        ax.axhline(level := reader[column].item(), color="0.35", linewidth=0.8)
        ax.text(0.01, level, label, transform=ax.get_yaxis_transform(), va="bottom", size="small")
    return ax


BY_DEFAULT = False
EXPERIMENTS = [
    Experiment(
        locality_of_steps,
        draw,
        full={"steps": 2000},
        cost=4,
        over_seeds=averaged("predictor", "step"),
    )
]


def section(result: Result) -> Section:
    table, settings = result.table, result.settings

    def errors(predictor: str) -> list[float]:
        step = settings["steps"] * (predictor != "Bayes reader")
        return [cell(table, way, predictor=predictor, step=step) for way in _WAYS]

    (direct, stepped), whole = errors("local texts"), errors("whole texts")
    helps = {
        (True, False): "Steps help only after local texts, as published.",
        (True, True): "Steps help after both kinds of text, so the finding comes out only in part.",
    }.get((stepped < 0.75 * direct, whole[1] < 0.75 * whole[0]), "The finding does not come out.")
    return Section(
        "Steps in a Bayes net",
        "Prystawski et al. (2023) find that steps help a model to link two variables only if its "
        "training texts were local.",
        f"{helps} With local texts the squared error is {direct:.3f} direct and {stepped:.3f} "
        f"through steps. With whole texts it is {whole[0]:.3f} and {whole[1]:.3f}.",
        f"The net has {settings['nodes']} nodes, where the paper's has 100. Transformers of two "
        "blocks learn the nodes' values from the reader's laws. A question is about two nodes that "
        "no text had together. The model is given the names of the nodes between them, and its "
        "steps are their values. Steps count as help if they cut the error by a quarter. Each seed "
        f"has its own net. {result.seeds_note}",
        [result.chart("The error in the probability of one node, given the other.")],
        [
            ["Squared error", *_WAYS],
            *(
                [name.capitalize(), *(f"{x:.3f}" for x in errors(name))]
                for name in ("local texts", "whole texts", "Bayes reader")
            ),
        ],
        {"Squared error of ignoring the given node": f"{table['marginal'][0]:.3f}"},
    )
