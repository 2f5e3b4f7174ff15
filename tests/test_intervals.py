"""Every interval covers the truth at least 92% of the time where it says 95%, on skewed data."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import lmtheory as lt
from lmtheory import regression as rg
from lmtheory._numerics.logspace import with_x64
from lmtheory._statistics.intervals import quantile_with_intervals, with_intervals

from .families import coins

pytestmark = pytest.mark.usefixtures("float32")


def coverage(table, truth, name="x"):
    return np.mean((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"]), axis=-1)


@pytest.mark.parametrize("num", [16, 64, 512])
@pytest.mark.parametrize(
    "law", [stats.norm(), stats.chi2(1), stats.lognorm(1), stats.t(3), stats.weibull_max(0.6)]
)
def test_a_mean_is_covered(law, num):
    values = law.rvs((2000, num), random_state=np.random.default_rng(0))
    assert coverage(with_intervals("x", values), law.mean()) >= 0.92


def test_the_interval_of_symmetric_values_is_about_students():
    values = np.random.default_rng(0).normal(size=(200, 256))
    table, (low, high) = (
        with_intervals("x", values),
        stats.ttest_1samp(values, 0, axis=1).confidence_interval(),
    )
    np.testing.assert_allclose(table["x_high"] - table["x_low"], high - low, rtol=0.03)


@pytest.mark.parametrize("num", [16, 100])
def test_every_proportion_is_covered(num):
    table = with_intervals("x", np.arange(num) < np.arange(num + 1)[:, None])
    truth = np.linspace(0, 1, 2001)[:, None]
    covered = (table["x_low"] <= truth) & (truth <= table["x_high"])
    assert np.sum(stats.binom.pmf(np.arange(num + 1), num, truth) * covered, axis=1).min() >= 0.95


def test_a_proportion_with_partial_hits_is_covered():
    values = np.random.default_rng(0).choice([0, 0.5, 1], (2000, 32), p=[0.05, 0.05, 0.9])
    assert coverage(with_intervals("x", values, hits=True), 0.925) >= 0.95


@pytest.mark.parametrize("share", [0.001, 0.02, 0.1, 0.97])
def test_a_bounded_mean_is_covered_where_rare_values_make_it(share):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((2000, 64)) < share, 0.5, 1e-6 * rng.random((2000, 64)))
    table = with_intervals("x", values, within=(0, 1))
    assert coverage(table, 0.5 * share + 5e-7 * (1 - share)) >= 0.92
    assert 0 <= table["x_low"].min() <= table["x_high"].max() <= 1


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_quantile_is_covered(share):
    values = np.random.default_rng(0).lognormal(size=(300, 64))
    assert (
        coverage(quantile_with_intervals("x", values, share), stats.lognorm(1).ppf(share)) >= 0.92
    )


@pytest.mark.parametrize("kind", [bool, float])
def test_masked_values_count_for_nothing(kind):
    rng = np.random.default_rng(0)
    values, mask = rng.poisson(0.7, (3, 60)).astype(kind), rng.random((3, 60)) < 0.5
    table = with_intervals("x", np.where(mask, values, kind(np.nan)), 0.9, mask)
    for point in range(3):
        alone = with_intervals("x", values[point, mask[point]][None], 0.9)
        np.testing.assert_allclose([x[point] for x in table.values()], np.ravel([*alone.values()]))


def test_the_ends_stay_in_range_at_any_scale():
    values = np.random.default_rng(0).random((200, 16)) ** 40
    table, tiny = with_intervals("x", values), with_intervals("x", 1e-200 * values)
    assert 0 <= table["x_low"].min() <= table["x_high"].max() <= 1
    np.testing.assert_allclose(tiny["x_high"], 1e-200 * table["x_high"])
    same = with_intervals("x", np.repeat([[0.1], [0], [np.inf], [-np.inf]], 20, axis=1))
    np.testing.assert_allclose(list(same.values()), [[0.1, 0, np.inf, -np.inf]] * 3)


@pytest.mark.parametrize("kind", [bool, float])
def test_too_few_samples_give_no_interval_and_the_table_is_still_drawn(kind):
    values = np.tile(np.arange(20) % 2, (4, 1)).astype(kind)
    table = with_intervals("x", values, mask=np.arange(20) < np.array([[20], [16], [15], [1]]))
    assert np.isnan([table["x_low"], table["x_high"]]).tolist() == [[False, False, True, True]] * 2
    for rows in slice(None), slice(2, None):
        part = {name: x[rows] for name, x in (table | {"at": np.arange(4)}).items()}
        ax = lt.plot.curves(part, "x", x="at", log_y=True, ax=Figure().add_subplot())
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), part["x"])


def test_error_curves_cover_the_heavy_errors_of_averaging():
    prior, rules = rg.Gaussian(4, 0.5), {"averaging": rg.Averaging()}
    x, y = regression_prompts(400, 64)
    tables = [rg.error_curves(prior, rules, sample) for sample in zip(x, y, strict=True)]
    table = {name: np.array([each[name] for each in tables]) for name in tables[0]}
    # The mean of k terms y x misses w by ((d + 1) |w|^2 + d noise^2) / k, squared.
    truth = (np.r_[4, 21 / np.arange(1, 6)] + 0.25) / 4
    covered = (table["error_low"] <= truth) & (truth <= table["error_high"])
    assert covered.mean(axis=0).min() >= 0.92
    assert table["error_low"].min() >= 0


def regression_prompts(*batch):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(*batch, 6, 4)), rng.normal(size=(*batch, 1, 4))
    return x, np.sum(x * weights, axis=-1) + 0.5 * rng.normal(size=(*batch, 6))


class Rule:
    """A function of what `Averaging` guesses."""

    def __init__(self, function):
        self.function = function

    def predict(self, x, y):
        sums = np.einsum("bij,bj->bi", np.tril(x @ x.mT, -1), y)
        return self.function(sums / np.maximum(np.arange(y.shape[1]), 1))


class Counting:
    """Laplace's rule for two tokens, with its own prior counts."""

    def __init__(self, *prior):
        self.prior = np.array(prior)

    def next_log_probs(self, tokens):
        counts = np.pad(np.eye(2)[np.asarray(tokens)].cumsum(axis=1), ((0, 0), (1, 0), (0, 0)))
        return np.log((counts + self.prior) / (counts + self.prior).sum(axis=2, keepdims=True))


