"""Input that can be read two ways is refused, and the error's advice gives each reading."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import lmtheory as lt
from lmtheory import markov

from .families import assert_close

LAW = np.array([0.1, 0.2, 0.3, 0.4])
BASES = lt.Language(lt.HMMTasks([[1.0]], [[[1.0]]], LAW[None, None]), vocabulary=list("ACGT"))
COLUMN = np.array([[1], [2], [0], [1]])
SOURCE = markov.Source([[0.9, 0.1], [0.3, 0.7]])
TEXTS = np.random.default_rng(0).integers(2, size=(4, 6))


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series, lambda x: [x, x]])
@pytest.mark.parametrize(
    "read",
    [
        BASES.log_prob,
        BASES.posterior,
        BASES.smoothed_beliefs,
        lambda text: BASES.response_log_prob("A", text),
        lambda text: lt.kl(BASES, BASES, text),
    ],
)
def test_strings_of_one_token_each_are_refused(read, kind):
    with pytest.raises(ValueError, match=r"one text or 4 texts.*' '\.join.*lt\.Prompt\(query=x\)"):
        read(kind("C G A C".split()))  # noqa: SIM905


def test_each_reading_of_such_strings_can_be_had():
    strings, logs = list("CGAC"), np.log(LAW[COLUMN[:, 0]])
    each = [lt.Prompt(query=x) for x in strings]
    assert_close(BASES.log_prob(" ".join(strings)), logs.sum())
    assert_close(BASES.log_prob(each), logs)
    assert_close(BASES.most_likely_states(each).log_prob, logs)
    assert BASES.encode(["C"]).shape == (1, 1)
    assert BASES.encode(["C", "G A"]).shape == (2, 2)


@pytest.mark.parametrize("column", [COLUMN, COLUMN.tolist(), pd.DataFrame(COLUMN)])
@pytest.mark.parametrize(
    "read",
    [
        BASES.smoothed_beliefs,
        BASES.most_likely_states,
        lambda x: jax.jit(BASES.smoothed_beliefs)(np.asarray(x)),
        lambda x: BASES.most_likely_states(np.stack([x, x])),
        lambda x: lt.CountPredictor(x, 4, 1.0),
        lambda x: markov.windows(x, 0),
    ],
)
def test_a_column_is_refused_where_texts_of_one_token_make_no_sense(read, column):
    with pytest.raises(ValueError, match="one text in a column or 4 texts of one token"):
        read(column)


def test_each_reading_of_a_column_can_be_had():
    logs, padded = np.log(LAW[COLUMN[:, 0]]), np.append(COLUMN, np.full_like(COLUMN, lt.PAD), -1)
    assert_close(BASES.log_prob(COLUMN), logs)
    assert_close(BASES.most_likely_states(padded).log_prob, logs)
    assert_close(BASES.most_likely_states(COLUMN[..., 0]).log_prob, logs.sum())
    assert_close(markov.fit_table(markov.windows(padded, 0), 4), np.eye(4)[COLUMN[:, 0]])
    assert lt.CountPredictor(padded, 4, 1.0).vocab_size == 4
    assert lt.CountPredictor(COLUMN.T, 4, 1.0).vocab_size == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda x: markov.fit_table(x, 2),
        lambda x: markov.fit_class(x, np.full((3,) + (2,) * 6, 0.5)),
        lambda x: markov.empirical_risk(x, SOURCE.transitions, 1),
        lambda x: markov.largest_deviation(SOURCE, x),
        jax.jit(lambda x: markov.largest_deviation(SOURCE, x)),
        lambda x: markov.fit_model(x, lt.Language(lt.NGramTasks([[0.5, 0.5]])), steps=1),
    ],
)
def test_short_texts_are_not_taken_for_windows(use):
    with pytest.raises(ValueError, match=r"lt\.markov\.windows\(texts, n\).*lt\.markov\.Windows"):
        use(TEXTS)


def test_windows_stay_windows_wherever_an_array_could_go():
    def risk(windows):
        return markov.empirical_risk(windows, SOURCE.transitions, 1)

    windows = markov.windows(TEXTS, 2)
    expected = risk(windows)
    for same in (
        windows[..., 1:],
        markov.Windows(np.asarray(windows).tolist()),
        pickle.loads(pickle.dumps(windows)),
        copy.deepcopy(windows),
        jax.jit(lambda texts: markov.windows(texts, 2))(TEXTS),
        markov.windows(list(TEXTS), 2),
    ):
        assert_close(risk(same), expected)
    assert_close(jax.jit(jax.vmap(risk))(windows), expected)
    assert_close([risk(x) for x in windows], expected)
    assert_close(risk(windows.reshape(-1, 3)), expected.mean())
    np.testing.assert_array_equal(windows[..., 0], TEXTS[:, :-2])
    assert (windows == np.asarray(windows)).all()
    ones = jax.jit(lambda x: (jnp.sum(x), (x == 1).sum()))(windows)
    assert ones[0] == ones[1] == np.sum(windows)


def test_ragged_texts_are_cut_into_windows():
    table = markov.fit_table(markov.windows([[0, 0, 1], [1, 0]], 1), 2)
    assert_close(table, [[[0.5, 0.5], [0.5, 0.5]], [[0.5, 0.5], [1, 0]]])
