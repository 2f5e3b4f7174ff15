"""Sources as chains: classes, laws, mixing, sampling and fitting."""

import math

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64
from lmtheory.markov import NotConverged, Source
from lmtheory.markov._sampling import threefry

from . import markov_oracles as oracle
from .families import assert_close

KEY = jax.random.key(0)
SHAPES = st.sampled_from([(1, 2), (2, 0), (3, 0), (2, 1), (5, 1), (2, 2), (3, 2), (2, 3), (2, 4)])
TABLES = st.builds(
    lambda seed, shape, zeros: oracle.random_table(seed, *shape, zeros),
    st.integers(0, 10**6),
    SHAPES,
    st.sampled_from([0.0, 0.4, 0.7, 1.0]),
)


def mixes(table):
    return list(oracle.classes(oracle.chain_matrix(table)).values()) == [1]


def test_a_chain_with_zeros():
    source = Source([[0.5, 0, 0.5], [0.25, 0.75, 0], [0.25, 0.75, 0]])
    assert_close(source.stationary(), [1 / 3, 1 / 2, 1 / 6])


def test_the_identity_has_two_classes():
    source = Source(np.eye(2))
    assert [c.tolist() for c in source.chain.recurrent_classes] == [[0], [1]]
    assert_close(source.chain.stationary_laws(), np.eye(2))
    with pytest.raises(ValueError, match="2 recurrent classes"):
        source.stationary()
    assert_close(source.stationary([0.3, 0.7]), [0.3, 0.7])
    assert_close(source.stationary([1]), [0, 1])


def test_a_periodic_chain_has_a_law_and_never_mixes():
    source = Source([[0, 1], [1, 0]])
    assert_close(source.stationary(), [0.5, 0.5])
    assert source.chain.periods.tolist() == [2]
    assert source.mixing_time(0, 0.1) == source.printed_mixing_time(0, 0.1) == math.inf
    assert source.spectral_gap() == 0


def test_a_nearly_reducible_chain_keeps_its_digits(dtype):
    source = Source([[1 - 1e-13, 1e-13], [3e-13, 1 - 3e-13]])
    np.testing.assert_allclose(source.stationary(), [0.75, 0.25], rtol=1e-12)
    np.testing.assert_allclose(source.spectral_gap(), 4e-13, rtol=1e-12)
    # The distance is 0.75 (1 - 4e-13)^(t + 1).
    expected = math.log(0.01 / 0.75) / math.log1p(-4e-13)
    np.testing.assert_allclose(source.mixing_time(0, 0.01), expected, rtol=1e-11)


def test_the_block_chain_of_the_alternating_source_splits():
    source = Source(np.broadcast_to([[0.0, 1], [1, 0]], (2, 2, 2)))
    assert [c.tolist() for c in source.chain.recurrent_classes] == [[1, 2]]
    assert [c.tolist() for c in source.block_chain.recurrent_classes] == [[1], [2]]
    assert source.block_chain.transient_states.tolist() == [0, 3]


@settings(max_examples=150)
@given(TABLES, st.booleans())
def test_chains_match_their_definition(table, block):
    source = Source(table)
    chain = source.block_chain if block else source.chain
    matrix = oracle.chain_matrix(table, max(source.order, 1) if block else 1)
    assert_close(chain.matrix(), matrix)
    classes, limits = oracle.classes(matrix), oracle.long_run(matrix)
    assert [tuple(c.tolist()) for c in chain.recurrent_classes] == list(classes)
    assert chain.periods.tolist() == list(classes.values())
    assert set(chain.transient_states) == set(range(len(matrix))).difference(*classes)
    laws = chain.stationary_laws().reshape(len(classes), -1)
    assert_close(laws, limits[[members[0] for members in classes]])
    start = np.random.default_rng(0).dirichlet(np.ones(len(matrix)))
    assert_close(chain.stationary(start).ravel(), start @ limits)


@given(st.integers(0, 10**6))
def test_every_entry_of_a_stiff_law_is_accurate(seed):
    weights = 10.0 ** np.random.default_rng(seed).uniform(-40, 0, (3, 3, 3))
    table = weights / weights.sum(axis=-1, keepdims=True)
    expected = oracle.exact_law(oracle.chain_matrix(table))
    np.testing.assert_allclose(Source(table).stationary().ravel(), expected, rtol=1e-12)


@pytest.mark.parametrize("order", [12, 13])
def test_iteration_keeps_the_digits_of_the_smallest_floats(order):
    source = Source(np.broadcast_to([[0.3, 0.7], [1e-305, 1]], (2,) * (order + 1)))
    np.testing.assert_allclose(source.window_law(1), [1e-305 / 0.7, 1], rtol=1e-12)


def test_elimination_over_several_panels():
    # Eight interleaved copies of a two-state chain, so the law is a product.
    rows = np.array([[1 - 1e-11, 1e-11], [3e-11, 1 - 3e-11]])
    source = Source(np.broadcast_to(rows.reshape(2, *[1] * 7, 2), (2,) * 9))
    expected = [0.25 ** sum(word) * 0.75 ** (8 - sum(word)) for word in oracle.words(2, 8)]
    np.testing.assert_allclose(source.stationary().ravel(), expected, rtol=1e-12)


