"""Figures show the numbers that they are given, and text as text."""

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import lmtheory as lt

from .families import assert_close
from .test_cli import HOSTILE


@pytest.fixture
def ax():
    return Figure().add_subplot()


def legend(ax):
    assert not any(text.get_parse_math() for text in ax.get_legend().get_texts())
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_draw_each_group_with_its_band_and_its_own_style(ax):
    values = np.arange(10.0)
    table = {"task": np.repeat(HOSTILE, 2), "demonstrations": [0, 1] * 5, "$y$": values}
    table |= {"$y$_low": values - 0.25, "$y$_high": values + 0.5}
    assert lt.plot.curves(table, "$y$", by="task", ax=ax) is ax
    assert legend(ax) == HOSTILE
    assert_close([line.get_ydata() for line in ax.lines], values.reshape(5, 2))
    bands = [band.get_paths()[0].get_extents().intervaly for band in ax.collections]
    assert_close(bands, values.reshape(5, 2) + np.array([[-0.25, 0.5]]))
    assert len({x.get_color() for x in ax.lines}) == len({x.get_marker() for x in ax.lines}) == 5
    assert (ax.get_ylabel(), ax.yaxis.label.get_parse_math()) == ("$y$", False)


def test_curves_run_from_left_to_right(ax):
    table = {"demonstrations": [8, 0, 2, 2], "accuracy": [0.8, 0.1, 0.2, 0.2]}
    (line,) = lt.plot.curves(table, ax=ax).lines
    assert_close(line.get_xydata(), [[0, 0.1], [2, 0.2], [2, 0.2], [8, 0.8]])


def test_what_would_be_drawn_wrongly_is_refused(ax):
    table = {"demonstrations": [0, 1], "accuracy": [0.1, 0.2]}
    for change, error, message in [
        ({"accuracy": ["0.1", "0.2"]}, TypeError, "'accuracy' must hold numbers"),
        ({"demonstrations": ["0", "1"]}, TypeError, "'demonstrations' must hold numbers"),
        ({"accuracy_low": ["0", "0"], "accuracy_high": [1, 1]}, TypeError, "'accuracy_low' must"),
        ({"demonstrations": [1, 1]}, ValueError, "demonstrations = 1. .* by="),
        ({"accuracy": [0.1]}, ValueError, "equally long"),
        ({"demonstrations": [], "accuracy": []}, ValueError, "not empty"),
    ]:
        with pytest.raises(error, match=message):
            lt.plot.curves(table | change, ax=ax)
    with pytest.raises(TypeError, match="as ax="):
        lt.plot.curves(table, ax)
    with pytest.raises(TypeError, match="ax must be of type Axes, not Figure"):
        lt.plot.curves(table, ax=ax.figure)
    with pytest.raises(ValueError, match=r"Row 0 of points adds up to -3\.3"):
        lt.plot.simplex(np.log([[1 / 3] * 3]), ax=ax)
    with pytest.raises(TypeError, match="not a Posterior"):
        lt.plot.simplex(lt.zoo.einstein().posterior("Curie"), ax=ax)
    assert not ax.has_data()


def test_a_trajectory_shows_the_posterior_and_the_tokens(ax):
    tasks = lt.NGramTasks(0.5 * np.eye(5) + 0.1, order=0)
    language, text = lt.Language(tasks, vocabulary=HOSTILE, task_names=HOSTILE), "$x$ $x$ =1+1"
    posterior = language.posterior_trajectory(text)
    lt.plot.trajectory(posterior, language=language, tokens=text, ax=ax)
    assert legend(ax) == HOSTILE
    assert_close(np.transpose([line.get_ydata() for line in ax.lines]), posterior.probs)
    ticks = [(tick.get_text(), tick.get_parse_math()) for tick in ax.get_xticklabels()]
    assert ticks == [(word, False) for word in ["(start)", *text.split()]]


def test_of_many_tasks_a_trajectory_keeps_the_winner(ax):
    language = lt.Language(lt.NGramTasks(0.5 * np.eye(10) + 0.05, order=0))
    lt.plot.trajectory(language.posterior_trajectory([9] * 50), ax=ax)
    assert (len(ax.lines), legend(ax)[-1]) == (6, "task 9")


def test_an_experiment_is_drawn_at_the_chosen_setting(ax):
    table = {"leak": [0, 0, 1, 1], "prompt": ["a"] * 4, "demonstrations": [0, 1, 0, 1]}
    table["accuracy"] = [0.1, 0.2, 0.3, 0.4]
    lt.plot.arithmetic_accuracy(table, leak=0, ax=ax)
    lt.plot.arithmetic_accuracy(table, ax=ax)
    assert_close([line.get_ydata() for line in ax.lines], [[0.1, 0.2], [0.3, 0.4]])
    with pytest.raises(ValueError, match=r"No row has leak = 0\.5\. The table has \[0, 1\]"):
        lt.plot.arithmetic_accuracy(table, leak=0.5, ax=ax)
    with pytest.raises(
        ValueError, match=r"table of lt\.experiments\.ginc_accuracy.*Unknown column 'k'"
    ):
        lt.plot.ginc_accuracy(table, ax=ax)


def test_without_axes_each_call_makes_a_figure():
    matplotlib.use("agg")
    first, second = (lt.plot.simplex(np.eye(3)) for _ in range(2))
    assert first.figure is not second.figure
    assert_close(first.collections[0].get_offsets().data, [[0, 0], [1, 0], [0.5, 0.75**0.5]])


def test_a_trajectory_refuses_what_does_not_fit(ax):
    language = lt.zoo.einstein()
    trajectory = language.posterior_trajectory("Einstein was")
    for posterior, options, message in [
        (language.posterior("Einstein"), {}, "one sequence's trajectory"),
        (language.posterior(["Einstein was", "Curie was"]), {}, "not a trajectory"),
        (trajectory, {"tokens": "Einstein was"}, "needs language="),
        (trajectory, {"tokens": "Einstein", "language": language}, "follows 2 tokens"),
        (trajectory, {"language": lt.zoo.mess3()}, "has 3 tasks"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.plot.trajectory(posterior, ax=ax, **options)


@pytest.mark.parametrize("points", [6, 7, 10])
def test_long_tick_labels_do_not_overlap(points):
    figure = Figure(figsize=(4.6, 3.4), layout="constrained")
    table = {"tokens": 4 ** np.arange(4, 4 + points), "y": np.arange(points)}
    ax = lt.plot.curves(table, "y", x="tokens", ax=figure.add_subplot())
    figure.draw_without_rendering()
    edges = [tick.get_window_extent().intervalx for tick in ax.get_xticklabels() if tick.get_text()]
    assert len(edges) >= 3
    assert (np.diff(np.ravel(edges)) > 0).all()
