"""A checkpoint resumes the run that wrote it, and no other."""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from .released import CORPUS, Bigram, bigram_run, delimited
from .test_formats import priors

DATA = Path(__file__).parent / "data"
pytestmark = pytest.mark.usefixtures("float32")


def copied(name, folder):
    return shutil.copy(DATA / f"{name}-run-0.2.0.safetensors", folder)


def union(order):
    laws = [0.8, 0.1, 0.1], [0.2, 0.3, 0.5]
    return lt.Language(lt.UnionTasks(*(lt.NGramTasks([laws[i]]) for i in order)), [0.9, 0.1])


def generated(slope):
    def make(indices):
        logits = slope * jnp.outer(indices.astype(float), jnp.arange(3.0))
        return lt.NGramTasks(jax.nn.softmax(logits), order=0)

    return lt.Language(lt.GeneratedTasks(make, 3))


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda x: delimited(*x), (0.1, 0.6), (0.6, 0.1)),
        (lambda x: delimited(*x), (0.1, 0.6), (0.1, 0.6001)),
        (union, (0, 1), (1, 0)),
        (generated, 1.0, -1.0),
    ],
    ids=["swapped settings", "a slight change", "another order", "another function"],
)
def test_the_checkpoint_of_another_language_is_refused(make, one, other, tmp_path):
    first = bigram_run(make(one), tmp_path / "run")
    with pytest.raises(ValueError, match="another language"):
        bigram_run(make(other), tmp_path / "run")
    again = bigram_run(make(one), tmp_path / "run")
    np.testing.assert_array_equal(again.model.logits, first.model.logits)


class Squashed(eqx.Module):
    inner: Bigram
    squash: object

    def next_log_probs(self, tokens):
        return Bigram(self.squash(self.inner.logits)).next_log_probs(tokens)


def test_a_model_with_another_function_in_it_is_refused(tmp_path):
    inner = Bigram(jnp.asarray(np.linspace(-2, 2, 12, dtype=np.float32).reshape(4, 3) ** 3))
    bigram_run(CORPUS, tmp_path / "run", model=Squashed(inner, jnp.tanh))
    with pytest.raises(ValueError, match="or model: its loss at step 0"):
        bigram_run(CORPUS, tmp_path / "run", model=Squashed(inner, jax.nn.relu))


def test_a_released_checkpoint_refuses_another_language_and_resumes_its_own(tmp_path):
    path = copied("delimited", tmp_path)
    with pytest.raises(ValueError, match="another language"):
        bigram_run(delimited(0.6, 0.1), path)
    with pytest.raises(ValueError, match="another key"):
        bigram_run(delimited(), path, key=jax.random.key(1))
    for _ in range(2):  # It is half done, and then finished.
        run = bigram_run(delimited(), path)
        np.testing.assert_allclose(run.history["kl"], [0.63157, 0.61443, 0.607145], atol=1e-5)


def test_a_released_checkpoint_knows_every_document_of_its_corpus(tmp_path):
    path, other = copied("corpus", tmp_path), CORPUS.copy()
    other[1, 0] = (other[1, 0] + 1) % 3  # The records read every second document.
    with pytest.raises(ValueError, match="another language, corpus or prior"):
        bigram_run(other, path)
    loss = bigram_run(CORPUS, path).history["loss"]
    np.testing.assert_allclose(loss, [1.172693, 1.161774, 1.157118], atol=1e-5)


def regression_run(prior, path, seed=0):
    shape = {"width": 4, "depth": 1, "heads": 1, "positions": "none", "hidden": 0}
    model = lt.regression.Transformer(2, 4, key=jax.random.key(seed), **shape)
    options = {"steps": 2, "key": jax.random.key(0), "records": 1, "progress": False}
    return lt.nn.train(model, prior, checkpoint=path, **options)


@pytest.mark.slow
def test_a_released_regression_run_knows_its_prior_and_its_model(tmp_path):
    path, same = copied("regression", tmp_path), priors()
    assert eqx.tree_equal(regression_run(same, path).model, lt.load(path).model)
    with pytest.raises(ValueError, match="another model"):
        regression_run(same, path, seed=1)
    with pytest.raises(ValueError, match="another language"):
        regression_run(lt.regression.Mixture(same.priors, [0.25, 0.5, 0.25]), path)


@pytest.mark.slow
def test_a_regression_run_refuses_its_parts_in_another_order(tmp_path):
    def mixture(*noises):
        return lt.regression.Mixture([lt.regression.Gaussian(2, x) for x in noises], [0.9, 0.1])

    first = regression_run(mixture(0.1, 2.0), tmp_path / "run")
    with pytest.raises(ValueError, match="another language"):
        regression_run(mixture(2.0, 0.1), tmp_path / "run")
    assert eqx.tree_equal(regression_run(mixture(0.1, 2.0), tmp_path / "run").model, first.model)
