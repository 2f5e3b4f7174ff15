"""Calls whose results a release recorded in `tests/data`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import lmtheory as lt


def small_run(checkpoint):
    """`checkpoint-v1.safetensors` is this run after step 4, and `resumed-v1` after step 8."""
    key = jax.random.key(0)
    model = lt.nn.Transformer(3, 6, width=8, depth=1, heads=2, key=key)
    options = {"steps": 8, "key": key, "batch_size": 10, "records": 2, "snapshots": 2}
    language = lt.zoo.markov_pool(5, 3)
    return lt.nn.train(
        model, language, checkpoint=checkpoint, checkpoint_every=4, progress=False, **options
    )


class Bigram(eqx.Module):
    """A user's own model: logits for each last token, and a last row for the start."""

    logits: jax.Array

    def next_log_probs(self, tokens):
        last = jnp.pad(tokens, ((0, 0), (1, 0)), constant_values=-1)
        return jax.nn.log_softmax(self.logits[last])


def bigram_run(data, checkpoint=None, **options):
    """`delimited-run-0.2.0` is this run after step 2 on `delimited()`, `corpus-run` on `CORPUS`."""
    model = Bigram(jnp.asarray(np.sin(np.arange(12, dtype=np.float32)).reshape(4, 3)))
    options = {"length": 4, "steps": 4, "key": jax.random.key(0), "records": 2} | options
    return lt.nn.train(
        options.pop("model", model), data, checkpoint=checkpoint, progress=False, **options
    )


def delimited(rate=0.1, carry=0.6):
    chain = lt.NGramTasks([[[0.9, 0.1], [0.2, 0.8]]], [[0.3, 0.7]])
    return lt.Language(lt.Delimited(chain, rate=rate, carry=carry))


CORPUS = np.arange(3000).reshape(600, 5) ** 2 % 7 % 3


def _paths(prior):
    return lambda key: prior.posterior(np.sin(np.arange(12)).reshape(4, 3)).sample(key, 20)


def _prompts(key):
    return lt.sample_prompts(lt.zoo.einstein(), key, 6, 2).tokens()


def draws():
    """For each sampler, a function of the key. `draws-v1.json` has the results for key 0."""
    chain = [[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.5, 0.0, 0.5]]
    wide = lt.Language(lt.NGramTasks([np.arange(1, 201) / 20_100]))
    by_chance = lt.Language(lt.Delimited(lt.zoo.mess3().tasks, rate=0.2))
    listed = lt.paths.Stationary(chain[0], 4)
    return {
        "pool": lambda key: lt.zoo.markov_pool(5, 3).sample(key, 5, 20).tokens,
        "pool tables": lambda _: np.argsort(lt.zoo.markov_pool(2, 4, alpha=0.2).tasks.transitions),
        "wide": lambda key: wide.sample(key, 5, 20).tokens,
        "delimited": lambda key: by_chance.sample(key, 5, 20).tokens,
        "prompts": _prompts,
        "markov paths": _paths(lt.paths.Markov(chain[0], chain, 4)),
        "mixed paths": _paths(lt.paths.Mixture(listed, lt.paths.Product(chain[:1] * 4), 0.5)),
        "source": lambda key: lt.markov.Source(chain).sample(key, 3, 30),
    }
