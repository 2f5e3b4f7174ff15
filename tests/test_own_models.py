"""`train` on models and optimisers that a user brings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lmtheory as lt

from .released import CORPUS, Bigram, bigram_run, delimited

pytestmark = pytest.mark.usefixtures("float32")
ONES = np.ones((4, 3), np.float32)
TEXTS = CORPUS[:8]
"""Fewer than a batch, so that every step has the same loss."""


class Peeking(eqx.Module):
    """Row t reads token t, which it is to predict, at `rows`."""

    gain: jax.Array
    rows: tuple[int, ...] = eqx.field(static=True)

    def next_log_probs(self, tokens):
        seen = jnp.pad(jax.nn.one_hot(tokens, 3), ((0, 0), (0, 1), (0, 0)))
        open_ = np.isin(np.arange(seen.shape[1]), self.rows)[None, :, None]
        return jax.nn.log_softmax(self.gain * jnp.where(open_, seen, 0))


@pytest.mark.parametrize(
    ("gain", "rows"),
    [(1.0, (0, 1, 2, 3)), (1.0, (2,)), (0.0, (0, 1, 2, 3))],
    ids=["everywhere", "at one row", "only once it has learnt to"],
)
def test_a_model_that_sees_later_tokens_is_refused(gain, rows):
    with pytest.raises(ValueError, match=f"Peeking is not causal.* row {rows[0]} moved"):
        bigram_run(TEXTS, model=Peeking(jnp.float32(gain), rows))


def test_bfloat16_weights_move_as_float32_ones_do(tmp_path):
    options = {"optimizer": optax.adam(1e-3), "steps": 100}
    wide = bigram_run(TEXTS, model=Bigram(jnp.asarray(ONES)), **options).model
    options["model"] = Bigram(jnp.asarray(ONES, jnp.bfloat16))
    narrow = bigram_run(TEXTS, tmp_path / "run", **options).model
    assert narrow.logits.dtype == jnp.bfloat16
    assert np.abs(np.asarray(wide.logits) - 1).max() > 0.09
    np.testing.assert_allclose(np.float32(narrow.logits), wide.logits, atol=0.01)
    assert eqx.tree_equal(bigram_run(TEXTS, tmp_path / "run", **options).model, narrow)


class Declaring(Bigram):
    def hidden_matrices(self):
        return [self.logits]


def first_step(model):
    return np.abs(np.asarray(bigram_run(TEXTS, model=model, steps=1).model.logits) - ONES)


def test_muon_is_only_for_the_matrices_that_a_model_declares():
    """Adam's first step has one size for every weight, and Muon's has not."""
    adam, muon = (first_step(kind(jnp.asarray(ONES))) for kind in (Bigram, Declaring))
    assert adam.min() > 0.99 * adam.max()
    assert muon.min() < 0.5 * muon.max()


class Padded(eqx.Module):
    """A bigram model in the corner of a wide matrix."""

    logits: jax.Array

    def next_log_probs(self, tokens):
        return Bigram(self.logits[:4, :3]).next_log_probs(tokens)


def test_the_default_rate_of_adam_falls_with_the_width():
    def step(**options):
        run = bigram_run(TEXTS, model=Padded(jnp.zeros((128, 256))), steps=1, **options)
        return np.abs(np.asarray(run.model.logits)).max()

    assert step() == pytest.approx(step(learning_rate=0.02) / 4, rel=1e-3)


def test_a_declared_matrix_must_be_one_of_the_weights():
    class Wrong(Bigram):
        def hidden_matrices(self):
            return [self.logits.T]

    with pytest.raises(ValueError, match="the model's own 2-D weights"):
        first_step(Wrong(jnp.asarray(ONES)))


def test_lookahead_takes_the_steps_of_its_paper():
    """Three steps of gradient descent, and then half way back to where they began."""
    start, sgd = Bigram(jnp.asarray(ONES)), optax.sgd(1.0)
    fast = bigram_run(TEXTS, model=start, steps=3, optimizer=sgd).model
    run = bigram_run(TEXTS, model=start, steps=3, optimizer=optax.lookahead(sgd, 3, 0.5))
    assert np.abs(np.asarray(fast.logits) - 1).max() > 0.1
    np.testing.assert_allclose(run.model.logits, (ONES + fast.logits) / 2, atol=1e-6)


def test_a_list_of_languages_is_named_as_the_mistake():
    for sources in [delimited(), delimited()], [lt.regression.Gaussian(2, 1.0)]:
        with pytest.raises(TypeError, match=r"one language or prior.*UnionTasks"):
            bigram_run(sources)


@pytest.mark.slow
def test_a_pytorch_model_is_named_as_the_mistake():
    torch = pytest.importorskip("torch")

    class Wrapped:
        def next_log_probs(self, tokens):
            return np.full((len(tokens), tokens.shape[1] + 1, 3), -np.log(3))

    for model in torch.nn.Linear(2, 2), [torch.nn.Linear(2, 2)] * 2, Wrapped():
        with pytest.raises(TypeError, match="PyTorch model in a loop of your own"):
            bigram_run(TEXTS, model=model)


def test_a_model_for_one_text_is_told_that_it_gets_a_batch():
    class Single(eqx.Module):
        table: jax.Array

        def next_log_probs(self, tokens):
            return jax.nn.log_softmax(self.table[jnp.concatenate([jnp.zeros(1, int), tokens])])

    with pytest.raises(TypeError, match="given a batch of ids"):
        lt.nn.train(
            Single(jnp.zeros((3, 3))), lt.zoo.mess3(), length=4, steps=1, key=jax.random.key(0)
        )
