"""A language, a path prior or a world is a law, whatever an optimiser has put in its arrays."""

import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import lmtheory as lt
from lmtheory.paths._enumerated import Enumeration

from . import oracles
from .families import FAMILIES, Forwarded, Rewritten, assert_close, coins, draw, everyday, same

PATHS = np.array(list(itertools.product(range(2), repeat=2)))


def chains(base, indices):
    return jax.tree.map(lambda logs: logs[indices] / 2, base)


def world(**options):
    tasks = lt.Delimited(lt.NGramTasks([[0.7, 0.3], [0.2, 0.8]], order=0), rate=0.5)
    return lt.paths.World(lt.Language(tasks, [0.4, 0.6]), PRIORS["markov"](), **options)


OTHERS = {
    "forwarded": lambda: Forwarded(draw("rate")[0].tasks()),
    "rewritten": lambda: Rewritten(draw("trigram")[0].tasks()),
    "generated": lambda: lt.GeneratedTasks(
        jax.tree_util.Partial(chains, draw("trigram")[0].tasks()), 3
    ),
    "paths": lambda: world().as_language().tasks,
    "hidden-paths": lambda: world().as_language(show="answer").tasks,
}
HOLD_CODE = "own", "own-hooks", "forwarded", "rewritten", "generated"
NAMES = [*FAMILIES, *OTHERS]
WITH_LOGS = [name for name in NAMES if name not in ("signed", "recall", "automata")]
"""Of the rest, one has zeros that come from cancelling, and two have no probabilities to move."""


def language_of(name):
    return lt.Language(OTHERS[name]() if name in OTHERS else draw(name)[0].tasks())


def moved(tree):
    """Every float, moved up by as much as 1, which leaves an urn its balls."""
    rng = np.random.default_rng(0)

    def move(leaf):
        if not eqx.is_inexact_array(leaf):
            return leaf
        return jax.device_put(np.asarray(leaf) + rng.random(leaf.shape).astype(leaf.dtype))

    return jax.tree.map(move, tree)


@jax.numpy_dtype_promotion("standard")  # Optax needs it.
def test_adam_on_a_languages_own_arrays_raises_a_true_likelihood(float32):
    tokens, optimizer = np.array([[0, 0, 0, 1], [1, 1, 0, 1]]), optax.adam(0.1)

    @jax.jit
    def step(language, state):
        gradient = jax.grad(lambda language: -language.log_prob(tokens).mean())(language)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(language, updates), state

    language, state = coins(), optimizer.init(coins())
    for _ in range(20):
        language, state = step(language, state)
    log_probs = np.asarray(language.log_prob(oracles.all_sequences(2, 4)))
    assert_close(np.exp(log_probs).sum(), 1, np.float32)
    assert_close(np.sum(np.asarray(language.prior)), 1, np.float32)
    assert log_probs[[0b0001, 0b1101]].mean() > np.log(0.5 * (0.9**3 * 0.1 + 0.1**3 * 0.9)) + 0.4


@everyday("name", NAMES, "every")
def test_every_operation_follows_one_law(name):
    lt.testing.check_tasks(moved(language_of(name).tasks))


@everyday("name", WITH_LOGS, "trigram", "edge-hmm")
def test_the_law_keeps_its_zeros_and_is_saved(name, tmp_path):
    before = language_of(name)
    after, texts = moved(before), np.array(oracles.all_sequences(before.vocab_size, 4))
    old, new = (np.asarray(x.task_log_likelihoods(texts)) for x in (before, after))
    assert_close(np.exp(new).sum(axis=0), np.ones(before.num_tasks))
    np.testing.assert_array_equal(np.isneginf(new), np.isneginf(old))
    assert np.abs(np.exp(new) - np.exp(old)).max() > 1e-3
    if name not in HOLD_CODE:
        lt.save(after, tmp_path / "file")
        loaded = lt.load(tmp_path / "file")
        assert_close(loaded.task_log_likelihoods(texts), new)
        assert_close(loaded.prior, after.prior)


@everyday("name", [*WITH_LOGS, "signed"], "unigram")
def test_the_gradient_is_that_of_the_normalised_law(name):
    language = moved(language_of(name))
    texts = np.array(oracles.all_sequences(language.vocab_size, 3))

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def mean(language, weights):
        return jnp.sum(weights * jnp.exp(language.log_prob(texts)))

    total, flat = mean(language, np.ones(len(texts)))
    assert_close(total, 1)
    same(flat, jax.tree.map(np.zeros_like, flat))
    _, sloped = mean(language, np.random.default_rng(0).random(len(texts)))
    chex.assert_tree_all_finite(sloped)
    assert max(np.abs(x).max() for x in jax.tree.leaves(sloped.tasks)) > 1e-4


def test_the_tables_that_a_family_shows_are_those_that_it_reads():
    hmm, edges, ngram, table, layout, switching, changes, tree = (
        moved(draw(name)[0].tasks())
        for name in (
            *("small-hmm", "edge-hmm", "trigram", "table"),
            *("rate-carry", "switching", "change-point", "context-tree"),
        )
    )
    for shown, logs, axes, part in [
        (hmm.initial, hmm.log_initial, -1, ...),
        (hmm.transitions, hmm.log_transitions, -1, ...),
        (hmm.emissions, hmm.log_emissions, -1, ...),
        (edges.edges, edges.log_edges, (1, 3), ...),
        (ngram.transitions.reshape(3, 9, 3), ngram.log_rows, -1, np.s_[:, 4:]),
        (table.tables[1], table.log_rows[:, 1:4], -1, ...),
        (layout.rate, layout.log_rate, -1, 1),
        (layout.carry, layout.log_carry, -1, 1),
        (switching.rate, switching.log_rate, -1, np.s_[..., 1]),
        (changes.hazards, changes.log_hazards, -1, np.s_[..., 1]),
        (tree.split, tree.log_split, -1, np.s_[..., 1]),
    ]:
        assert_close(shown, special.softmax(np.asarray(logs), axes)[part])