def coin_texts(*batch):
    """Most are all zeros, so a few texts carry most of a divergence."""
    rng = np.random.default_rng(0)
    return (rng.random((*batch, 8)) < rng.beta(0.3, 1.5, (*batch, 1))).astype(np.int32)


def weights_covered(fits, truth):
    ends = np.array([[[*fit.low.values()], [*fit.high.values()]] for fit in fits])
    truth = np.array([*truth.weights.values()])
    return np.mean((ends[:, 0] <= truth + 1e-9) & (truth - 1e-9 <= ends[:, 1]), axis=0).min()


def test_the_weights_of_rules_are_covered():
    model = Rule(lambda guess: np.sign(guess) * np.abs(guess) ** 0.5)
    rules = {"all": Rule(np.positive), "none": Rule(np.zeros_like), "sign": Rule(np.sign)}
    x, y = regression_prompts(200, 64)
    fits = [rg.strategy_weights(model, rules, sample) for sample in zip(x, y, strict=True)]
    assert (
        weights_covered(fits, rg.strategy_weights(model, rules, regression_prompts(2**15))) >= 0.92
    )


def test_the_weights_of_strategies_are_covered():
    model = Counting(1, 0.3)
    rules = {"bold": Counting(0.1, 0.1), "shy": Counting(4, 4), "zeros": Counting(9, 0.5)}
    fits = [lt.strategy_weights(model, rules, texts) for texts in coin_texts(200, 32)]
    assert weights_covered(fits, lt.strategy_weights(model, rules, coin_texts(2**14))) >= 0.92


def test_kl_curves_are_covered():
    reference, rules = Counting(0.3, 1.5), {"zeros": Counting(20, 1)}
    truth = lt.kl_curves(reference, rules, coin_texts(2**16))["kl"]
    tables = [lt.kl_curves(reference, rules, texts) for texts in coin_texts(200, 64)]
    covered = [(x["kl_low"] <= truth + 1e-6) & (truth - 1e-6 <= x["kl_high"]) for x in tables]
    assert np.mean(covered, axis=0).min() >= 0.92


@pytest.mark.parametrize("num", [1, 15])
def test_too_few_texts_or_prompts_give_the_weights_no_interval(num):
    strategies = {"bold": Counting(0.1, 0.1), "shy": Counting(4, 4)}
    rules = {"all": Rule(np.positive), "none": Rule(np.zeros_like)}
    for fit in (
        lt.strategy_weights(Counting(1, 1), strategies, coin_texts(num)),
        rg.strategy_weights(Rule(np.tanh), rules, regression_prompts(num)),
    ):
        assert sum(fit.weights.values()) == pytest.approx(1)
        assert np.isnan([*fit.low.values(), *fit.high.values()]).all()


@pytest.mark.slow
def test_few_shot_curves_are_covered():
    language, guess = (
        lt.Language(lt.Delimited(coins().tasks, every=1)),
        lt.DirichletPredictor(3, 0, 1.0),
    )

    def table(seed, num):
        prompts = lt.sample_prompts(language, jax.random.key(seed), num, 4)
        return lt.few_shot_curves(language, prompts, guess, demonstrations=[1, 4])

    truth, tables = table(0, 2**16), [table(seed, 64) for seed in range(1, 151)]
    for name in "accuracy", "error", "task_kl", "kl", "ambiguity", "log_ambiguity":
        low, high = (np.array([x[f"{name}_{end}"] for x in tables]) for end in ("low", "high"))
        covered = (low <= truth[name] + 1e-6) & (truth[name] - 1e-6 <= high)
        assert covered.mean(axis=0).min() >= 0.92, name


@pytest.mark.slow
def test_the_sampled_split_of_a_loss_covers_the_exact_one():
    with with_x64(True):
        language, model = coins(), Counting(1, 1)
        exact = lt.theory.split_loss(language, 6, model)
        tables = [lt.theory.split_loss(language, 6, model, num=64, seed=i) for i in range(150)]
    for name in "noise", "information", "entropy_drop", "own":
        low, high = (np.array([x[f"{name}_{end}"] for x in tables]) for end in ("low", "high"))
        covered = (low <= exact[name] + 1e-9) & (exact[name] - 1e-9 <= high)
        assert covered.mean(axis=0).min() >= 0.92, name
