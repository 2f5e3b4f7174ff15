"""`fit`: EM against counts over every hidden path, and priors that are known."""

import itertools
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt

from . import oracles
from .families import FAMILIES, Urn, assert_close, coins, draw, everyday, laws

KEY = jax.random.key(0)
DICE = lt.Language(lt.NGramTasks(0.2 + 0.4 * np.eye(3), order=0), task_names=["a", "b", "c"])
unfinished = pytest.mark.filterwarnings("ignore:The fit has not converged")


def rows(counts, otherwise):
    totals = counts.sum(axis=-1, keepdims=True)
    return np.where(totals > 0, counts / np.maximum(totals, 1e-300), otherwise)


def em_step(tables, texts, pseudo_count):
    """For a mixture of HMMs, from a list of every task and hidden path."""
    counts = [pseudo_count * (x > 0) for x in tables]
    for text in texts:
        each = []
        for task, *path in np.ndindex(len(tables[0]), *[tables[1].shape[1]] * len(text)):
            cells = [(0, (task,)), (1, (task, path[0]))]
            cells += [(2, (task, *x)) for x in itertools.pairwise(path)]
            cells += [(3, (task, *x)) for x in zip(path, text, strict=True)]
            each.append((np.prod([tables[i][cell] for i, cell in cells]), cells))
        total = sum(weight for weight, _ in each)
        for weight, cells in each:
            for i, cell in cells:
                counts[i][cell] += weight / total
    return list(map(rows, counts, tables))


@unfinished
@given(st.integers(0, 10_000), st.sampled_from([0.0, 0.5]))
def test_a_step_of_em_counts_over_every_hidden_path(seed, pseudo_count):
    rng = np.random.default_rng(seed)
    tables = [laws(rng, 2, zeros=0), *(laws(rng, 2, *x) for x in ([2], [2, 2], [2, 3]))]
    language = lt.Language(lt.HMMTasks(*tables[1:]), tables[0])
    tokens = language.sample(jax.random.key(seed), 4, 4).tokens.tolist()
    texts = [x[:n] for x, n in zip(tokens, (4, 1, 3, 4), strict=True)]
    fit = lt.fit(language, texts, max_steps=1, pseudo_count=pseudo_count)
    if len(fit.start_losses) == 1:  # Two rows may be drawn alike, and then it tries another start.
        own = fit.language.tasks
        found = fit.language.prior, own.initial, own.transitions, own.emissions
        for ours, expected in zip(found, em_step(tables, texts, pseudo_count), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-10)
            np.testing.assert_array_equal(ours == 0, expected == 0)
    assert fit.method == "em"


def test_a_bigram_is_its_counts(dtype):
    texts = ["a b b a b", "b b", "a"]
    start = lt.Language(lt.NGramTasks(np.full((1, 2, 2), 0.5)), vocabulary=["a", "b"])
    fit = lt.fit(start, texts, held_out="a a", pseudo_count=1.0)
    assert list(fit.values) == ["initial", "transitions"]
    assert_close(fit.language.tasks.transitions[0], [[1 / 4, 3 / 4], [2 / 5, 3 / 5]], dtype)
    assert_close(fit.held_out, -np.log(3 / 5 * 1 / 4) / 2, dtype)
    assert_close(fit.loss, -fit.language.log_prob(texts).sum() / 8, dtype)
    assert (fit.converged, fit.kl, fit.language.vocabulary) == (True, None, ("a", "b"))
    assert fit.language.prior.dtype == dtype
    with pytest.warns(UserWarning, match="held-out loss is inf"):
        assert lt.fit(start, texts, held_out="a a").held_out == np.inf


@pytest.mark.slow
def test_a_grammars_rules_are_counted_over_every_parse():
    start = lt.grammar("S -> S S [0.2] | 'a' [0.4] | 'b' [0.4] | 'c' [0.0]", max_length=8)
    end = start.vocabulary[start.eos]
    fit = lt.fit(start, [f"{x} {end}" for x in ("a b a a", "b", "a a a")])
    expected = lt.grammar(
        f"S -> S S [{5 / 13}] | 'a' [{6 / 13}] | 'b' [{2 / 13}] | 'c' [0.0]", max_length=8
    )
    assert fit.method == "em"
    assert_close(*(x.next_log_probs("a b") for x in (fit.language, expected)))


