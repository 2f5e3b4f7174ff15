"""Tables with labels on their axes are read by name, in whatever order they come."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import lmtheory as lt

WORDS, STATES = ["sun", "rain", "fog"], ["hot", "cold"]
SORTED = sorted(WORDS)
MOVES = np.array([[0.8, 0.1, 0.1], [0.3, 0.4, 0.3], [0.2, 0.3, 0.5]])
FIRST = np.array([0.6, 0.3, 0.1])
CHAIN, OPENING = pd.DataFrame(MOVES, WORDS, WORDS), pd.Series(FIRST, WORDS)
START = pd.Series([0.9, 0.1], STATES)
HIDDEN = pd.DataFrame([[0.7, 0.3], [0.4, 0.6]], STATES, STATES)
EMITS = pd.DataFrame(MOVES[:2], STATES, WORDS)
COINS = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]], ["heads", "tails"], ["H", "T"])


class Cube:
    """What xarray's `DataArray` shows of itself: any number of labelled axes."""

    def __init__(self, values, *labels):
        self.values, self.labels, self.shape = np.asarray(values), labels, np.shape(values)
        self.dims = range(len(labels))

    def get_index(self, axis):
        return pd.Index(self.labels[axis])

    def __array__(self, dtype=None, copy=None):
        return self.values


def backwards(values, *labels):
    """The table with every axis but the task's reversed, and labelled to match."""
    flipped = np.flip(values, tuple(range(1, np.ndim(values))))
    return Cube(flipped, range(len(values)), *(x[::-1] for x in labels))


