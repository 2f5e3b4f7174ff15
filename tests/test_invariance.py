"""What must not matter: names, the family a law is written in, cuts, batches, budget, precision.

The tables have zeros, and entries down to 1e-300.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import lmtheory as lt

from .families import assert_close, everyday, laws, log

TASKS, VOCAB, TIME = 5, 3, 6
SEEDS = st.integers(0, 2**32 - 1)
SPREADS = st.sampled_from([0, 10, 60, 300])


def wide(rng, spread, *shape, zeros=0.15):
    """Laws whose entries range over `spread` powers of ten."""
    weights = laws(rng, *shape, zeros=zeros) * 10 ** -rng.uniform(0, spread, shape)
    return weights / weights.sum(axis=-1, keepdims=True)


def pick(family, indices):
    return jax.tree.map(lambda table: table[indices], family)


def as_table(initial, moves):
    def level(n):
        shape = (len(moves), *[VOCAB] * (n + 1))
        return moves.reshape(len(moves), *[1] * (n - 1), VOCAB, VOCAB) + np.zeros(shape)

    return lt.TableTasks([initial, *map(level, range(1, TIME + 1))])


def as_edges(initial, moves):
    """The state is the last token, and one more state starts the text."""
    rows = (jnp if isinstance(moves, jax.Array) else np).concatenate([moves, initial[:, None]], 1)
    edges = rows.swapaxes(1, 2)[..., None] * np.eye(VOCAB, VOCAB + 1)[None, :, None]
    return lt.EdgeHMMTasks(np.tile(np.eye(VOCAB + 1)[-1], (len(moves), 1)), edges)


def generated(family):
    return lt.GeneratedTasks(jax.tree_util.Partial(pick, family), family.num_tasks)


WRITINGS = {
    "chain": lambda initial, moves: lt.NGramTasks(moves, initial),
    "table": as_table,
    "generated": lambda initial, moves: generated(lt.NGramTasks(moves, initial)),
    "generated table": lambda initial, moves: generated(as_table(initial, moves)),
    "hmm": lambda initial, moves: lt.HMMTasks(
        initial, moves, np.tile(np.eye(VOCAB), (TASKS, 1, 1))
    ),
    "edge-hmm": as_edges,
}


def setting(seed, spread):
    """Chains, a prior, and ragged texts of any tokens, however unlikely."""
    rng = np.random.default_rng(seed)
    tables = wide(rng, spread, TASKS, VOCAB), wide(rng, spread, TASKS, VOCAB, VOCAB)
    texts = [rng.integers(VOCAB, size=size) for size in (TIME, 0, *rng.integers(TIME, size=6))]
    return rng, tables, wide(rng, spread, TASKS), texts


def by_hand(tables, prior, text):
    """log q(task, text)."""
    initial, moves = map(log, tables)
    first = initial[:, text[0]] if len(text) else 0
    return log(prior) + first + moves[:, text[:-1], text[1:]].sum(axis=1)


def assert_same_logs(found, expected, evidence, dtype):
    """A difference of logs has the rounding of the logs themselves, which are of this size."""
    eps = 1e-12 if dtype is np.float64 else 1e-5
    np.testing.assert_allclose(
        found, expected, rtol=eps, atol=eps + 4 * np.finfo(dtype).eps * evidence
    )


def assert_reads(language, tables, prior, texts, dtype):
    joints = np.array([by_hand(tables, prior, text) for text in texts])
    assert_close(language.log_prob(texts), logsumexp(joints, axis=1), dtype)
    posteriors = language.posterior(texts, throw=False).log_probs
    rows = language.next_log_probs(texts, throw=False)[:, -1]
    for text, joint, posterior, row in zip(texts, joints, posteriors, rows, strict=True):
        evidence = logsumexp(joint)
        if np.isneginf(evidence):
            assert np.isnan([*posterior, *row]).all()
            continue
        longer = [logsumexp(by_hand(tables, prior, np.append(text, v))) for v in range(VOCAB)]
        assert_same_logs(posterior, joint - evidence, -evidence, dtype)
        assert_same_logs(row, np.array(longer) - evidence, -evidence, dtype)


@everyday("writing", WRITINGS, "chain", "generated table")
@given(seed=SEEDS, spread=SPREADS)
def test_one_law_in_any_family_and_precision_under_any_names(writing, dtype, seed, spread):
    rng, (initial, moves), prior, texts = setting(seed, spread)
    assert_reads(
        lt.Language(WRITINGS[writing](initial, moves), prior), (initial, moves), prior, texts, dtype
    )
    tasks, tokens = rng.permutation(TASKS), rng.permutation(VOCAB)
    renamed = WRITINGS[writing](initial[tasks][:, tokens], moves[tasks][:, tokens][..., tokens])
    found = lt.Language(renamed).task_log_likelihoods([np.argsort(tokens)[x] for x in texts])
    assert_close(found, [by_hand((initial, moves), np.ones(TASKS), x)[tasks] for x in texts], dtype)


@everyday("writing", WRITINGS, "generated")
@given(seed=SEEDS, spread=SPREADS)
def test_the_smallest_budget(writing, dtype, seed, spread):
    _, tables, prior, texts = setting(seed, spread)
    language = lt.Language(WRITINGS[writing](*tables), prior).with_execution(memory_budget=1)
    assert_reads(language, tables, prior, texts, dtype)


@everyday("writing", WRITINGS, "table")
@given(seed=SEEDS, spread=SPREADS, cuts=st.lists(st.integers(0, TIME), max_size=3))
def test_cutting_a_text_padding_it_and_reading_it_alone(writing, dtype, seed, spread, cuts):
    _, tables, prior, texts = setting(seed, spread)
    language = lt.Language(WRITINGS[writing](*tables), prior)
    joints = np.array([by_hand(tables, prior, text) for text in texts])
    first, *pieces = zip(*(np.split(text, sorted(cuts)) for text in texts), strict=True)
    stream = language.condition(first, throw=False)
    for piece in pieces:
        stream = stream.extend(piece, throw=False)
    padded = np.pad(language.encode(texts), ((0, 0), (0, 20)), constant_values=lt.PAD)
    alone = [language.posterior(text, throw=False).log_evidence for text in texts]
    along = language.posterior_trajectory(padded, throw=False).log_evidence[:, -1]
    for found in (stream.posterior.log_evidence, alone, along):
        assert_close(found, logsumexp(joints, axis=1), dtype)


@everyday("writing", WRITINGS, "generated")
@pytest.mark.parametrize(
    "method", ["log_prob", pytest.param("next_log_probs", marks=pytest.mark.slow)]
)
def test_second_derivatives_in_any_family(writing, method, dtype):
    rng, text = np.random.default_rng(0), np.array([0, 2, 2, 1])
    logits, direction = rng.normal(size=(2, TASKS, VOCAB, VOCAB)).astype(dtype)
    logits[:, 2, 2] -= 50
    initial = np.full((TASKS, VOCAB), 1 / VOCAB)

    def ours(logits):
        language = lt.Language(WRITINGS[writing](initial.astype(dtype), jax.nn.softmax(logits)))
        if method == "log_prob":
            return language.log_prob(text)
        return language.next_log_probs(text)[np.arange(len(text)), text].sum()

    def plain(logits):
        return jax.nn.logsumexp(jax.nn.log_softmax(logits)[:, text[:-1], text[1:]].sum(axis=1))

    found, expected = (
        jax.jit(lambda x, f=f: jax.jvp(jax.grad(f), (x,), (direction,)))(logits)
        for f in (ours, plain)
    )
    assert_close(found, expected, dtype)


@pytest.mark.heavy
@everyday("writing", ["table", "generated", "hmm"])
def test_a_million_tokens(writing, dtype):
    rng = np.random.default_rng(0)
    tables = [
        law * (1 + 1e-3 * rng.normal(size=(TASKS, *law.shape)))
        for law in (laws(rng, VOCAB, zeros=0), laws(rng, VOCAB, VOCAB, zeros=0))
    ]
    initial, moves = (table / table.sum(axis=-1, keepdims=True) for table in tables)
    language = lt.Language(lt.Delimited(WRITINGS[writing](initial, moves), every=4))
    text = np.asarray(language.sample(jax.random.key(0), 1, 10**6).tokens[0])
    examples = text.reshape(-1, 5)
    joint = np.log(initial)[:, examples[:, 0]].sum(axis=1)
    joint += np.log(moves)[:, examples[:, :3], examples[:, 1:4]].sum(axis=(1, 2))
    drifts = dtype is np.float32 and writing == "generated"  # The others keep float64's digits.
    with pytest.warns(RuntimeWarning) if drifts else warnings.catch_warnings(action="error"):
        pieces = functools.reduce(lambda s, x: s.extend(x), np.split(text, 4), language.condition())
        found = [language.posterior(text).probs, pieces.posterior.probs]
    exact = np.exp(joint - logsumexp(joint))
    assert np.sort(exact)[-2] > 0.05
    np.testing.assert_allclose(found, [exact] * 2, atol=0.02 if drifts else 1e-6)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("kind", [lt.TableTasks, lambda x: generated(lt.TableTasks(x))])
def test_fifty_thousand_outcomes(kind, dtype):
    rng, size = np.random.default_rng(0), 50_000
    table = wide(rng, 300, 2, size) * 0.999
    table[:, :10_000] += 1e-7  # Each is lost in a float32 sum near 1.
    language = lt.Language(kind([table[:, ::-1]]))
    assert_close(language.next_log_probs([])[0], log(table.mean(axis=0))[::-1], dtype)
    assert_close(language.log_prob(np.arange(size)[:, None]), log(table.mean(axis=0))[::-1], dtype)


def source_of(seed, spread, order=2):
    rng = np.random.default_rng(seed)
    table = wide(rng, spread, *[VOCAB] * (order + 1), zeros=0)
    return rng, table, lt.markov.Source(table)


def answer(call):
    """A chain may be beyond float64, but then it must say so."""
    try:
        return call()
    except lt.markov.NotConverged:
        return None


@given(seed=SEEDS, spread=st.sampled_from([0, 3, 12, 60]))
def test_a_source_under_other_names_and_with_a_longer_context(seed, spread):
    rng, table, source = source_of(seed, spread)
    tokens = rng.permutation(VOCAB)
    renamed = lt.markov.Source(table[np.ix_(tokens, tokens, tokens)])
    longer = lt.markov.Source(np.broadcast_to(table, (VOCAB, *table.shape)))
    law, guess = source.window_law(3), laws(rng, VOCAB, VOCAB)
    np.testing.assert_allclose(renamed.window_law(3), law[np.ix_(*[tokens] * 3)], rtol=1e-11)
    np.testing.assert_allclose(longer.window_law(3), law, rtol=1e-11)
    assert_close(
        lt.markov.risk(renamed, guess[np.ix_(tokens, tokens)]), lt.markov.risk(source, guess)
    )
    assert_close(lt.markov.risk(longer, guess), lt.markov.risk(source, guess))
    times = [0, 1, 5, 1000]
    assert_close(renamed.mixing_curve(1, times), source.mixing_curve(1, times))
    assert_close(longer.mixing_curve(1, times), source.mixing_curve(1, times))
    gaps = [gap for x in (source, renamed, longer) if (gap := answer(x.spectral_gap)) is not None]
    assert len(gaps) == 3 or spread > 3
    assert gaps == pytest.approx(gaps[:1] * len(gaps), rel=1e-3 if spread > 3 else 1e-9, abs=0)


@given(seed=SEEDS, spread=st.sampled_from([0, 12, 100]))
def test_a_source_and_its_language_are_one_law(dtype, seed, spread):
    _, _, source = source_of(seed, spread)
    windows, language = list(np.ndindex((VOCAB,) * 3)), source.as_language()
    law = source.window_law(3).ravel()
    kept = law > 1e-300
    assert_close(language.log_prob(windows)[kept], np.log(law[kept]), dtype)
    again = lt.markov.Source.from_predictor(language, 2)
    assert_close(again.transitions, source.transitions, dtype)


@given(seed=SEEDS)
def test_the_risk_of_a_text_is_that_of_its_pieces_alone_or_in_a_batch(seed):
    rng = np.random.default_rng(seed)
    texts, guess = rng.integers(VOCAB, size=(4, 62)), laws(rng, VOCAB, VOCAB, VOCAB)
    windows = lt.markov.windows(texts, 2)
    together = lt.markov.empirical_risk(windows, guess)
    assert_close([lt.markov.empirical_risk(x, guess) for x in windows], together)
    pieces = lt.markov.empirical_risk(windows.reshape(4, 3, 20, 3), guess)
    assert_close(pieces.mean(axis=1), together)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_risk_of_twenty_million_windows_under_jit(float32):
    """More than float32 can count one by one."""
    text = (np.arange(2 * 10**7) % 1000 == 0).astype(np.int32)
    risk = jax.jit(
        lambda x: lt.markov.empirical_risk(lt.markov.windows(x, 0), np.array([0.25, 0.75]))
    )
    assert_close(risk(text), 0.999 * 2 * 0.75**2 + 0.001 * 2 * 0.25**2, np.float32)