def test_a_slow_way_out_of_transient_states():
    source = Source([[1 - 4e-14, 1e-14, 3e-14], [0, 1, 0], [0, 0, 1]])
    np.testing.assert_allclose(source.stationary([0]), [0, 0.25, 0.75], rtol=1e-12)


@settings(max_examples=60)
@given(TABLES, st.integers(0, 3), st.sampled_from([0.3, 0.05, 1e-6]))
def test_windows_and_mixing_match_their_definition(table, n, xi):
    assume(mixes(table))
    source, times = Source(table), [0, 1, 2, 7, 300]
    assert_close(source.window_law(n).ravel(), oracle.window_law(table, n))
    expected = [oracle.distance(table, n, time) for time in times]
    assert_close(source.mixing_curve(n, times), expected)
    tau = source.mixing_time(n, xi)
    assert oracle.distance(table, n, tau) <= xi
    assert tau == 0 or oracle.distance(table, n, tau - 1) > xi


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(0, 4), st.integers(0, 2), st.sampled_from([0.0, 0.3]))
def test_the_printed_mixing_time_matches_definition_3(seed, order, n, zeros):
    table = oracle.random_table(seed, 2, order, zeros)
    assume(mixes(table))
    distances = np.array([oracle.printed_distance(table, n, time) for time in range(6)])
    for xi in distances[distances < 0.99] + 1e-9:
        assert Source(table).printed_mixing_time(n, xi) == np.argmax(distances <= xi)


def test_the_printed_time_misses_a_long_memory():
    source = Source(oracle.copying(4, 1e-7))
    assert source.printed_mixing_time(1, 0.5 * 0.1 / 6) == 2
    tau, table = source.mixing_time(1, 0.01), source.transitions
    assert tau > 10**7
    before, at = (oracle.distance(table, 1, time) for time in (tau - 8, tau + 8))
    assert before > 0.01 > at


@pytest.mark.parametrize(("size", "order", "short"), [(2, 13, 2), (17, 3, 1)])
def test_a_large_source_agrees_with_the_small_one_inside_it(size, order, short):
    table = oracle.random_table(1, size, short)
    small, large = Source(table), Source(np.broadcast_to(table, (size,) * (order + 1)))
    assert_close(large.stationary().ravel(), oracle.window_law(table, order))
    assert_close(large.mixing_curve(1, [0, 3]), [oracle.distance(table, 1, t) for t in (0, 3)])
    assert large.mixing_time(1, 1e-6) == small.mixing_time(1, 1e-6)
    assert_close(large.spectral_gap(), small.spectral_gap())


@pytest.mark.parametrize(("size", "order"), [(4, 1), (3, 3), (33, 2)])
def test_the_spectral_gap(size, order):
    source = Source(oracle.random_table(2, size, order))
    moduli = np.sort(np.abs(np.linalg.eigvals(source.chain.matrix())))
    np.testing.assert_allclose(source.spectral_gap(), 1 - moduli[-2], rtol=1e-10)


def test_an_iteration_that_has_not_converged_says_so():
    # The uniform start is nearly still under this chain, though its law is far from uniform.
    rows = np.array([[1 - 1e-15, 1e-15], [3e-15, 1 - 3e-15]])
    source = Source(np.broadcast_to(rows.reshape(2, *[1] * 12, 2), (2,) * 14), max_steps=200)
    for call in source.stationary, lambda: source.mixing_time(0, 0.1):
        with pytest.raises(NotConverged, match="200 steps"):
            call()


