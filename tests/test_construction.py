"""From the Boltzmann operator to the memoriser."""

import itertools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64
from lmtheory.nn._construction.paper_scales import log10_gap

from .families import assert_close
from .test_transformer import equations

SIXTY_DEGREES = [[1, 0], [0.5, 0.75**0.5]]


def exact_boltzmann(a):
    with mpmath.workdps(60):
        weights = [mpmath.exp(mpmath.mpf(x) - max(a)) for x in a]
        return float(mpmath.fdot(a, weights) / mpmath.fsum(weights))


def random_tables(size, length, seed=0, zeros=0.0):
    rng, tables = np.random.default_rng(seed), []
    for k in range(length + 1):
        rows = rng.dirichlet(np.ones(size), (1, *[size] * k))
        rows = rows * ((rng.random(rows.shape) >= zeros) | (rows == rows.max(-1, keepdims=True)))
        tables.append(rows / rows.sum(-1, keepdims=True))
    return tables


@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=5))
def test_boltzmann_equals_its_definition(a):
    padded = np.array(a + [7.0] * (5 - len(a)))
    value = lt.nn.boltzmann(padded, where=np.arange(5) < len(a))
    assert abs(value - exact_boltzmann(a)) <= 1e-14 * max(1, *map(abs, a))


def test_boltzmann_at_the_extremes(dtype):
    huge = float(np.finfo(dtype).max)
    rows = np.array([[huge, -huge], [3, -np.inf], [-np.inf, -np.inf]])
    np.testing.assert_array_equal(lt.nn.boltzmann(rows), [huge, 3, np.nan])
    np.testing.assert_array_equal(lt.nn.boltzmann(rows.T, axis=0), [huge, 3, np.nan])
    slope = jax.grad(lambda a: lt.nn.boltzmann(a)[1])(jnp.asarray(rows, dtype))
    np.testing.assert_array_equal(slope, [[0, 0], [1, 0], [0, 0]])


@given(st.integers(2, 5), st.integers(1, 4), st.integers(1, 4), st.integers(0, 999))
def test_the_corrected_separation_constants_hold(size, width, length, seed):
    tokens = np.random.default_rng(seed).normal(size=(size, width))
    found = lt.nn.separation(tokens, length)
    alpha, beta = np.linalg.norm(tokens, axis=1).max(), pdist(tokens).min()
    step = 2 * alpha + beta * (width == 1)
    points = np.concatenate([tokens + step * k for k in range(1, length + 1)])
    norms = np.linalg.norm(points, axis=1)
    assert_close(found[:2], [alpha, beta])
    assert_close(found.measured, [norms.min(), norms.max(), pdist(points).min()])
    assert np.all((np.array(found.measured) - found.corrected) * [1, -1, 1] > -1e-12)
    line = lt.nn.separating_direction(points)
    both = np.vstack([points, np.zeros(width)])
    assert_close(line.ratio, (pdist((both @ line.vector)[:, None]) / pdist(both)).min())
    assert line.ratio >= line.promised


def test_the_corrected_constants_are_attained_and_the_printed_ones_fail():
    found = lt.nn.separation(np.array([[1, 1], [-1, -1]]) / math.sqrt(2), 3)
    assert_close(found.measured, found.corrected)
    assert found.measured.greatest_norm > found.printed.greatest_norm + 2


def test_the_contextual_mapping_is_the_boltzmann_operator_and_separates_prefixes():
    tokens = np.random.default_rng(0).normal(size=(3, 3))
    mapping = lt.nn.ContextualMapping(tokens, 3, tries=40)
    head = jax.tree.map(np.asarray, mapping.attention)
    direction, temperature = head.key[:, 0], head.query[0, 0] / head.key[0, 0]
    texts = [x for k in (1, 2, 3) for x in itertools.product(range(3), repeat=k)]
    ids = []
    for text in texts:
        z = tokens[list(text)] + 2 * np.linalg.norm(tokens, axis=1).max() * np.c_[1 : len(text) + 1]
        scale = temperature * z[-1] @ direction
        ids.append(z[-1] + head.output[0] * exact_boltzmann(scale * z @ direction) / scale)
    padded = [text + (lt.PAD,) * (3 - len(text)) for text in texts]
    assert_close(np.asarray(mapping(padded))[:, -1], ids)
    assert_close(mapping.radius, np.linalg.norm(ids, axis=1).max())
    assert_close(mapping.least_gap, pdist(ids).min())
    assert mapping.least_gap > 1e-3
    identity = lt.nn.ContextualMapping(tokens, 3, scales=(direction, 1.0, np.zeros(3)))
    assert identity.least_gap == 0


