"""Smoothed beliefs, the most likely states and sampled states, against a list of all paths."""

import collections
import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import lmtheory as lt

from . import families, oracles
from .families import TASKS, VOCAB, Forwarded, Rewritten, assert_close, everyday, laws, log, same

KEY = jax.random.key(0)


def rows_of(law, task, text):
    """q(a state for each row of `beliefs`, text | task), for every such sequence of states."""
    found, evidence = collections.Counter(), oracles.likelihood(law, task, text)
    if isinstance(law, oracles.Changing):
        paths = law.paths(task, text) if text else {p: w for p, w, _ in law.ahead(task, ())}
        paths = [([which for which, _ in path], w) for path, w in paths.items()]
    else:
        paths = list(law.paths(task, text).items())
    for path, weight in paths if evidence else []:
        emits = getattr(law, "state_emits", True)
        found[(path[0], *path[: len(text)]) if emits else tuple(path)] += weight
    return found


def in_examples(law, every=None, rate=None):
    """The same around delimiters, each of which starts a text of its own."""

    def rows(task, text):
        examples = [tuple(x) for x in np.split(text, np.flatnonzero(np.equal(text, VOCAB)))]
        examples = [tuple(int(t) for t in x if t != VOCAB) for x in examples]
        sizes = [len(x) for x in examples]
        factor = float(set(sizes[:-1]) <= {every} and sizes[-1] <= (every or 0))
        if rate:
            factor = rate ** (len(sizes) - 1) * (1 - rate) ** sum(sizes)
        found = collections.Counter()
        for parts in itertools.product(*(rows_of(law, task, x).items() for x in examples)):
            found[sum((x for x, _ in parts), ())] += factor * np.prod([w for _, w in parts])
        return found

    return rows


def make(name, seed=0):
    rng = np.random.default_rng(seed)
    kind, _, layout = name.partition(" ")
    if kind == "union":
        hmm, counts = families.hmm(rng, 2, 0.2), families.dirichlet(rng, (1,))
        tasks = lt.UnionTasks(counts.tasks(), hmm.tasks().subfamily(np.arange(2)))
        return (
            lt.Language(tasks),
            lambda task, text: (
                rows_of(hmm.law(), task - 1, text)
                if task
                else {(0,) * (len(text) + 1): oracles.likelihood(counts.law(), 0, text)}
            ),
        )
    case = families.FAMILIES[kind](rng, 0.2)
    options = {"every": {"every": 2}, "rate": {"rate": 0.3}}.get(layout)
    if options:
        return lt.Language(lt.Delimited(case.tasks(), **options)), in_examples(
            case.law(), **options
        )
    return lt.Language(case.tasks()), lambda task, text: rows_of(case.law(), task, text)


CASES = [
    *("small-hmm", "edge-hmm", "switching", "change-point", "union"),
    *("small-hmm rate", "edge-hmm every", "switching rate", "change-point every"),
]


def joint_states(rows, text):
    """q(task, a state for each token, text). A delimiter has none."""
    found = collections.Counter()
    for task in range(TASKS):
        for states, weight in rows(task, text).items():
            shown = (-1 if token == VOCAB else x for token, x in zip(text, states[1:], strict=True))
            found[task, *shown] += weight / TASKS
    return found


def check(name, seed, dtype=np.float64):
    language, rows = make(name, seed)
    tokens = np.array(language.sample(jax.random.key(seed), 8, 5).tokens)
    tokens[-2:] = np.random.default_rng(seed).integers(language.vocab_size, size=(2, 5))
    for row, length in enumerate((0, 1, 3)):
        tokens[row, length:] = lt.PAD
    smoothed = np.asarray(language.smoothed_beliefs(tokens, throw=False))
    best = jax.device_get(language.most_likely_states(tokens, throw=False))
    for i, text in enumerate(tuple(x[x >= 0].tolist()) for x in tokens):
        expected = np.zeros(smoothed.shape[1:])
        for task in range(TASKS):
            for states, weight in rows(task, text).items():
                expected[np.arange(6), task, np.array(states)[np.minimum(range(6), len(text))]] += (
                    weight
                )
        assert_close(smoothed[i], expected / (expected[0].sum() or np.nan), dtype)
        joint = joint_states(rows, text)
        top = max(joint.values(), default=0)
        assert_close(best.log_prob[i], log(top), dtype)
        assert_close(joint[best.task[i], *best.states[i, : len(text)]], top)
        assert (best.states[i, len(text) :] == -1).all()
        assert (best.task[i] == -1) == (top == 0)


