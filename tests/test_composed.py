"""What the contract suite does not reach of the composed families, and the merged beliefs."""

import json

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats

import lmtheory as lt

from . import families, oracles
from .families import assert_close, coins, draw, everyday, log

KEY = jax.random.key(0)
slow = pytest.mark.slow


def test_a_high_order_needs_no_table_of_contexts():
    tokens = np.tile(np.random.default_rng(0).integers(50, size=7), 3)
    law, tasks = oracles.dirichlet([5], [0.1], 50), lt.DirichletTasks(50, 5, 0.1)
    expected = log([law(0, tuple(tokens[:t])) for t in range(22)])
    assert_close(lt.Language(tasks).next_log_probs(tokens), expected)
    assert_close(lt.DirichletPredictor(50, 5, 0.1).next_log_probs(tokens), expected)
    assert lt.Language(tasks).sample(KEY, 2, 20).tokens.min() >= 0
    with pytest.raises(ValueError, match="Pass max_length="):
        lt.Language(tasks).condition(tokens)
    bounded = lt.Language(lt.DirichletTasks(50, 5, 0.1, max_length=30))
    assert_close(bounded.condition(tokens[:9]).extend(tokens[9:]).log_probs, expected[-1])


@slow
def test_families_nest_and_train_and_save(tmp_path):
    rng = np.random.default_rng(1)
    tree, both = families.context_tree(rng, 0), families.union(rng, 0.2)
    hazards, prior = np.full((1, 11), 0.3), np.full(3, 1 / 3)
    tasks = lt.UnionTasks(
        lt.SwitchingTasks(lt.ChangePointTasks(both.tasks(), hazards), 0.2),
        lt.ChangePointTasks(tree.tasks(), hazards),
    )
    law = oracles.union(
        (oracles.switching(oracles.change_points(both.law(), hazards, prior), [0.2], [1.0]), 1),
        (oracles.change_points(tree.law(), hazards, prior), 1),
    )
    language = lt.Language(tasks)
    tokens = np.asarray(language.sample(KEY, 1, 4).tokens[0])
    expected = [oracles.prediction(law, [0.5, 0.5], tokens[:t]) for t in range(5)]
    assert_close(language.next_log_probs(tokens), log(expected))
    lt.save(language, tmp_path / "file")
    assert eqx.tree_equal(lt.load(tmp_path / "file"), language)
    language = lt.Language(lt.UnionTasks(lt.SwitchingTasks(tree.tasks(), 0.2), both.tasks()))
    model = lt.nn.Transformer(3, 12, width=16, depth=1, heads=2, key=KEY)
    run = lt.nn.train(model, language, steps=60, key=KEY, targets="exact", progress=False)
    assert run.history["kl"][-1] < run.history["kl"][0] / 2


@everyday("kind", ["switching", "change-point"], "switching")
def test_a_task_that_underflows_comes_back(kind):
    inner = lt.NGramTasks([[0.999, 0.001], [0.001, 0.999]], order=0)
    never = (
        lt.SwitchingTasks(inner, 0)
        if kind == "switching"
        else lt.ChangePointTasks(inner, [0] * 255)
    )
    tokens = [0] * 120 + [1] * 125
    assert_close(
        lt.Language(never).next_log_probs(tokens), lt.Language(inner).next_log_probs(tokens)
    )


@slow
def test_counts_do_not_wrap_and_weights_are_not_clipped():
    bits = lt.DirichletTasks(2, 0, 0.5)
    language = lt.Language(lt.ChangePointTasks(bits, 0.5 / np.arange(1, 300)))
    assert np.exp(language.next_log_probs([1] * 256)[-1, 0]) == pytest.approx(0.0039, abs=1e-4)
    text = (0, 1) * 40 + (0, 0, 1, 1) * 20
    expected = oracles.likelihood(oracles.context_tree(2, 3, [0.5], [0.5]), 0, text)
    assert_close(
        lt.Language(lt.ContextTreeTasks(2, 3, max_length=160)).log_prob(text), log(expected)
    )