@pytest.mark.parametrize(("constants", "gamma"), [("printed", -14_077), ("corrected", -505_640)])
def test_the_papers_scales_separate_in_mpmath_alone(constants, gamma):
    result = lt.nn.paper_mapping(SIXTY_DEGREES, 3, constants=constants)
    assert round(result.log10_gamma) == gamma
    assert result.log10_gamma < result.log10_least_gap < -324
    assert (result.pairs, result.separated, result.separated_in_float64) == (14, 14, 0)
    assert result.mapping.least_gap == 0


def test_the_gap_equals_a_plain_subtraction_with_thousands_of_digits():
    rows, temperature = [[1.1, 2.3, 3.2], [1.4, 2.3, 3.2], [1.1, 2.9, 3.2]], 900.0
    with mpmath.workdps(3000):
        weights = [[mpmath.exp(mpmath.mpf(temperature) * 3.2 * x) for x in row] for row in rows]
        means = [mpmath.fdot(row, w) / mpmath.fsum(w) for row, w in zip(rows, weights, strict=True)]
        for i, j in itertools.combinations(range(3), 2):
            expected = float(mpmath.log10(abs(means[i] - means[j])))
            assert_close(log10_gap(rows[i], rows[j], temperature), expected)
    assert log10_gap(rows[0], rows[0], temperature) == -np.inf


def test_interpolation_and_both_directions_of_residual_elimination():
    points, values, elsewhere = np.random.default_rng(0).normal(size=(3, 40, 3))
    layer = lt.nn.interpolate(points, values)
    assert len(layer.first_bias) == 40
    assert np.abs(layer(points) - values).max() < 1e-10
    assert_close(layer.absorb_residual()(elsewhere), elsewhere + layer(elsewhere))
    assert_close(elsewhere + layer.cancel_residual()(elsewhere), layer(elsewhere))


def test_the_memoriser_is_the_papers_architecture_and_needs_only_its_weights():
    tables = random_tables(3, 4, zeros=0.3)
    model = lt.nn.memorize(lt.Language(lt.TableTasks(tables)), 4, 1e-9)
    assert (type(model), model.depth, model.heads, model.max_length) == (lt.nn.Transformer, 1, 1, 4)
    assert model.blocks[0].attention.query.shape[1] == 1
    checked = 0
    for text in itertools.product(range(3), repeat=4):
        laws = equations(model, text)[0]
        for k in range(5):
            assert np.abs(laws[k] - tables[k][0][text[:k]]).max() < 1e-9
            checked += 1
            if k < 4 and tables[k][0][text[: k + 1]] == 0:
                break
    assert checked > 200


@pytest.mark.slow
@pytest.mark.parametrize(("length", "tolerance", "size"), [(6, 1e-8, 5461), (7, 1e-6, 21_845)])
@pytest.mark.heavy
def test_every_history_of_four_tokens(length, tolerance, size):
    language = lt.Language(lt.TableTasks(random_tables(4, length)))
    model = lt.nn.memorize(language, length)
    texts = np.indices((4,) * length).reshape(length, -1).T
    gaps = np.exp(model.next_log_probs(texts)) - np.exp(language.next_log_probs(texts))
    assert np.abs(gaps).max() < tolerance
    assert len(model.blocks[0].feed_forward.first_bias) == size + 2 * model.width


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "length"),
    [
        (lambda: lt.Language(lt.NGramTasks([[0.5, 0.3, 0.2]], order=0), eos=2), 5),
        (lambda: lt.Language(lt.TableTasks(random_tables(2, 1))), 6),
        (lambda: lt.Language(lt.NGramTasks([[[0.9, 0.1], [0, 1]]])), 40),
        (lambda: lt.DirichletPredictor(2, 1, 0.5), 8),
        (lambda: lt.nn.Transformer(3, 4, width=8, depth=1, heads=1, key=jax.random.key(0)), 4),
        (lt.zoo.mess3, 0),
        (lt.zoo.ginc, 2),
    ],
    ids=["eos", "short documents", "few and long", "dirichlet", "transformer", "empty", "ginc"],
)
def test_any_predictor_is_memorised(make, length):
    predictor = make()
    assert lt.exact_error(predictor, lt.nn.memorize(predictor, length), length).sup < 1e-6


