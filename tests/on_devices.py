"""Sharded answers against one device's, for `test_devices` to run in processes of their own."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt
from lmtheory.paths import _enumerated

from .families import FAMILIES, ScalableUrn, Urn, draw, same
from .test_scale import chains, everything, generated


def family(name):
    case, prior = draw(name)
    language = lt.Language(case.tasks(), prior)
    tokens = np.array(language.sample(jax.random.key(0), 5, 4).tokens)
    tokens[0], tokens[1, 2:] = language.vocab_size - 1, lt.PAD
    same(everything(lt.shard(language), tokens), everything(language, tokens))


def pool(folder):
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    stored = lt.Language(chains(jnp.arange(37)))
    tokens = np.asarray(stored.sample(jax.random.key(0), 5, 9).tokens)
    for language, budget in (stored, 2**20), (lt.Language(generated(37)), 10_000):
        split = lt.shard(language, mesh).with_execution(memory_budget=budget)
        shares = {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(split._tasks)}
        assert shares == {10}
        same(everything(split, tokens), everything(stored, tokens))

    automatic = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(automatic):
        inside = lt.shard(stored, automatic).log_prob(tokens)
    same(inside, stored.log_prob(tokens))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="explicit axes"):
        split.log_prob(tokens)

    language = stored
    split = lt.shard(lt.shard(language))
    same(split.tasks.transitions, language.tasks.transitions)

    def slope(x):  # Along the simplex, since a row that does not sum to 1 has no meaning.
        total = eqx.filter_grad(lambda x: x.next_log_probs(tokens).sum() + x.log_prob(tokens).sum())
        raw = np.asarray(eqx.filter_jit(total)(x).tasks.log_rows)
        return raw - np.exp(language.tasks.log_rows) * raw.sum(axis=-1, keepdims=True)

    same(slope(split), slope(language))
    own = folder / f"process-{jax.process_index()}.safetensors"
    lt.save(split, own)
    assert own.exists() == (jax.process_index() == 0)
    if own.exists():
        assert eqx.tree_equal(lt.load(own), language)


def blocks(folder):
    hmms = lt.zoo.mess3().tasks
    union = lt.UnionTasks(chains(jnp.arange(5)), hmms, lt.SwitchingTasks(hmms, 0.1), generated(6))
    language = lt.Language(lt.Delimited(union, rate=0.2))
    split, sample = lt.shard(language), language.sample(jax.random.key(0), 16, 5)
    shares = [x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(split._tasks)]
    assert shares[0] == 2
    same(split.sample(jax.random.key(0), 16, 5), sample)
    same(
        everything(split, np.asarray(sample.tokens)),
        everything(language, np.asarray(sample.tokens)),
    )
    same(split.smoothed_beliefs(sample), language.smoothed_beliefs(sample))
    same(jax.tree.leaves(split.tasks), jax.tree.leaves(language.tasks))

    rg = lt.regression
    prior = rg.Mixture([rg.Sparse(3, 1, 0.0), rg.Pool(np.eye(3), 0.5), rg.Gaussian(3, 0.5)])
    x, y, _ = map(np.asarray, prior.sample(jax.random.key(0), 2, 4))

    def results(reader):
        stream = reader.condition(x[:, :3], y[:, :3])
        return (
            reader.posterior_trajectory(x, y).probs,
            stream.posterior.probs,
            stream.predict(x[:, 3]),
        )

    same(results(lt.shard(prior)), results(prior))
    bursty = lt.classification.Bursty(lt.classification.Pool.random(6), 2, pairs=2, share=0.5)
    x, y, _ = map(np.asarray, bursty.sample(jax.random.key(0), 2))
    same(lt.shard(bursty).predict(x, y).log_probs, bursty.predict(x, y).log_probs)


def urns(folder):
    balls = jnp.asarray(np.random.default_rng(0).uniform(0.1, 5, (10**6 + 1, 2)))
    language = lt.Language(ScalableUrn(balls)).with_execution(memory_budget=2**25)
    split, tokens = lt.shard(language), np.array([[0, 0, 1], [1, 1, 1]])
    assert split._tasks.balls.addressable_shards[0].data.shape == (250_001, 2)
    same(split.next_log_probs(tokens), language.next_log_probs(tokens))
    # With no `subfamily`, each device keeps every table, and yet works on its share of the state.
    whole = lt.shard(lt.Language(Urn(balls[:4000])))
    program = jax.jit(lt.Language.log_prob).lower(whole, tokens).compile().as_text()
    assert "f64[2,1000,2]" in program
    assert "f64[2,4000,2]" not in program


def prompts(folder):
    prompt = lt.Prompt([("Tesla was", "inventor")], "Einstein was")
    language, split = lt.zoo.einstein(), lt.shard(lt.zoo.einstein())
    for result in (
        lambda x: lt.few_shot_curves(x, lt.sample_prompts(x, jax.random.key(0), 8, 1)),
        lambda x: lt.theory.check_icl(x, prompt, 1).terms,
        lambda x: x.response_log_prob(prompt, "German", task="trait"),
    ):
        same(result(split), result(language))
    with pytest.raises(lt.ImpossibleEvidence, match="position 1"):
        split.posterior("Tesla ;")
    language, prompt = lt.zoo.arithmetic("answer", steps=2), lt.Prompt([(1, None, 3)], 2)
    same(lt.shard(language).next_log_probs(prompt), language.next_log_probs(prompt))


def paths(folder):
    def log_weight(path):
        return jnp.where(path[0] == path[1], -jnp.inf, jnp.sin(path.astype(float).cumsum()).sum())

    def results(prior):
        found = prior.posterior(np.random.default_rng(0).normal(size=(5, 3)))
        summary = found.dominant, found.marginals, found.log_evidence, found.log_shells()
        return *summary, found.top(3), found.sample(jax.random.key(0), 9), lt.paths.feasible(prior)

    _enumerated._CHUNK = 2**7  # So that 3^5 paths take more than one.
    prior = lt.paths.Enumerated(log_weight, 3, 5)
    same(results(lt.shard(prior)), results(prior))
    built = lt.paths.Enumerated(log_weight, 3, 5, mesh=jax.devices())
    same(built.log_normalizer, prior.log_normalizer)
    lowered = jax.jit(lambda x: built.choose_solver().log_total(x)).lower(np.zeros((5, 3)))
    assert "all-reduce" in lowered.compile().as_text()


def training(folder):
    language, key = lt.zoo.markov_pool(5, 3), jax.random.key(0)
    model = lt.nn.Transformer(3, 6, width=8, depth=1, heads=2, key=key, dtype=np.float64)
    options = {"steps": 4, "key": key, "batch_size": 10, "records": 1, "targets": "exact"}
    alone = lt.nn.train(model, language, **options)
    for _ in range(2):  # The second call finds the checkpoint.
        run = lt.nn.train(model, lt.shard(language), checkpoint=folder / "run", **options)
        same((run.model, run.history), (alone.model, alone.history))
    same(lt.nn.train(model, language, checkpoint=folder / "run", **options).model, alone.model)
    spread = lt.nn.train(model, language, mesh=jax.devices(), **options).model
    assert len(spread.embedding.sharding.device_set) == 4
    same(spread, alone.model)


def run(folder, parts):
    assert jax.device_count() == 4
    for part in parts.split(","):
        family(part) if part in FAMILIES else globals()[part](Path(folder))
        print(part, flush=True)
