"""Long texts keep their digits and their budget, and work of hours is refused."""

import jax
import numpy as np
import pytest
from scipy import special

import lmtheory as lt

from . import oracles
from .families import assert_close, coins, everyday, log

LENGTH = 100_000
ALPHAS = np.array([[1e3, 1e4, 1e5], [0.3, 0.7, 1.3], [1e-4, 1e-3, 2e-3]])


def log_evidence(contexts, tokens, size, alpha):
    """Of the tokens after these contexts, by the Dirichlet-multinomial formula in float64."""
    cells = np.unique(contexts * size + tokens, return_counts=True)[1]
    rows = np.unique(contexts, return_counts=True)[1]
    rising = special.gammaln(alpha + cells) - special.gammaln(alpha)
    falling = special.gammaln(size * alpha + rows) - special.gammaln(size * alpha)
    return rising.sum() - falling.sum()


def chain_evidence(text, size, alpha):
    return log_evidence(text[:-1], text[1:], size, alpha) - np.log(size)


def tree_evidence(text, size, alpha):
    """Of depth 1: the root is a leaf, or it splits."""
    contexts = 0 * text, np.append(0, text[:-1])
    return np.logaddexp(*(log_evidence(x, text, size, alpha) for x in contexts)) - np.log(2)


READERS = {
    "dirichlet": (lambda alphas: lt.DirichletTasks(3, 1, alphas), chain_evidence),
    "tree": (lambda x: lt.ContextTreeTasks(3, 1, max_length=LENGTH, alpha=x), tree_evidence),
}


@pytest.mark.heavy
@everyday("name", READERS, "dirichlet")
def test_float32_tells_alphas_apart_over_a_long_text(name, float32):
    (family, evidence), rng = READERS[name], np.random.default_rng(0)
    texts = np.stack([rng.choice(3, LENGTH, p=law) for law in (None, [0.9, 0.09, 0.01])])
    for alphas, tolerance in zip(ALPHAS, [1e-3, 3e-4, 3e-4], strict=True):
        exact = special.softmax([[evidence(x, 3, alpha) for alpha in alphas] for x in texts], 1)
        found = lt.Language(family(alphas)).posterior(texts).probs
        np.testing.assert_allclose(found, exact, atol=tolerance)


@pytest.mark.parametrize("method", ["posterior", "posterior_trajectory"])
def test_a_large_vocabulary_is_scored_within_the_budget(method, float32):
    language = lt.Language(lt.DirichletTasks(50257, 1, 1))
    text = jax.ShapeDtypeStruct((LENGTH,), np.int32)
    program = jax.jit(getattr(language, method)).lower(text).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**25


def test_counting_by_sorting_equals_the_oracle():
    orders, alphas = [0, 1, 2], [0.5, 0.1, 2.0]
    texts = np.random.default_rng(0).choice([0, 7, 49], (2, 30))
    texts[1, 11:] = lt.PAD
    law = oracles.dirichlet(orders, alphas, 50)
    expected = [[oracles.likelihood(law, task, x) for task in range(3)] for x in texts]
    language = lt.Language(lt.DirichletTasks(50, orders, alphas))
    assert_close(language.task_log_likelihoods(texts), log(expected))


def changes(length):
    return lt.Language(lt.ChangePointTasks(coins().tasks, np.full(length - 1, 0.01)))


def traced(method, length):
    """What a call would compile. Nothing runs, so a call that is admitted ends at once too."""
    return jax.eval_shape(method, jax.ShapeDtypeStruct((length,), np.int32))


def test_decoding_change_points_over_9000_tokens_is_refused_with_its_cost():
    with pytest.raises(ValueError, match=r"Decoding .* 19\.4 hours .* smoothed_beliefs"):
        traced(changes(9000).most_likely_states, 9000)
    assert traced(changes(2048).most_likely_states, 2048).states.shape == (2048,)


HOURS = {
    "scoring": lambda n: traced(changes(n).log_prob, n),
    "predicting": lambda n: traced(changes(n).next_log_probs, n),
    "a stream": lambda n: traced(
        lt.Language(lt.DirichletTasks(50, 5, 1, max_length=n)).condition, n
    ),
    "sampling": lambda n: jax.eval_shape(
        lambda key: lt.Language(lt.DirichletTasks(50, 5, 1)).sample(key, 1, n), jax.random.key(0)
    ),
}


@pytest.mark.parametrize("call", HOURS)
def test_other_work_that_grows_faster_than_the_text_is_refused(call):
    with pytest.raises(ValueError, match="hours of one core"):
        HOURS[call](2**21)