@pytest.mark.slow
def test_an_unreachable_tolerance_raises_with_the_error_reached():
    with pytest.raises(lt.nn.MemorizationError, match=r"364 histories.*reached is \d") as caught:
        lt.nn.memorize(lt.Language(lt.TableTasks(random_tables(3, 5))), 5, tolerance=1e-15)
    assert 1e-15 < caught.value.error < 1e-9


@pytest.mark.parametrize(
    "embeddings",
    [
        np.eye(3),
        pytest.param(np.random.default_rng(0).normal(size=(4, 2)), marks=pytest.mark.slow),
        pytest.param(1e3 * np.random.default_rng(0).normal(size=(3, 24)), marks=pytest.mark.slow),
        pytest.param(np.outer([1, 2, 3], [1, 1]), marks=pytest.mark.slow),
        pytest.param([[1.0], [-1.0]], marks=pytest.mark.slow),
    ],
    ids=["one-hot", "narrow with a start", "wide", "along the positions", "one dimension"],
)
def test_the_memoriser_keeps_given_embeddings(embeddings):
    size = min(len(embeddings), 3)
    tables = random_tables(size, 3)
    model = lt.nn.memorize(lt.Language(lt.TableTasks(tables)), 3, embeddings=embeddings)
    np.testing.assert_array_equal(model.embedding[: len(embeddings)], embeddings)
    assert (model.width, model.depth, model.heads) == (len(embeddings[0]), 1, 1)
    for text in itertools.product(range(size), repeat=3):
        for k, law in enumerate(equations(model, text)[0]):
            assert np.abs(law - tables[k][0][text[:k]]).max() < 1e-7


@pytest.mark.slow
def test_embeddings_need_the_rank_of_the_logits_and_are_read_by_name():
    import pandas as pd

    points = np.random.default_rng(0).normal(size=(4, 2))
    with pytest.raises(lt.nn.MemorizationError, match=r"rank 3.*width 2") as caught:
        lt.nn.memorize(lt.Language(lt.NGramTasks([0.1 + 0.6 * np.eye(4)])), 1, embeddings=points)
    assert caught.value.error > 0.1
    low_rank = lt.Language(lt.NGramTasks([[0.1, 0.2, 0.3, 0.4]], order=0), vocabulary=list("abcd"))
    model = lt.nn.memorize(low_rank, 2, embeddings=pd.DataFrame(points, list("abcd"))[::-1])
    np.testing.assert_array_equal(model.embedding[:4], points)
    assert lt.exact_error(low_rank, model, 2).sup < 1e-9
    for wrong, message in [(points[:3], "3 rows"), (points[[0, 1, 2, 0]], "Rows 0 and 3")]:
        with pytest.raises(ValueError, match=message):
            lt.nn.memorize(low_rank, 2, embeddings=wrong)


def test_mistakes_are_explained():
    coin = lt.DirichletPredictor(1000, 0, 1.0)
    for call, message in [
        (lambda: lt.nn.memorize(coin, 50), "limit is 524,288. Use a length of at most 1"),
        (lambda: lt.nn.memorize(coin, 10**9), "limit is 256"),
        (lambda: lt.nn.memorize(coin, 1, tolerance=0), "tolerance"),
        (lambda: lt.nn.separation([[1, 0], [0, 1], [1, 0]], 2), "Rows 0 and 2"),
        (lambda: lt.nn.interpolate([[0], [np.nan]], [[0], [1]]), r"points\[1\] is not finite"),
        (lambda: lt.nn.ContextualMapping(np.eye(4), 30), r"4\^30 sequences"),
        (lambda: lt.nn.paper_mapping([[1, 0], [-1, 0]], 2), "printed eta"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with with_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        lt.nn.memorize(coin, 1)