def assert_same(found, expected):
    """Equal structures share compiled programs, and with equal numbers they have one law."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-6)


def named(tasks, **options):
    return lt.Language(tasks, vocabulary=WORDS, **options)


def test_a_chain_is_read_by_name_in_every_order_of_its_rows_and_columns():
    for rows, columns in itertools.product(itertools.permutations(WORDS), [WORDS, SORTED]):
        frame = CHAIN.loc[list(rows), columns]
        language = named(lt.NGramTasks([frame, CHAIN], [OPENING[SORTED], OPENING]))
        assert_same(language, named(lt.NGramTasks([MOVES] * 2, [FIRST] * 2)))


def test_hidden_states_are_lined_up_in_the_order_of_the_first_table():
    tables = [START], [HIDDEN.iloc[::-1]], [EMITS.loc[STATES[::-1], SORTED]]
    plain = lt.HMMTasks(*([x.to_numpy()] for x in (START, HIDDEN, EMITS)))
    assert_same(named(lt.HMMTasks(*tables)), named(plain))


def test_tables_with_more_axes_are_read_by_name():
    rng = np.random.default_rng(0)
    deep, edges = rng.dirichlet([1] * 3, (2, 3, 3)), rng.dirichlet([1] * 6, (1, 2))
    edges = edges.reshape(1, 2, 3, 2).swapaxes(1, 2)
    opening = rng.dirichlet([1] * 9, 2).reshape(2, 3, 3)
    found = lt.NGramTasks(backwards(deep, *[WORDS] * 3), backwards(opening, WORDS, WORDS))
    assert_same(named(found), named(lt.NGramTasks(deep, opening)))
    found = lt.EdgeHMMTasks([START], backwards(edges, WORDS, STATES, STATES))
    assert_same(named(found), named(lt.EdgeHMMTasks([START.to_numpy()], edges)))
    found = lt.TableTasks([[OPENING[SORTED]], [CHAIN], backwards(deep[:1], *[WORDS] * 3)])
    assert_same(named(found), named(lt.TableTasks([[FIRST], [MOVES], deep[:1]])))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: lt.Delimited(x, every=2),
        lambda x: lt.UnionTasks(x, lt.NGramTasks([CHAIN]), lt.DirichletTasks(3, 1, 1.0)),
        lambda x: lt.SwitchingTasks(x, 0.1),
        lambda x: lt.ChangePointTasks(x, [0.1]),
        lt.AbstractWrappedTasks,
    ],
)
def test_labels_are_found_inside_other_families(wrap):
    found = lt.NGramTasks(lt.Logs([np.log(CHAIN.loc[SORTED, SORTED])]))
    assert_same(named(wrap(found)), named(wrap(lt.NGramTasks([MOVES]))))


def test_with_no_vocabulary_the_first_labels_give_the_ids():
    union = lt.UnionTasks(lt.NGramTasks([CHAIN]), lt.NGramTasks([CHAIN.loc[SORTED, SORTED]]))
    assert_same(lt.Language(union).tasks.families[1], lt.NGramTasks([MOVES]))


def test_a_saved_family_keeps_its_labels(tmp_path):
    lt.save(lt.NGramTasks([CHAIN.loc[SORTED, SORTED]]), tmp_path / "chain.safetensors")
    assert_same(named(lt.load(tmp_path / "chain.safetensors")), named(lt.NGramTasks([MOVES])))


def test_rows_follow_a_header_and_integers_are_ids():
    header = CHAIN.loc[SORTED, SORTED].reset_index(drop=True)
    numbered = pd.DataFrame(MOVES).loc[[2, 0, 1], [1, 2, 0]]
    for frame in header, numbered:
        assert_same(named(lt.NGramTasks([frame])), named(lt.NGramTasks([MOVES])))


def test_tasks_are_read_by_name():
    options = {"vocabulary": ["H", "T"], "task_names": ["tails", "heads"]}
    for wrap in lambda x: x, lambda x: lt.Delimited(x, every=1):
        found, plain = (wrap(lt.NGramTasks(x, order=0)) for x in (COINS, COINS.to_numpy()[::-1]))
        assert_same(lt.Language(found, **options), lt.Language(plain, **options))
    prior, coins = pd.Series({"tails": 0.75, "heads": 0.25}), lt.NGramTasks(COINS, order=0)
    for holder in lt.Language(coins, prior), lt.SwitchingTasks(coins, 0.1, prior):
        np.testing.assert_allclose(np.exp(holder.log_prior), [0.25, 0.75], atol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: lt.Language(lt.NGramTasks([CHAIN]), vocabulary=["Sun", "rain", "fog"]),
            "the token 'sun', which is not in vocabulary. The nearest known name is 'Sun'",
        ),
        (
            lambda: lt.HMMTasks([START], [HIDDEN], [EMITS.rename({"hot": "warm"})]),
            r"emissions\[0\] has the state 'warm', which is not in initial\[0\]",
        ),
        (
            lambda: lt.HMMTasks([[0.9, 0.1]], [HIDDEN], [EMITS.iloc[::-1]]),
            r"initial has no labels.*order of transitions\[0\] or in that of emissions\[0\]",
        ),
        (
            lambda: named(lt.NGramTasks([CHAIN.loc[SORTED, SORTED]], [FIRST])),
            r"initial has no labels.*order of transitions\[0\] or in that of vocabulary",
        ),
        (
            lambda: lt.NGramTasks([CHAIN.rename(index={"fog": "sun"}, columns={"fog": "sun"})]),
            "the same label for two tokens",
        ),
        (
            lambda: lt.GeneratedTasks(lt.NGramTasks([CHAIN]).subfamily, 1),
            "make gives tables with labels",
        ),
    ],
)
def test_labels_that_could_be_misread_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_table_with_no_labels_may_stand_beside_them_if_its_order_cannot_matter():
    found = lt.HMMTasks([[0.5, 0.5]], [HIDDEN], [EMITS.iloc[::-1]])
    np.testing.assert_allclose(found.emissions[0], MOVES[:2], atol=1e-6)


@pytest.mark.parametrize("names", [["heads", "tails"], None])
def test_a_series_of_other_strings_is_no_prior(names):
    coins = lt.NGramTasks(COINS.to_numpy(), order=0)
    prior = pd.Series([0.9, 0.1], ["Tails", "Heads"])
    with pytest.raises(ValueError, match=r"Unknown task in prior 'Tails'.*to_numpy"):
        lt.Language(coins, prior, task_names=names)
    with pytest.raises(ValueError, match="Unknown task in prior 'Tails'"):
        lt.Language(coins, task_names=names).with_prior(prior)


def test_a_prior_with_shuffled_numbers_can_be_read_two_ways():
    coins = lt.NGramTasks(COINS.to_numpy(), order=0)
    counted = pd.Series([1, 1, 1, 0]).value_counts(normalize=True)
    with pytest.raises(ValueError, match=r"sort_index.*to_numpy"):
        lt.Language(coins, counted)
    np.testing.assert_allclose(lt.Language(coins, counted.sort_index()).prior, [0.25, 0.75], 1e-6)


def test_a_source_reads_its_starts_and_hypotheses_by_name():
    source, frame = lt.markov.Source(MOVES, vocabulary=WORDS), CHAIN.loc[SORTED, SORTED]
    assert lt.markov.risk(source, frame, loss="distance") == pytest.approx(0, abs=1e-15)
    np.testing.assert_allclose(
        lt.markov.risk(source, [frame, CHAIN], 1, loss="distance"), 0, 0, 1e-15
    )
    pairs = lt.markov.Source(np.stack([MOVES] * 3), vocabulary=WORDS)
    first = [pairs.as_language(x).tasks.initial for x in (frame / 3, MOVES / 3)]
    np.testing.assert_allclose(*first, atol=1e-6)
    with pytest.raises(ValueError, match="the token 'sun', which is not in the token names"):
        lt.markov.Source(CHAIN, vocabulary=["a", "b", "c"])
