"""The textbook recursions in plain JAX, with no guard against underflow and no padding."""

import jax
import jax.numpy as jnp

HIGHEST = jax.lax.Precision.HIGHEST


def tables(language):
    return language.tasks.initial, language.tasks.transitions, language.tasks.emissions


def _filter(initial, transitions, emissions, tokens, observe):
    """Carries q(task, next state | the text so far) from a uniform prior."""

    def step(predicted, token):
        joint = predicted * emissions.swapaxes(1, 2)[:, token]
        mass = joint.sum(axis=(0, 2))
        filtered = joint / mass[None, :, None]
        predicted = jnp.matmul(filtered, transitions, precision=HIGHEST)
        return predicted, observe(filtered, predicted, mass)

    start = jnp.repeat(initial[:, None] / len(initial), len(tokens), axis=1)
    return jax.lax.scan(step, start, tokens.T)[1]


@jax.jit
def predictions(initial, transitions, emissions, tokens):
    def law(_, predicted, __):
        return jnp.einsum("kbs,ksv->bv", predicted, emissions, precision=HIGHEST)

    return jnp.log(_filter(initial, transitions, emissions, tokens, law)).swapaxes(0, 1)


@jax.jit
def trajectory(initial, transitions, emissions, tokens):
    """The posterior, its logs and the log-evidence."""
    seen = _filter(initial, transitions, emissions, tokens, lambda x, _, z: (x.sum(axis=2), z))
    probs = seen[0].transpose(2, 0, 1)
    return probs, jnp.log(probs), jnp.cumsum(jnp.log(seen[1].T), axis=1)


@jax.jit
def beliefs(initial, transitions, emissions, tokens):
    return _filter(initial, transitions, emissions, tokens, lambda x, *_: x).transpose(2, 0, 1, 3)


@jax.jit
def scores(initial, transitions, emissions, tokens):
    """Each task's log-likelihood. Each is scaled alone, or the losers would underflow."""

    def step(vectors, token):
        vectors = vectors * emissions.swapaxes(1, 2)[:, token]
        total = vectors.sum(axis=-1, keepdims=True)
        vectors = vectors / jnp.where(total > 0, total, 1)
        return jnp.matmul(vectors, transitions, precision=HIGHEST), jnp.log(total[..., 0])

    start = jnp.repeat(initial[:, None], len(tokens), axis=1)
    return jax.lax.scan(step, start, tokens.T)[1].sum(axis=0).T


@jax.jit
def chain_scores(log_by_pair, tokens):
    return log_by_pair[tokens[:, :-1], tokens[:, 1:]].sum(axis=1) - jnp.log(len(log_by_pair))


@jax.jit
def chain_predictions(log_by_pair, tokens):
    """From the second token on."""

    def step(log_weights, pair):
        log_weights = log_weights + log_by_pair[pair[0], pair[1]]
        weights = jax.nn.softmax(log_weights)
        return log_weights, jnp.einsum("bk,bvk->bv", weights, laws[pair[1]], precision=HIGHEST)

    laws, start = jnp.exp(log_by_pair), jnp.zeros((len(tokens), log_by_pair.shape[-1]))
    return jnp.log(jax.lax.scan(step, start, (tokens.T[:-1], tokens.T[1:]))[1].swapaxes(0, 1))
