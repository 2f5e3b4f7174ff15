"""Input in the containers that people keep it in: pandas, masks, sets and sparse matrices."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import lmtheory as lt

from .families import assert_close, coins

KEY = jax.random.key(0)
NAMES = {"task_names": ["fair", "bent"], "vocabulary": ["H", "T"]}
MOVES = np.array([[0.9, 0.1, 0], [0, 0.5, 0.5], [0.2, 0, 0.8]])


@pytest.mark.parametrize(
    "prior",
    [
        pd.Series([0.8, 0.2], ["bent", "fair"]),
        {"bent": 0.8, "fair": 0.2},
        pd.Series([0.2, 0.8]),
        pd.Series([0.2, 0.8], [10, 20]),
    ],
    ids=["series", "dict", "no labels", "row numbers"],
)
def test_a_prior_is_read_by_name(prior):
    assert_close(coins(prior=prior, **NAMES).prior, [0.2, 0.8])
    world = lt.paths.World(
        coins(delimiter="T", **NAMES), lt.paths.Product([[0.5, 0.5]]), query_probs=prior
    )
    assert_close(np.exp(world.posterior(lt.Prompt([], "H")).log_evidence), 0.2 * 0.9 + 0.8 * 0.1)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"fiar": 1.0}, "Unknown task in prior 'fiar'. The nearest known name is 'fair'"),
        (pd.Series([0.8, 0.2], ["bent", "fiar"]), "Unknown task in prior 'fiar'"),
        ({0.2, 0.8}, "prior is a set"),
        (np.ma.array([0.2, 0.8], mask=[0, 1]), "prior has masked entries"),
    ],
)
def test_a_prior_that_could_be_misread_is_refused(prior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        coins(prior=prior, **NAMES)


def test_a_masked_suffix_is_padding_and_any_other_mask_is_refused():
    tokens = np.ma.array([[0, 1, 1], [1, 1, 0]], mask=[[0, 1, 1], [0, 0, 0]])
    expected = coins().log_prob([[0], [1, 1, 0]])
    assert_close(coins().log_prob(tokens), expected)
    assert_close(coins().log_prob(list(tokens)), expected)
    with pytest.raises(ValueError, match="masked"):
        coins().log_prob(tokens[:, ::-1])


@pytest.mark.parametrize("demonstrations", [[{"H", "T"}], {("H", "T"), ("T", "T")}, [({0, 1}, 0)]])
def test_a_set_in_a_prompt_is_refused(demonstrations):
    with pytest.raises(TypeError, match="is a set, which has no order"):
        lt.Prompt(demonstrations, "H")


@pytest.mark.parametrize("kind", [pd.Series, np.array, lambda x: np.array(x, object), pd.Index])
def test_strings_in_an_array_are_read_as_a_list_of_them(kind):
    language, texts, tasks = coins(**NAMES), ["H T T", "", "T"], ["bent", "fair", "bent"]
    assert_close(language.log_prob(kind(texts)), language.log_prob(texts))
    assert language.sample(KEY, 3, 2, kind(tasks)).tasks.tolist() == [1, 0, 1]
    assert coins(task_names=kind(["a", "b"])).task_names == ("a", "b")


def test_an_empty_cell_among_texts_is_named():
    with pytest.raises(ValueError, match="In sequence 1: nan is not a sequence"):
        coins(**NAMES).log_prob(pd.Series(["H T", np.nan], dtype=object))


def test_a_column_of_tokens_is_so_many_texts():
    assert coins().posterior(np.zeros((20, 1), int)).probs.shape == (20, 2)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_a_sparse_matrix_is_a_table(kind):
    assert_close(lt.markov.Source(kind(MOVES)).transitions, MOVES)
    assert_close(lt.NGramTasks([kind(MOVES)]).transitions, MOVES[None])
    assert_close(np.exp(lt.paths.Markov([1, 0, 0], kind(MOVES), 2).log_transitions), MOVES)


@pytest.mark.parametrize("start", [1, np.int32(1), {"b": 1.0}, pd.Series([1, 0, 0], list("bca"))])
def test_a_single_token_is_a_start(start):
    source = lt.markov.Source(MOVES, vocabulary=list("abc"))
    assert_close(source.as_language(start).tasks.initial, MOVES[None, 1])
    np.testing.assert_array_equal(source.sample(KEY, 4, 8, start), source.sample(KEY, 4, 8, [1]))


def test_a_labelled_chain_is_read_by_name():
    frame = pd.DataFrame(MOVES, list("abc"), list("abc")).loc[list("cab"), list("bac")]
    assert_close(lt.markov.Source(frame, vocabulary=list("abc")).transitions, MOVES)
    with pytest.raises(ValueError, match="rows and its columns, in different orders"):
        lt.markov.Source(frame)


@pytest.mark.parametrize("value", [[1, 2], np.array([1.0, 2.0]), "1", None])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("alpha", lambda x: lt.zoo.markov_pool(alpha=x)),
        ("alpha", lambda x: lt.CountPredictor([[0]], 2, x)),
        ("prior_imbalance", lambda x: lt.zoo.einstein(prior_imbalance=x)),
        ("smoothing", lambda x: lt.markov.Source.from_text("abc", 1, smoothing=x)),
    ],
)
def test_what_is_not_one_number_is_named(name, call, value):
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        call(value)
