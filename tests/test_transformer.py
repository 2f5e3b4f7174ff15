"""The architecture, against the paper's equations written out in NumPy."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64

from .families import assert_close

PAD = lt.PAD
KEY = jax.random.key(0)


def build(max_length=6, seed=0, **options):
    """A model in which no weight, bias or gain has its tidy starting value."""
    options = {"width": 8, "depth": 2, "heads": 2, "dtype": jnp.float64} | options
    model = lt.nn.Transformer(3, max_length, key=jax.random.key(seed), **options)
    rng = np.random.default_rng(seed)
    size = 0.05 if options.get("variant") == "paper" else 0.3
    return jax.tree.map(
        lambda x: jnp.asarray(np.asarray(x) + size * rng.normal(size=x.shape), x.dtype), model
    )


def equations(model, tokens):
    """Equations 1, 2 and 4 and Definition 2, with tokens as columns."""
    model = jax.tree.map(np.asarray, model)
    X = model.embedding[[model.vocab_size, *tokens]].T
    d, n = X.shape
    Z = X + np.tile(2 * model.token_radius * np.arange(1, n + 1), (d, 1))
    M = np.tril(np.full((n, n), -np.inf), -1)
    streams, patterns = [Z], []
    for block in model.blocks:
        layer, ff, H = block.attention, block.feed_forward, Z
        for head in np.split(np.arange(layer.query.shape[1]), layer.heads):
            WQ, WK, WV = (W[:, head].T for W in (layer.query, layer.key, layer.value))
            S = softmax((WK @ Z).T @ (WQ @ Z) + M, axis=0)
            H = H + layer.output[head].T @ WV @ Z @ S
            patterns.append(S.T)
        hidden = np.maximum(ff.first.T @ H + ff.first_bias[:, None], 0)
        Z = H + ff.second.T @ hidden + ff.second_bias[:, None]
        streams.append(Z)
    return softmax(model.unembedding.T @ Z, axis=0).T, np.array(streams).mT, np.array(patterns)


def standard(model, tokens):
    """The default variant, a position at a time, with rotations as complex numbers."""
    model = jax.tree.map(np.asarray, model)
    x = model.embedding[[model.vocab_size, *tokens]]
    if model.positions == "learned":
        x = x + model.position_embedding[: len(x)]

    def norm(x, gain):
        return gain * x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-6)

    for block in model.blocks:
        layer, ff, z = block.attention, block.feed_forward, norm(x, block.attention_gain)
        x = x.copy()
        for head in np.split(np.arange(layer.query.shape[1]), layer.heads):
            half = len(head) // 2
            q, k = (z @ W[:, head] for W in (layer.query, layer.key))
            q, k = (y[:, :half] + 1j * y[:, half:] for y in (q, k))
            speeds = 100.0 ** (-np.arange(half) / half) * (model.positions == "rotary")
            for t in range(len(x)):
                scores = [
                    (q[t] * k[s].conj() * np.exp(1j * (t - s) * speeds)).real.sum()
                    for s in range(t + 1)
                ]
                weights = softmax(np.array(scores) / np.sqrt(len(head)))
                x[t] += weights @ z[: t + 1] @ layer.value[:, head] @ layer.output[head]
        hidden = np.maximum(norm(x, block.feed_forward_gain) @ ff.first + ff.first_bias, 0)
        x = x + hidden @ ff.second + ff.second_bias
    return softmax(norm(x, model.output_gain) @ model.unembedding, axis=1)


def test_the_paper_variant_is_definitions_1_to_3():
    model = build(variant="paper", width=5, head_size=3, hidden=7, token_radius=0.4)
    for tokens in [2, 0, 1, 1, 0, 2], [1], []:
        laws, streams, patterns = equations(model, tokens)
        assert_close(np.exp(model.next_log_probs(tokens)), laws)
        assert_close(model.activations(tokens), streams)
        assert_close(model.attention_patterns(tokens).reshape(patterns.shape), patterns)


@pytest.mark.parametrize("positions", ["rotary", "learned"])
def test_the_standard_variant(positions):
    model, tokens = build(positions=positions), [2, 0, 1, 1, 0]
    assert_close(np.exp(model.next_log_probs(tokens)), standard(model, tokens))


def test_padding_and_batch_axes():
    model = build()
    tokens = np.array([[[0, 1, 2] + [PAD] * 6, [2] + [PAD] * 8]])  # Wider than max_length.
    rows = np.asarray(model.next_log_probs(tokens))
    chex.assert_shape(rows, (1, 2, 10, 3))
    assert_close(np.exp(rows[0, 0]), standard(model, [0, 1, 2])[np.minimum(np.arange(10), 3)])
    assert_close(np.exp(rows[0, 1, -1]), standard(model, [2])[-1])
    chex.assert_shape(model.activations(tokens), (1, 2, 3, 10, 8))
    patterns = np.asarray(model.attention_patterns(tokens))
    chex.assert_shape(patterns, (1, 2, 2, 2, 10, 10))
    assert_close(patterns[0, 1, ..., :2].sum(-1), np.ones((2, 2, 10)))
    assert model.next_log_probs(np.zeros((0, 4), int)).shape == (0, 5, 3)


@pytest.mark.slow
def test_transformations_and_bad_traced_tokens():
    model, tokens = build(), np.array([[0, 1, 2], [1, 7, 0], [1, PAD, 0]])
    rows = np.asarray(jax.jit(jax.vmap(model.next_log_probs))(tokens))
    assert_close(np.exp(rows[0]), standard(model, [0, 1, 2]))
    assert np.isnan(rows[..., 0]).tolist() == [[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, 1]]

    def score(model):
        return model.next_log_probs([0, 1, 2])[-1, 0]

    tangent = build(seed=1)
    pairs = jax.tree.map(jnp.vdot, eqx.filter_grad(score)(model), tangent)
    assert_close(sum(jax.tree.leaves(pairs)), jax.jvp(score, (model,), (tangent,))[1])


def test_one_key_gives_the_same_float32_weights_in_both_modes():
    def weights():
        return jax.tree.leaves(lt.nn.Transformer(3, 4, width=4, depth=1, heads=1, key=KEY))

    with with_x64(False):
        single = weights()
        with pytest.raises(ValueError, match="jax_enable_x64"):
            build()
    for a, b in zip(single, weights(), strict=True):
        assert b.dtype == np.float32
        np.testing.assert_array_equal(a, b)


@pytest.mark.slow
def test_every_length_shares_a_few_programs(compilations):
    model = build(100, depth=1)
    compilations.clear()
    for length in range(1, 101):
        model.next_log_probs([0] * length)
    assert len(compilations) <= 8


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ({"positions": "learned"}, {"variant": "paper"})
        ),
    ],
    ids=str,
)
def test_the_cache_gives_what_reading_everything_again_gives(options):
    model, prompts = build(8, **options), [[0, 1], [2, 2, 1, 0], [1]]
    padded = np.array([prompt + [PAD] * (4 - len(prompt)) for prompt in prompts])
    drawn = model.sample(KEY, 3, 5, prompt=padded, temperature=0)
    for text, row in zip(prompts, drawn.tolist(), strict=True):
        for token in row:
            assert token == np.argmax(np.asarray(model.next_log_probs(text))[-1])
            text.append(token)
    traced = jax.jit(lambda prompt: model.sample(KEY, 3, 5, prompt=prompt, temperature=0))
    np.testing.assert_array_equal(traced(padded), drawn)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_samples_follow_the_models_law(temperature):
    model, num = build(), 20_000
    texts = np.indices((3, 3, 3)).reshape(3, -1).T
    laws = softmax(np.asarray(model.next_log_probs(texts)) / temperature, axis=-1)
    expected = np.take_along_axis(laws[:, :3], texts[..., None], 2).prod(axis=1)[:, 0]
    drawn = np.asarray(model.sample(KEY, num, 3, temperature=temperature))
    assert (
        stats.chisquare(np.bincount(drawn @ [9, 3, 1], minlength=27), num * expected).pvalue > 1e-3
    )


@pytest.mark.slow
def test_only_padding_follows_eos():
    model = build()
    free, ended = (np.asarray(model.sample(KEY, 50, 7, eos=eos)) for eos in (None, 2))
    over = np.cumsum(free == 2, axis=1) - (free == 2) > 0
    assert over.any()
    np.testing.assert_array_equal(ended, np.where(over, PAD, free))


def test_mistakes_are_explained():
    model = build()
    for call, message in [
        (lambda: model.next_log_probs([0] * 7), "7 tokens.*max_length is 6"),
        (lambda: jax.jit(model.activations)(np.zeros(7, int)), "max_length is 6"),
        (lambda: model.next_log_probs([0, 3]), "id 3 at position 1"),
        (lambda: model.sample(KEY, 1, 6, prompt=[0, 0]), "must read 7, and its max_length is 6"),
        (lambda: model.sample(KEY, 3, 1, prompt=[[0], [1]]), r"\[3, time\]"),
        (lambda: model.sample(KEY, 1, 1, temperature=-1), "temperature"),
        (lambda: build(heads=3), "do not divide"),
        (lambda: build(heads=8), "even head size"),
        (lambda: build(variant="gpt"), "'standard' or 'paper'"),
        (lambda: build(width=2**20), "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_a_vanishing_temperature_is_greedy():
    key = jax.random.key(0)
    model = lt.nn.Transformer(3, 4, width=8, depth=1, heads=2, key=key)
    cold, greedy = (model.sample(key, 2, 4, temperature=x) for x in (1e-60, 0))
    np.testing.assert_array_equal(cold, greedy)