def test_what_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match="1,099,511,627,776"):
        Source(np.broadcast_to(0.5, (2,) * 30 + (1024,)))
    coin = Source([0.5, 0.5])
    for call in (
        lambda: coin.window_law(10**9),
        lambda: coin.sample(KEY, 10**6, 10**6),
        lambda: Source.from_text("abcdefghij" * 9, 40),
        lambda: Source.from_predictor(lt.DirichletPredictor(8, 1, 1.0), 30),
        lambda: Source(np.full((2,) * 16, 0.5)).chain.matrix(),
    ):
        with pytest.raises(ValueError, match="limit"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Source([[0.5, 0.4], [0.5, 0.5]]), r"transitions\[0\]"),
        (lambda: Source(np.full((3, 2), 0.5)), "every axis"),
        (lambda: Source([0.5, 0.5], vocabulary=["a"]), "1 names"),
        (lambda: Source([0.5, 0.5]).mixing_time(1, 0), "xi"),
        (lambda: Source([0.5, 0.5]).mixing_curve(1, [-1]), "at least 0"),
        (lambda: Source(np.eye(2)).stationary([2]), "ids end at 1"),
        (lambda: Source(np.eye(2)).stationary([0.2] * 5), "shape"),
        (lambda: Source.from_text("a", 1), "too few"),
        (lambda: Source.from_text("ab", 1).encode("ac"), "position 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("size", "order"), [(3, 0), (5, 1), (3, 2)])
def test_texts_and_the_language_follow_the_source_from_any_start(size, order):
    table = oracle.random_table(3, size, order, 0.3)
    source, start = Source(table), np.random.default_rng(0).dirichlet(np.ones(size**order))
    law, words = start @ oracle.window_matrix(table, 3), oracle.words(size, 3)
    assert_close(np.exp(source.as_language(start).log_prob(np.array(words))), law)
    texts = np.asarray(source.sample(KEY, 20_000, 70, start))
    later = start @ np.linalg.matrix_power(oracle.chain_matrix(table), 63)
    for first, expected in (0, law), (63, later @ oracle.window_matrix(table, 3)):
        numbers = texts[:, first : first + 3] @ size ** np.arange(3)[::-1]
        counts, possible = np.bincount(numbers, minlength=len(words)), expected > 0
        assert not counts[~possible].any()
        assert stats.chisquare(counts[possible], 20_000 * expected[possible]).pvalue > 1e-3


def test_a_key_gives_one_text_in_both_precisions_and_under_jit():
    source = Source(oracle.random_table(0, 3, 2))
    traced = jax.jit(lambda key: source.sample(key, 4, 100))(KEY)
    with with_x64(False):
        single = source.sample(KEY, 4, 100)
    np.testing.assert_array_equal(traced, single)
    np.testing.assert_array_equal(traced, source.sample(KEY, 4, 100))


def test_a_predictor_is_cut_to_its_last_tokens():
    table = oracle.random_table(0, 3, 1)
    language = lt.Language(lt.NGramTasks(table[None]), vocabulary=["a", "b", "c"])
    source = Source.from_predictor(language, 2)
    assert_close(source.transitions, np.broadcast_to(table, (3, 3, 3)))
    assert source.vocabulary == ("a", "b", "c")
    # "0 0" and "1 1" are impossible, so their last token alone is read.
    alternating = Source.from_predictor(lt.Language(lt.NGramTasks([[[0, 1], [1, 0]]])), 2)
    assert_close(alternating.transitions, np.broadcast_to([[0, 1], [1, 0]], (2, 2, 2)))


def test_fitting_to_text():
    assert_close(Source.from_text("abaab", 1, smoothing=0).transitions, [[1 / 3, 2 / 3], [1, 0]])
    unigram = np.array([3.5, 2.5]) / 6
    expected = (np.array([[1, 2], [1, 0]]) + unigram) / [[4], [2]]
    assert_close(Source.from_text("abaab", 1).transitions, expected)
    source = Source.from_text("to be or\tnot  to be", 1, unit="words", max_vocab=3)
    assert source.vocabulary == ("be", "to", "<unk>")
    assert source.decode(source.encode("to see")) == "to <unk>"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("cafe\u0301 au\r\nlait".encode(encoding))
    source, clean = Source.from_file(tmp_path / "text", 1), Source.from_text("café au\nlait", 1)
    assert source.vocabulary == clean.vocabulary
    assert_close(source.transitions, clean.transitions)
    assert "<U+0020>" in list(source.as_language().vocabulary)


def test_a_source_is_saved_whole(tmp_path, dtype):
    source = Source.from_text("a <b> =1\n" * 3, 2, max_steps=7)
    lt.save(source, tmp_path / "source")
    loaded = lt.load(tmp_path / "source")
    np.testing.assert_array_equal(loaded.transitions, source.transitions)
    assert (loaded.vocabulary, loaded.unit, loaded.max_steps) == (
        source.vocabulary,
        "characters",
        7,
    )


def test_the_samplers_bits_are_those_of_jax():
    key = jax.random.key(2**40 + 12345, impl="threefry2x32")
    high, low = threefry(jax.random.key_data(key), 1000)
    with jax.threefry_partitionable(True):
        expected = jax.random.bits(key, (1000,), np.uint64)
    np.testing.assert_array_equal(np.array(high, np.uint64) << 32 | np.array(low), expected)


def test_definition_3_counts_a_transient_window_that_holds_the_context():
    source = Source([[1 - 1e-9, 1e-9], [0, 1]])
    assert source.printed_mixing_time(1, 0.01) == source.mixing_time(1, 0.01) + 2 > 4e9


def test_a_spectral_gap_lost_in_rounding_is_refused():
    with pytest.raises(NotConverged, match="rounding"):
        Source(oracle.copying(8, 1e-13)).spectral_gap()


@pytest.mark.parametrize("kept", [2**27, 16], ids=["all squares", "few squares"])
def test_a_curve_over_long_times_has_the_closed_form(kept, monkeypatch):
    monkeypatch.setattr("lmtheory.markov._mixing._MOST_KEPT", kept)
    times = np.array([0, 1, 7, 10**3, 10**5 + 1, 10**6, 3 * 10**6])
    curve = Source([[1 - 1e-6, 1e-6], [1e-6, 1 - 1e-6]]).mixing_curve(0, times)
    np.testing.assert_allclose(curve, np.exp((times + 1) * np.log1p(-2e-6)) / 2, rtol=1e-9)
