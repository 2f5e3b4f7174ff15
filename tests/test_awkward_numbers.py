"""Inputs that other libraries get wrong, and their right answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from .families import assert_close, coins


def stuck():
    return lt.Language(lt.HMMTasks([[1, 0]], np.eye(2)[None], np.eye(2)[None]))


def fair():
    return lt.Language(lt.NGramTasks([[0.5, 0.5]]))


def test_a_certain_sequence_has_log_probability_zero(dtype):
    assert stuck().log_prob([0, 0]) == 0
    assert stuck().posterior([0, 0]).probs.tolist() == [1]
    assert stuck().beliefs([0, 0]).tolist() == [[[1, 0]]] * 3


@pytest.mark.parametrize(
    "method", ["posterior", "posterior_trajectory", "next_log_probs", "beliefs", "condition"]
)
def test_impossible_evidence_raises_and_names_its_place(method):
    assert stuck().task_log_likelihoods([0, 1]).tolist() == [-np.inf]
    with pytest.raises(lt.ImpossibleEvidence, match=r"'1'.* position 1 of sequence 0"):
        getattr(stuck(), method)([0, 1])
    with pytest.raises(ValueError, match=r"position 2 of sequence \(1, 0\)") as caught:
        getattr(stuck(), method)([[[0, 0, 0]], [[0, 0, 1]]])
    assert (caught.value.sequence, caught.value.position, caught.value.token) == ((1, 0), 2, 1)


def test_impossible_rows_are_marked_and_spoil_nothing_else():
    tokens = np.array([[0, 1, 0], [0, 0, 0]])
    marked = stuck().posterior_trajectory(tokens, throw=False)
    for path in (marked, jax.jit(stuck().posterior_trajectory)(tokens)):
        assert path.possible.tolist() == [[True, True, False, False], [True] * 4]
        assert path.dominant.tolist() == [[0, 0, -1, -1], [0] * 4]
        assert path.log_evidence.tolist() == [[0, 0, -np.inf, -np.inf], [0] * 4]
        np.testing.assert_array_equal(np.isnan(path.probs[..., 0]), ~path.possible)
    beliefs = stuck().beliefs(tokens, throw=False)
    np.testing.assert_array_equal(np.isnan(beliefs[..., 0, 0]), ~marked.possible)


def test_tiny_ambiguity(dtype):
    tokens = [0] * 50 + [1] * 30
    assert coins().posterior(tokens).ambiguity == pytest.approx(8.2253e-20, rel=1e-4, abs=0)
    last = coins().posterior_trajectory(tokens).ambiguity[-1]
    assert last == pytest.approx(8.2253e-20, rel=1e-4, abs=0)
    assert coins().posterior([0] * 2000).log_ambiguity == pytest.approx(-2000 * np.log(9))


def test_a_state_that_a_scaled_filter_loses():
    tasks = lt.HMMTasks([[0.5, 0.5]], np.eye(2)[None], [[[0.9, 0.1], [0.1, 0.9]]])
    log_prob = lt.Language(tasks).log_prob([0] * 500 + [1] * 600)
    assert log_prob == pytest.approx(-1215.202003, abs=1e-6)


@pytest.mark.parametrize(("length", "expected"), [(2000, -1386.294361), (1, -0.693147)])
def test_a_fair_coin(length, expected):
    assert fair().log_prob([1] * length) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("nothing", [[], "", np.zeros(0), [lt.PAD], lt.Prompt()])
def test_no_tokens(nothing):
    language = coins(prior=[0.3, 0.7])
    assert_close(language.posterior(nothing).probs, [0.3, 0.7])
    assert language.log_prob(nothing) == 0
    assert_close(np.exp(language.next_log_probs(nothing)[-1]), [0.34, 0.66])


def test_no_tokens_under_jit_and_no_sequences():
    assert jax.jit(coins().next_log_probs)(jnp.zeros(0, int)).shape == (1, 2)
    assert coins().posterior_trajectory(np.zeros((0, 3), int)).probs.shape == (0, 4, 2)


def test_padding_changes_nothing():
    padded = [0, 1, lt.PAD, lt.PAD]
    assert coins().log_prob(padded) == coins().log_prob([0, 1])
    assert_close(
        coins().next_log_probs(padded), coins().next_log_probs([0, 1])[np.array([0, 1, 2, 2, 2])]
    )


BAD_TOKENS = [([0, lt.PAD, 1], 2), ([0, 2], 1), ([0, 0, -2], 2), ([1, 2**32], 1)]


@pytest.mark.parametrize(("tokens", "position"), BAD_TOKENS)
def test_bad_tokens_name_their_position(tokens, position):
    for method in (coins().log_prob, lt.DirichletPredictor(2, 1, 1.0).next_log_probs):
        with pytest.raises(ValueError, match=f"position {position}"):
            method(tokens)


@pytest.mark.parametrize(("tokens", "position"), BAD_TOKENS)
def test_bad_traced_tokens_are_impossible(tokens, position):
    language, tokens = coins(), jnp.array(tokens)
    assert jax.jit(language.log_prob)(tokens) == -np.inf
    assert jax.jit(language.condition().response_log_prob)(tokens) == -np.inf
    assert not jax.jit(lambda h: language.posterior([0], history=h))(tokens).possible
    for predictor in (language, lt.DirichletPredictor(2, 1, 1.0)):
        spoilt = np.isnan(jax.jit(predictor.next_log_probs)(tokens)[:, 0])
        assert spoilt.tolist() == [row > position for row in range(len(tokens) + 1)]


@pytest.mark.parametrize("tokens", [[0.0, 1.0], [True, False], [0, None], np.array([1j])])
def test_tokens_must_be_integers(tokens):
    with pytest.raises(TypeError, match="integer ids"):
        coins().log_prob(tokens)


@pytest.mark.parametrize("row", [np.float32([0.2, 0.3, 0.5]), [0.333] * 3])
def test_rounded_rows_are_renormalised(row):
    assert np.sum(lt.NGramTasks([row]).transitions) == pytest.approx(1, abs=1e-15)


@pytest.mark.parametrize("row", [[0.5, 0.4], [1.1, -0.1], [np.nan, 1], [np.inf, 0], [0, 0]])
@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda t: lt.NGramTasks(t), r"transitions\[0, 1\]"),
        (lambda t: lt.NGramTasks(np.full((2, 2, 2), 0.5), t[0]), r"initial\[1\]"),
        (lambda t: lt.HMMTasks([[1, 0]], t, np.eye(2)[None]), r"transitions\[0, 1\]"),
        (lambda t: lt.HMMTasks([[1, 0]], np.eye(2)[None], t), r"emissions\[0, 1\]"),
        (lambda t: lt.EdgeHMMTasks([[1, 0]], [t]), r"edges.*\[0, 1\]"),
        (lambda t: lt.TableTasks([[[1, 0]], t]), r"tables\[1\]\[0, 1\]"),
        (lambda t: coins(prior=t[0][1]), "prior"),
    ],
)
def test_bad_rows_are_named(build, named, row):
    with pytest.raises(ValueError, match=f"row {named}"):
        build([[[0.5, 0.5], row]])


def test_a_transposed_table_is_recognised():
    with pytest.raises(ValueError, match=r"transitions\[0, 0\].*transpose"):
        lt.NGramTasks([[[0.9, 0.3], [0.1, 0.7]]])


def test_dirichlet_rows_with_a_tiny_alpha(dtype):
    language = lt.zoo.markov_pool(50, alpha=1e-4)
    assert_close(language.tasks.transitions.sum(axis=-1), np.ones((50, 10)), dtype)
    rows = lt.DirichletPredictor(10, 1, 1e-4).next_log_probs([0, 1, 0, 1])
    assert np.isfinite(rows).all()
    assert_close(np.exp(rows).sum(axis=-1), np.ones(5), dtype)


@pytest.mark.usefixtures("float32")
def test_a_probability_below_the_range_of_float32():
    chain = lt.NGramTasks([[1, 1e-60]])
    hmm = lt.HMMTasks([[1]], [[[1]]], [[[1, 1e-60]]])
    for language in map(lt.Language, (chain, hmm)):
        assert language.log_prob([1]) == pytest.approx(np.log(1e-60))
        assert language.next_log_probs([1, 1])[-1, 1] == pytest.approx(np.log(1e-60))


@pytest.mark.parametrize(
    "call",
    [
        lambda language, x: language.log_prob(x),
        lambda language, x: language.posterior(x, history=x[:3]).probs,
        lambda language, x: language.posterior_trajectory(x).probs,
        lambda language, x: language.next_log_probs([x, x[:1]]),
        lambda language, x: language.response_log_prob([0], x),
        lambda language, x: lt.kl(
            lt.DirichletPredictor(2, 0, 1.0), lt.DirichletPredictor(2, 0, 2.0), x
        ),
    ],
)
def test_every_length_shares_a_few_compilations(call, compilations):
    language = coins()
    jax.clear_caches()
    compilations.clear()
    for length in range(1, 101):
        call(language, [0] * length)
    assert 1 <= len(compilations) <= 8


@pytest.mark.parametrize("repeats", [1, 3, 7, 33])
def test_ties_go_to_the_lowest_index(repeats, dtype):
    for tokens in ([0] * repeats + [1] * repeats, [1] * repeats + [0] * repeats):
        assert coins().posterior(tokens).dominant == 0
        assert coins().posterior_trajectory(tokens).dominant[-1] == 0


def test_a_table_may_be_a_pytorch_tensor_that_numpy_refuses():
    torch = pytest.importorskip("torch")
    for kind in torch.float32, torch.bfloat16:
        table = torch.tensor([[0.25, 0.75]], dtype=kind, requires_grad=True)
        assert_close(lt.NGramTasks(table).transitions, [[0.25, 0.75]])