def test_an_alpha_far_out_of_range_still_gives_a_law(float32):
    tree = lt.ContextTreeTasks(2, 0, max_length=2, alpha=[1, 1])
    for tasks in lt.DirichletTasks(2, 0, [1, 1]), tree:
        wild = eqx.tree_at(lambda x: x.log_alpha, tasks, np.float32([-200, 200]))
        rows = lt.Language(wild).task_log_likelihoods(oracles.all_sequences(2, 2))
        assert_close(np.exp(rows).T, [[0.5, 0, 0, 0.5], [0.25] * 4], np.float32)


def test_a_law_keeps_every_bit_and_is_not_copied(dtype):
    from lmtheory._arguments.parameters import as_laws, lawful

    for name in "trigram", "sparse-hmm", "edge-hmm", "table":
        tasks = jax.tree.map(lambda x: jax.device_put(np.array(x)), draw(name)[0].tasks())
        pairs = zip(jax.tree.leaves(lawful(tasks)), jax.tree.leaves(tasks), strict=True)
        assert all(ours is theirs for ours, theirs in pairs)
    wide = np.log(np.random.default_rng(0).dirichlet(np.ones(50_000), 4)).astype(dtype)
    np.testing.assert_array_equal(jax.jit(as_laws)(wide), wide)


def test_an_array_that_is_written_to_is_read_again():
    logs = np.zeros((1, 1, 2))
    tasks = eqx.tree_at(lambda x: x.log_rows, lt.NGramTasks([[0.5, 0.5]]), logs)
    assert_close(tasks.transitions, [[0.5, 0.5]])
    logs[0, 0, 0] = np.log(3)
    assert_close(tasks.transitions, [[0.75, 0.25]])


def test_zeros_that_weight_decay_has_spoilt_are_refused():
    language = lt.Language(lt.NGramTasks([[1.0, 0.0]]))
    decayed = jax.tree.map(lambda x: x - 0.01 * x, language)
    with pytest.raises(ValueError, match="weight decay"):
        decayed.log_prob([0])


def weight(table, path):
    return table[path[0], path[1]]


PRIORS = {
    "product": lambda: lt.paths.Product([[0.3, 0.7], [1, 0]]),
    "markov": lambda: lt.paths.Markov([0.3, 0.7], [[0.5, 0.5], [0, 1]], 2),
    "codebook": lambda: lt.paths.Codebook([[0, 1], [1, 1]], [0.2, 0.8]),
    "stationary": lambda: lt.paths.Stationary([0.2, 0.8], 2),
    "mixture": lambda: lt.paths.Mixture(PRIORS["stationary"](), PRIORS["product"](), 0.3),
    "enumerated": lambda: lt.paths.Enumerated(
        jax.tree_util.Partial(weight, jnp.array([[0, 1], [-np.inf, 2]])), 2, 2
    ),
}


@everyday("name", PRIORS, "markov")
def test_a_path_prior_stays_a_law(name, tmp_path):
    before, table = PRIORS[name](), np.log([[0.1, 0.5], [0.9, 0.3]])
    prior = moved(before)
    probs = np.exp(prior.log_prob(PATHS))
    assert_close(probs.sum(), 1)
    np.testing.assert_array_equal(probs == 0, np.isneginf(before.log_prob(PATHS)))
    joint = probs * np.exp(table[[0, 1], PATHS].sum(axis=1))
    posterior = prior.posterior(table)
    assert_close(posterior.log_evidence, np.log(joint.sum()))
    assert_close(np.exp(posterior.log_prob(PATHS)), joint / joint.sum())
    total = eqx.filter_value_and_grad(lambda x: jnp.exp(x.log_prob(PATHS)).sum())
    value, gradient = eqx.filter_jit(total)(prior)
    same((value, gradient), (1.0, jax.tree.map(np.zeros_like, gradient)))
    if name != "enumerated":
        lt.save(prior, tmp_path / "file")
        assert_close(np.exp(lt.load(tmp_path / "file").log_prob(PATHS)), probs)


def test_an_enumerated_prior_is_summed_once_for_each_log_weight(monkeypatch):
    prior, passes, log_total = PRIORS["enumerated"](), [], Enumeration.log_total
    monkeypatch.setattr(Enumeration, "log_total", lambda *x: passes.append(1) or log_total(*x))
    other = eqx.tree_at(lambda x: x.log_weight, prior, moved(prior.log_weight))
    for each, expected in (prior, 0), (prior, 0), (other, 1), (other, 1):
        assert_close(np.exp(each.log_prob(PATHS)).sum(), 1)
        assert len(passes) == expected


QUERIES = {
    "default": {},
    "tied": {"query_step": 1, "query_probs": [[0.9, 0.1], [0.4, 0.6]]},
    "by-path": {"query_step": "all", "query_probs": np.full((2, 2, 2), 0.5)},
}


@everyday("queries", QUERIES, "default")
def test_the_step_tables_of_a_world_add_up_to_a_law(queries, tmp_path):
    trained = moved(world(**QUERIES[queries]))
    prompts = [lt.Prompt([x[:3]], x[3]) for x in oracles.all_sequences(2, 4)]
    logs = [trained.posterior(prompt).log_evidence for prompt in prompts]
    assert_close(np.exp(logs).sum(), 1)
    lt.save(trained, tmp_path / "file")
    assert_close(lt.load(tmp_path / "file").posterior(prompts[5]).log_evidence, logs[5])
