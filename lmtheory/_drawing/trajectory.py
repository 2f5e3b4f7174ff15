"""A posterior, token by token."""

import numpy as np

from .._arguments.tables import TableLike, as_known_table
from .._language.language import Language
from .._reader.posterior import Posterior
from .._text.tokens import PAD
from .._text.vocabulary import Text
from .style import DASHES, STYLES, Axes, axes, finish

_NAMED_TOKENS = 40


def trajectory(
    posterior: Posterior | TableLike,
    *,
    language: Language | None = None,
    tokens: Text | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw how one sequence's posterior or beliefs move. Of many lines, the six that rise highest.

    Args:
        posterior: A `posterior_trajectory`, or the `beliefs` or `smoothed_beliefs` of one sequence.
        language: Gives the names of the tasks and the tokens.
        tokens: The sequence. With `language`, up to 40 tokens are written along the axis.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    probs, states = _lines_of(posterior)
    tasks = probs.shape[1] // (states or 1)
    if language is not None and language.num_tasks != tasks:
        raise ValueError(f"posterior has {tasks} tasks, and language {language.num_tasks}.")
    words = None
    if tokens is not None:
        if language is None:
            raise ValueError("tokens needs language=, which names them.")
        ids = np.asarray(language.encode(tokens))
        if ids.shape != (len(probs) - 1,):
            raise ValueError(
                f"posterior follows {len(probs) - 1} tokens, but tokens is {ids.shape}."
            )
        words = ["(start)", *(language.vocabulary[token] for token in ids[ids != PAD])]
        probs = probs[: len(words)]

    ax, short = axes(ax, (6.4, 3.2)), len(probs) <= _NAMED_TOKENS + 1
    shown = np.sort(np.argsort(-np.nan_to_num(probs).max(axis=0), kind="stable")[: len(STYLES)])
    lines = []
    for index, (task, (colour, marker)) in enumerate(zip(shown, STYLES, strict=False)):
        style: dict = {"color": colour, "linestyle": DASHES[index % len(DASHES)]}
        lines += ax.plot(probs[:, task], marker=marker if short else "", fillstyle="none", **style)
    if words is not None and short:
        slant: dict = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(len(words)), words, parse_math=False, **slant)
    else:
        ax.locator_params(axis="x", integer=True)
    ax.set_ylim(-0.04, 1.04)

    def name(line: int) -> str:
        task, state = divmod(line, states or 1)
        parts = [
            f"task {task}" if language is None else language.task_names[task],
            f"state {state}",
        ]
        return ", ".join(parts[:1] if states is None else parts[tasks == 1 :])

    beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    label = "posterior" if states is None else "belief"
    return finish(ax, "tokens read", label, lines, list(map(name, shown)), **beside)


def _lines_of(result: Posterior | TableLike) -> tuple[np.ndarray, int | None]:
    """`[time + 1, line]`, and for beliefs the number of states."""
    if not isinstance(result, Posterior):
        if np.ndim(result) != 3:  # pyright: ignore[reportArgumentType]
            raise TypeError(
                "posterior must be of type Posterior, or one sequence's beliefs, "
                "[time + 1, task, state]."
            )
        beliefs = as_known_table(result, "The beliefs")
        return beliefs.reshape(len(beliefs), -1), beliefs.shape[2]
    probs = np.asarray(result.probs)
    if probs.ndim != 2:
        raise ValueError(
            f"posterior must be one sequence's trajectory, [time + 1, task], not {probs.shape}."
        )
    if abs(result.log_evidence[0]) > 1e-3:
        raise ValueError(
            "The first row of posterior has seen tokens, so this is not a trajectory. Pass the "
            "result of posterior_trajectory, not that of posterior."
        )
    return probs, None