@unfinished
@everyday("name", [x for x in FAMILIES if x != "signed"], "edge-hmm")
def test_the_likelihood_never_falls_and_zeros_stay(name, tmp_path):
    case, prior = draw(name)
    start = lt.Language(case.tasks(), prior)
    tokens = start.sample(KEY, 32, 4).tokens
    fit = lt.fit(start, tokens, max_steps=20)
    losses = fit.history["loss"]
    assert (np.diff(losses) <= 0).all()
    assert losses[-1] < losses[0] - 1e-4
    np.testing.assert_allclose(losses[-1], -fit.language.log_prob(tokens).mean() / 4, 1e-9)
    everything = np.array(list(oracles.all_sequences(start.vocab_size, 4)))
    before, after = (np.exp(x.task_log_likelihoods(everything)) for x in (start, fit.language))
    assert_close(after.sum(axis=0), np.ones(3))
    assert (after[before == 0] == 0).all()
    if not name.startswith("own"):
        lt.save(fit.language, tmp_path / "fit.safetensors")
        found = lt.load(tmp_path / "fit.safetensors").task_log_likelihoods(everything)
        assert_close(np.exp(found), after)


@everyday("name", FAMILIES, "unigram")
def test_a_readers_prior_is_recovered(name):
    case, prior = draw(name)
    start, model = lt.Language(case.tasks()), lt.Language(case.tasks(), prior)
    fit = lt.fit(start, start.sample(KEY, 32, 4).tokens, to=model, free="prior", tolerance=1e-10)
    np.testing.assert_allclose(fit.language.prior, prior, atol=1e-3)
    assert fit.kl < 1e-8
    assert (fit.low["prior"] <= prior + 1e-3).all()
    assert (prior - 1e-3 <= fit.high["prior"]).all()


@pytest.mark.slow
def test_an_hmm_converges_beats_the_bigram_and_gains_nothing_on_noise(float32):
    emissions = [[0.9, 0.1], [0.9, 0.1], [0.1, 0.9], [0.1, 0.9]]
    truth = lt.Language(lt.HMMTasks([[0.25] * 4], [np.roll(np.eye(4), 1, axis=1)], [emissions]))
    rng, size = np.random.default_rng(0), truth.vocab_size
    start = lt.Language(lt.HMMTasks(*(laws(rng, 1, *x, zeros=0) for x in ([8], [8, 8], [8, size]))))
    bigram = lt.Language(lt.NGramTasks(np.full((1, size, size), 1 / size)))
    tokens, other = truth.sample(KEY, 128, 48).tokens.reshape(2, 64, 48)
    fit = lt.fit(start, tokens, held_out=other, restarts=3, pseudo_count=0.01)
    assert (fit.converged, len(fit.start_losses)) == (True, 4)
    assert (np.diff(fit.history["penalised"]) <= 0).all()
    assert fit.held_out < -truth.log_prob(other).mean() / 48 + 0.01
    assert fit.held_out < lt.fit(bigram, tokens, held_out=other).held_out - 0.1
    noise = rng.integers(size, size=(2, 64, 48))
    chance = lt.fit(start, noise[0], held_out=noise[1], tolerance=1e-4)
    assert chance.loss < np.log(size) < chance.held_out


@unfinished
@pytest.mark.slow
def test_counts_are_right_where_a_state_underflows_and_comes_back():
    tables = [[0.5, 0.5]], [np.eye(2)], [[[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]]]
    fit = lt.fit(lt.Language(lt.HMMTasks(*tables)), [0] * 50 + [1] * 70, max_steps=1)
    assert_close(
        fit.history["loss"][0], -(np.log(0.5) + 50 * np.log(1e-9) + 70 * np.log1p(-1e-9)) / 120
    )
    assert_close(fit.language.tasks.emissions[0, 1], [5 / 12, 7 / 12])


@pytest.mark.slow
def test_tasks_that_start_alike_are_parted():
    tokens = coins().sample(KEY, 200, 16).tokens
    fit = lt.fit(lt.Language(lt.NGramTasks(np.full((2, 2), 0.5), order=0)), tokens)
    np.testing.assert_allclose(np.sort(fit.language.tasks.transitions[:, 0]), [0.1, 0.9], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1e-4, 1e-9])
def test_a_weight_that_starts_near_zero_is_not_left_there(weight):
    start, tokens = DICE.with_prior([1e-25, 0.5, 0.5]), DICE.sample(KEY, 64, 64).tokens
    model = DICE.with_prior([weight, 0.5, 0.5 - weight])
    found = lt.fit(start, tokens, to=model, free="prior").values["prior"][0]
    np.testing.assert_allclose(found, weight, 0.01)
    priors = (lt.fit(x, tokens[:, :4], free="prior").values["prior"] for x in (start, DICE))
    np.testing.assert_allclose(*priors, atol=0.01)