def test_a_union_ends_where_its_first_family_does():
    table = draw("table", zeros=0)[0].tasks()
    language = lt.Language(lt.UnionTasks(table, lt.DirichletTasks(3, 0, 1.0)))
    assert np.isneginf(language.task_log_likelihoods([0] * 5)).all()
    assert np.isneginf(language.next_log_probs([0] * 4)[-1]).all()


TREE = lt.ContextTreeTasks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lt.UnionTasks(coins().tasks, lt.DirichletTasks(3, 0, 1)), r"\[2, 3\] tokens"),
        (lambda: lt.UnionTasks(), "at least one"),
        (lambda: lt.UnionTasks(coins()), "is a Language"),
        (lambda: lt.DirichletTasks(2, [0, 1], [1, 2, 3]), "one for each task"),
        (lambda: lt.DirichletTasks(2, 1, [1, 0]), "above 0"),
        (lambda: lt.DirichletTasks(2, 1.5, 1), "whole number"),
        (lambda: TREE(50_000, 24, max_length=4096), "Lower max_length"),
        (lambda: TREE(2, 2, max_length=4, split=2), "between 0 and 1"),
        (lambda: lt.Language(TREE(2, 2, max_length=4)).log_prob([0] * 5), "Raise max_length"),
        (lambda: lt.SwitchingTasks(coins().tasks, np.nan), "between 0 and 1"),
        (lambda: lt.SwitchingTasks(coins().tasks, 0.1, [1]), "prior must have shape"),
        (lambda: lt.ChangePointTasks(coins().tasks, 0.1), r"\[h\] \* \(n - 1\)"),
        (lambda: lt.ChangePointTasks(TREE(2, 2, max_length=4), [0.1] * 9), r"hazards\[3\] to 1"),
        (
            lambda: lt.Language(lt.ChangePointTasks(coins().tasks, [0.1])).beliefs([0] * 3),
            "more haz",
        ),
        (lambda: lt.belief_tree(coins(), 3), "no hidden states"),
        (lambda: lt.zoo.markov_pool(start="even"), "'stationary'"),
        (lambda: lt.zoo.ginc(concepts=10**9), "fewer concepts"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


COINS = {"family": "ngram", "order": 0, "tasks": {"h": {"transitions": [0.9, 0.1], "prior": 0.25}}}
COINS["tasks"]["t"] = {"transitions": [0.1, 0.9], "prior": 0.75}
COMPOSED = {
    "family": "union",
    "vocabulary": ["H", "T"],
    "parts": [
        {"family": "dirichlet", "tasks": {"new": {"order": 1, "alpha": "1/2"}}},
        {"family": "context-tree", "depth": 2, "max_length": 9, "tasks": {"tree": {"split": 0.25}}},
        {"family": "switching", "inner": COINS, "tasks": {"slow": {"rate": 0.1}}},
        {
            "family": "change-point",
            "inner": COINS,
            "max_length": 9,
            "tasks": {"cut": {"hazards": 0.2}},
        },
    ],
}


def test_composed_languages_can_be_written_by_hand(tmp_path):
    path, inner = tmp_path / "language.json", (coins().tasks,)
    path.write_text(json.dumps(COMPOSED))
    tasks = lt.UnionTasks(
        lt.DirichletTasks(2, 1, 0.5),
        TREE(2, 2, max_length=9, split=0.25),
        lt.SwitchingTasks(*inner, 0.1, [0.25, 0.75]),
        lt.ChangePointTasks(*inner, [0.2] * 8, [0.25, 0.75]),
    )
    names = ["new", "tree", "slow", "cut"]
    assert eqx.tree_equal(
        lt.load(path), lt.Language(tasks, vocabulary=["H", "T"], task_names=names)
    )
    for old, new, message in [
        ('"rate"', '"rates"', r"In parts\[2\]: Unknown key 'rates'"),
        ('"slow"', '"new"', "'new' 2 times"),
        ('"hazards": 0.2', '"hazards": [0.2]', "one number beside a max_length"),
    ]:
        path.write_text(json.dumps(COMPOSED).replace(old, new))
        with pytest.raises(ValueError, match=message):
            lt.load(path)


@everyday("name", ["small-hmm", "trigram", "dirichlet", "change-point", "rate"], "small-hmm")
def test_the_loss_and_the_tree_equal_enumeration(name):
    case, prior = draw(name)
    language, law = lt.Language(case.tasks(), prior), case.law()
    texts = [oracles.all_sequences(language.vocab_size, n) for n in range(5)]
    probs = [np.array([oracles.joint(law, prior, x).sum() for x in level]) for level in texts]
    assert_close(lt.bayes_loss(language, 4), np.diff([stats.entropy(x) for x in probs]))
    if name == "small-hmm":
        tree, live = lt.belief_tree(language, 4), probs[4] > 0
        beliefs = np.asarray(language.beliefs(np.array(texts[4])[live]))[:, -1]
        gaps = np.abs(beliefs[:, None] - tree.beliefs[None]).max(axis=(2, 3))
        assert gaps.min(axis=1).max() < 1e-9
        assert_close(tree.probs[4], np.bincount(gaps.argmin(1), probs[4][live], len(tree.beliefs)))


def test_the_small_processes_have_their_published_figures(dtype):
    zoo, rate = lt.zoo, np.log(2) / 3
    assert len(lt.belief_tree(zoo.rrxor(), 200).beliefs) == 36
    for language, tenth, limit in [
        (zoo.rrxor(), 0.51582, 2 * rate),
        (zoo.even(), 0.47109, 2 * rate),
        (zoo.golden_mean(), 2 * rate, 2 * rate),
    ]:
        np.testing.assert_allclose(lt.bayes_loss(language, 500)[[9, -1]], [tenth, limit], atol=6e-6)
    assert lt.bayes_loss(zoo.zero_one_random(), 200)[-1] == pytest.approx(rate, abs=1e-6)
    for language in (
        zoo.rrxor(0.2, 0.7),
        zoo.zero_one_random(0.1),
        zoo.even(0.3),
        zoo.golden_mean(0.9),
    ):
        start, edges = np.exp(language.tasks.log_initial[0]), np.exp(language.tasks.log_edges[0])
        assert_close(start @ edges.sum(axis=0), start, dtype)


def test_the_loss_is_among_texts_that_go_on_and_too_many_states_are_refused(monkeypatch):
    ending = lt.Language(lt.NGramTasks([[0.25, 0.75]]), eos=0)
    assert_close(lt.bayes_loss(ending, 3), [stats.entropy([0.25, 0.75])] * 3)
    monkeypatch.setattr("lmtheory._searches.belief_states.MAX_NODES", 100)
    with pytest.raises(ValueError, match=r"within 4 tokens.*Lower the length"):
        lt.bayes_loss(lt.zoo.mess3(), 50)


@pytest.mark.parametrize(("order", "alpha"), [(1, 1.0), (2, 1.0), (1, 0.01)])
def test_a_pool_can_start_from_its_stationary_laws(order, alpha):
    pool = lt.zoo.markov_pool(2, 3, order, alpha, start="stationary", prior=[0.25, 0.75])
    start, moves = np.asarray(pool.tasks.initial), np.asarray(pool.tasks.transitions)
    np.testing.assert_allclose((start[..., None] * moves).sum(axis=1), start, rtol=1e-10)
    assert_close(moves, lt.zoo.markov_pool(2, 3, order, alpha).tasks.transitions)
    assert_close(pool.prior, [0.25, 0.75])


@slow
def test_ginc_at_other_sizes(tmp_path):
    few, many = lt.zoo.ginc(concepts=10), lt.zoo.ginc(concepts=900)
    assert_close(few.tasks.transitions[:5], lt.zoo.ginc().tasks.transitions)
    tokens = few.sample(KEY, 2, 12).tokens
    assert_close(many.task_log_likelihoods(tokens)[:, :10], few.task_log_likelihoods(tokens))
    lt.save(many, tmp_path / "file")
    assert eqx.tree_equal(lt.load(tmp_path / "file"), many)
    sizes = {"vocab_size": 700, "concepts": 2, "entities": 2, "properties": 3}
    small, prompts = lt.zoo.ginc(3, **sizes), lt.zoo.ginc_prompts(KEY, 4, 2, 3, **sizes)
    assert small.vocabulary[-1] == "aby"
    assert small.posterior(prompts.tokens()).possible.all()
