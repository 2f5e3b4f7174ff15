"""Calls whose results dbecd45, the first release, recorded in `tests/data`."""

import jax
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


def _paths(prior):
    return lambda key: prior.posterior(np.sin(np.arange(12)).reshape(4, 3)).sample(key, 20)


def _prompts(key):
    return lt.sample_prompts(lt.zoo.einstein(), key, 6, 2).tokens()


def languages():
    """A checkpoint names its language by a checksum. `signatures-dbecd45.json` has these ones'."""
    chain = lt.NGramTasks([[[0.5, 0.5], [0.0, 1.0]]], [[1.0, 0.0]])
    families = {
        "table": lt.TableTasks([[[0.2, 0.8]]]),
        "edges": lt.EdgeHMMTasks([[1.0]], [[[[0.3]], [[0.7]]]]),
        "sparse": lt.HMMTasks(np.eye(1, 9), np.eye(9)[None], np.eye(9)[None]),
        "carried": lt.Delimited(chain, rate=0.2, carry=0.1),
    }
    return {name: lt.Language(tasks) for name, tasks in families.items()} | {
        "mess3": lt.zoo.mess3(),
        "einstein": lt.zoo.einstein(),
        "steps": lt.zoo.arithmetic(steps=2),
        "answers": lt.zoo.arithmetic("answer", steps=2),
    }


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