@pytest.mark.slow
def test_restarts_move_an_alpha_far_enough_to_find_its_task():
    source, start = (lt.Language(lt.DirichletTasks(8, [0, 1, 2], [1, 0.25, x])) for x in (0.02, 10))
    tokens = source.sample(KEY, 32, 200)
    best, fit = lt.fit(source, tokens).loss, lt.fit(start, tokens, restarts=16)
    assert fit.loss < best + 1e-4 < fit.start_losses[0]


def test_an_ngrams_tables_have_the_shapes_that_built_it():
    for order, names in (1, ["initial"]), (2, ["initial_1", "initial_2"]):
        start = lt.Language(lt.NGramTasks(np.full([1, 2] + [2] * order, 0.5)), eos=1)
        with pytest.warns(UserWarning, match="No text has the end token"):
            fit = lt.fit(start, [0, 0, 0], pseudo_count=1.0)
        assert list(fit.values) == [*names, "transitions"]
        assert_close(fit.values[names[0]], [[2 / 3, 1 / 3]])
        assert_close(fit.values["transitions"], fit.language.tasks.transitions)


@pytest.mark.slow
def test_only_the_tokens_that_count_are_fitted():
    start = lt.Language(lt.NGramTasks([[0.5, 0.5]], order=0))
    fit = lt.fit(start, [[0, 1], [0, 1], [0, 1], [0, 0]], where=lambda x: x * 0 + [0, 1] == 1)
    np.testing.assert_allclose(fit.values["transitions"], [[0.25, 0.75]], atol=1e-3)


@pytest.mark.slow
def test_alpha_temperature_and_forgetting_are_recovered(dtype):
    tokens = DICE.sample(KEY, 32, 12).tokens
    model = lt.Language(lt.TemperedTasks(DICE.tasks, 1.5, 0.1, [0.6, 0.3, 0.1]))
    fit = lt.fit(DICE, tokens, to=model, free=["prior", "temperature", "forgetting"])
    found = [*fit.values["prior"], fit.values["temperature"], fit.values["forgetting"]]
    np.testing.assert_allclose(found, [0.6, 0.3, 0.1, 1.5, 0.1], atol=2e-3)
    assert lt.kl(model, fit.predictor, tokens).mean() < 1e-6
    plain = lt.fit(DICE, tokens, to=model, free="prior")
    np.testing.assert_allclose(plain.kl, lt.kl(model, plain.language, tokens).mean(), 1e-3)
    assert plain.kl > 1000 * fit.kl + 1e-3
    urn, counts = lt.Language(lt.DirichletTasks(3, 1, 1.0)), lt.DirichletPredictor(3, 1, 0.3)
    np.testing.assert_allclose(lt.fit(urn, tokens, to=counts).values["alpha"], 0.3, 1e-3)


@pytest.mark.slow
def test_it_says_what_the_texts_cannot_settle():
    tasks = lt.NGramTasks([[0.9, 0.1], [0.2, 0.8], [0.2, 0.8]], order=0)
    twins, tokens = (
        lt.Language(tasks, task_names=["a", "b", "c"]),
        coins().sample(KEY, 32, 8).tokens,
    )
    with pytest.warns(UserWarning, match="cannot tell priors apart .* tasks 'b', 'c'"):
        fit = lt.fit(twins, tokens, to=twins.with_prior([0.5, 0.1, 0.4]), free="prior")
    ends = fit.low["prior"], fit.high["prior"]
    np.testing.assert_allclose(ends, [[0.5, 0, 0], [0.5, 0.5, 0.5]], atol=2e-3)
    coin = lt.Language(lt.DirichletTasks(2, 0, 1.0))
    with pytest.warns(UserWarning, match="do not settle"):  # Only their product matters.
        lt.fit(coin, tokens, to=lt.DirichletPredictor(2, 0, 3.0), free=["alpha", "temperature"])
    assert np.isnan(lt.fit(coins(), tokens[:15], to=coins(), free="prior").low["prior"]).all()


def covered(fits, truth):
    return np.mean([(x.low["prior"] <= truth) & (truth <= x.high["prior"]) for x in fits], axis=0)


@pytest.mark.slow
def test_intervals_cover_the_texts_where_no_prior_explains_the_model():
    biases, coin = np.array([0.1, 0.4, 0.6, 0.9]), lt.DirichletTasks(2, 0, 1.0)
    grid = lt.Language(lt.NGramTasks(np.c_[biases, 1 - biases], order=0))
    model = lt.Language(lt.TemperedTasks(coin, forgetting=0.3))
    tokens = np.asarray(lt.Language(coin).sample(KEY, 100 * 48, 16).tokens)
    truth = lt.fit(grid, tokens, to=model, free="prior").values["prior"]
    with warnings.catch_warnings(action="ignore"):
        fits = [lt.fit(grid, x, to=model, free="prior") for x in np.split(tokens, 100)]
    assert covered(fits, truth).min() >= 0.92
    assert np.median([x.high["prior"] - x.low["prior"] for x in fits]) < 0.3