@everyday("name", CASES, "small-hmm", "change-point", "switching rate")
def test_looking_back_equals_enumeration(name):
    for seed in range(4):
        check(name, seed)


@pytest.mark.usefixtures("float32")
@everyday("name", ["small-hmm", "change-point"])
def test_looking_back_in_float32(name):
    check(name, 0, np.float32)


@everyday("name", CASES, "small-hmm")
def test_sampled_states_follow_their_joint_law(name):
    language, rows = make(name)
    drawn = jax.device_get(language.sample_states(KEY, 20_000, 3))
    same(tuple(language.sample(KEY, 20_000, 3)), drawn[:2])
    seen = collections.Counter(map(tuple, np.c_[drawn].tolist()))
    texts = oracles.all_sequences(language.vocab_size, 3)
    law = {(*x, *key): 20_000 * p for x in texts for key, p in joint_states(rows, x).items() if p}
    assert set(seen) <= set(law)
    common = [key for key in law if law[key] >= 5]
    pooled = [[x[key] for key in common] for x in (seen, law)]
    assert stats.chisquare(*([x[0] + 20_000 - sum(x), *x[1:]] for x in pooled)).pvalue > 1e-4


@pytest.mark.slow
def test_tiles_wrappers_traces_and_gradients_change_nothing():
    case = families.hmm(np.random.default_rng(0), 2, 0.2)
    language = lt.Language(case.tasks())
    tokens = language.sample(KEY, 3, 6).tokens

    def both(language, tokens):
        return language.smoothed_beliefs(tokens), language.most_likely_states(tokens)

    expected, made = both(language, tokens), lt.GeneratedTasks(case.tasks().subfamily, TASKS)
    same(both(lt.Language(Forwarded(made)).with_execution(memory_budget=1), tokens), expected)
    same(jax.jit(jax.vmap(both, (None, 0)))(language, tokens), expected)
    same(lt.Language(made).sample_states(KEY, 3, 6), language.sample_states(KEY, 3, 6))

    def belief(rate):
        tasks = lt.SwitchingTasks(case.tasks(), rate)
        return lt.Language(tasks).smoothed_beliefs(tokens)[0, 2, 0].max()

    belief = jax.jit(belief)
    assert jax.grad(belief)(0.3) == pytest.approx((belief(0.300001) - belief(0.299999)) / 2e-6)
    with pytest.raises(TypeError, match="Rewritten changes the law of the tokens"):
        lt.Language(Rewritten(case.tasks())).smoothed_beliefs(tokens)


def test_a_state_that_underflows_and_comes_back_is_not_lost():
    emissions = [[[0.999, 0.001, 0.0], [0.001, 0.998, 0.001]]]
    language = lt.Language(lt.HMMTasks([[0.5, 0.5]], np.eye(2)[None], emissions))
    tokens = [0] * 120 + [2]
    assert_close(language.smoothed_beliefs(tokens)[:, 0], np.tile([0.0, 1.0], (122, 1)))
    with pytest.raises(lt.ImpossibleEvidence, match="position 1"):
        lt.zoo.golden_mean().most_likely_states([1, 1])
    for method in ("smoothed_beliefs", "most_likely_states"):
        with pytest.raises(TypeError, match="no hidden states"):
            getattr(families.coins(), method)([0])
    with pytest.raises(TypeError, match="no hidden states"):
        families.coins().sample_states(KEY, 1, 1)


@pytest.mark.slow
def test_many_states_agree_with_a_textbook_recursion():
    rng = np.random.default_rng(0)
    initial, moves, emissions = (laws(rng, *x, zeros=0) for x in ((1, 50), (1, 50, 50), (1, 50, 4)))
    tokens = rng.integers(4, size=40)
    best = np.log(initial[0] * emissions[0, :, tokens[0]])
    for token in tokens[1:]:
        best = np.max(best[:, None] + np.log(moves[0]), axis=0) + np.log(emissions[0, :, token])
    found = lt.Language(lt.HMMTasks(initial, moves, emissions)).most_likely_states(tokens)
    assert_close(found.log_prob, best.max())