@pytest.mark.slow
@pytest.mark.heavy
def test_intervals_cover_the_seeds():
    truth, rng, tokens = (
        np.array([0.5, 0.3, 0.2]),
        np.random.default_rng(0),
        DICE.sample(KEY, 32, 8),
    )
    seeds = [[DICE.with_prior(x) for x in rng.dirichlet(400 * truth, 3)] for _ in range(60)]
    fits = [lt.fit(DICE, tokens, to=x, free="prior") for x in seeds]
    assert covered(fits, truth).min() >= 0.9
    assert np.median([x.high["prior"] - x.low["prior"] for x in fits]) < 0.15
    alone = [lt.fit(DICE, tokens, to=x[0], free="prior") for x in seeds[:10]]
    assert covered(alone, truth).max() < 0.5


@pytest.mark.slow
def test_a_models_mass_on_what_the_language_rules_out_is_reported():
    language = lt.Language(lt.NGramTasks([[0.9, 0.1, 0], [0.1, 0.9, 0]], order=0))
    tokens, model = language.sample(KEY, 4, 4).tokens, language.with_prior([0.2, 0.8])

    def leaky(tokens):
        return np.log(0.9 * np.exp(np.asarray(model.next_log_probs(tokens))) + [0, 0, 0.1])

    with pytest.warns(UserWarning, match="10% of its probability"):
        fit = lt.fit(language, tokens, to=SimpleNamespace(next_log_probs=leaky), free="prior")
    np.testing.assert_allclose([*fit.language.prior, fit.outside], [0.2, 0.8, 0.1], atol=1e-3)


@pytest.mark.slow
def test_the_budget_and_the_order_of_the_texts_change_nothing():
    case, prior = draw("small-hmm")
    start = lt.Language(case.tasks(), prior)
    texts = [x[: 1 + 3 * i] for i, x in enumerate(start.sample(KEY, 12, 40).tokens.tolist())]
    with pytest.warns(UserWarning, match="not converged in 5 steps"):
        fits = [
            lt.fit(*x, max_steps=5)
            for x in (
                (start, texts),
                (start.with_execution(memory_budget=2**13), [[], *texts[::-1]]),
            )
        ]
    assert_close(*(x.history["loss"] for x in fits))
    assert not fits[0].converged


@pytest.mark.slow
def test_a_fit_that_is_stuck_at_a_kink_says_so():
    start = lt.Language(draw("signed")[0].tasks())
    with pytest.warns(UserWarning, match="no step lowers it"):
        assert not lt.fit(start, start.sample(KEY, 32, 24).tokens).converged


class Unscaled(Urn):
    def next_log_probs(self, state):
        return jnp.log(self.balls)


def test_bad_input_is_named():
    sure = lt.Language(lt.NGramTasks([[1.0, 0.0, 0.0], [0.5, 0.5, 0.0]], order=0))
    broken = SimpleNamespace(next_log_probs=lambda x: coins().next_log_probs(x) * np.nan)
    for call, message in [
        (lambda: lt.fit(sure, [[0, 1], [0, 2]]), "(?s)sequence 1.*zeros stay zeros"),
        (lambda: lt.fit(sure, [0], held_out=[2]), "a text of held_out"),
        (lambda: lt.fit(coins(), [0], free="priors"), "no parameter.*'transitions'.*nearest"),
        (lambda: lt.fit(coins(), [0], free=[]), "nothing to fit"),
        (lambda: lt.fit(lt.zoo.mess3(), [0], free="prior"), "single task"),
        (lambda: lt.fit(coins(), [[], []]), "no text"),
        (lambda: lt.fit(coins(), [0], held_out="heads"), "(?s)vocabulary=.*in held_out"),
        (lambda: lt.fit(coins(), [0], to=[[coins()]]), "one model"),
        (lambda: lt.fit(coins(), [0], to=[]), "empty list"),
        (lambda: lt.fit(coins(), [0], to=DICE), "2 tokens"),
        (lambda: lt.fit(coins(), [0], to=broken), "NaN"),
        (lambda: lt.fit(coins(), [0], pseudo_count=-1), "pseudo_count"),
        (lambda: lt.fit(coins().tasks, [0]), "language must be"),
        (lambda: lt.fit(lt.Language(Unscaled(jnp.full((1, 2), 0.5))), [0]), "no longer sum to 1"),
        (lambda: jax.jit(lambda x: lt.fit(coins(), x))(np.zeros(2, int)), "outside jit"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
