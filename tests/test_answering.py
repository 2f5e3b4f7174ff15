"""From steps to answers, first errors and coverage, against sums over all chains by hand."""

import collections
import itertools
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._evaluation import answering, task_laws
from lmtheory._evaluation.votes import majority
from lmtheory._predictors import responses

KEY = jax.random.key(1)
WAYS = [("sum", 1), ("greedy", 1), ("sample", 1), ("vote", 4), ("any", 3)]
CHAINS = np.random.default_rng(5).dirichlet(np.full(3, 0.5), (3, 3))
# After two of the three queries, this table's greedy chain misses its most likely answer.
TABLE = np.random.default_rng(2).dirichlet(np.full(4, 0.7), (4, 4))


def chains(every=4, tables=CHAINS, **options):
    return lt.Language(lt.Delimited(lt.NGramTasks(tables), every=every, **options))


def by_last_two(table):
    def next_log_probs(tokens):
        padded = np.pad(tokens, ((0, 0), (2, 0)))
        with np.errstate(divide="ignore"):
            return np.log(table)[padded[:, :-1], padded[:, 1:]]

    return SimpleNamespace(next_log_probs=next_log_probs)


MINE, UNIFORM = by_last_two(TABLE), by_last_two(np.full((4, 4, 4), 0.25))


def won(probs, answer, votes):
    """By every sequence of votes. The last outcome, if there is mass left, is silence."""
    total, weights = 0.0, [*probs, max(1 - sum(probs), 0)]
    for drawn in itertools.product(range(len(weights)), repeat=votes):
        tally = collections.Counter(x for x in drawn if x < len(probs))
        leaders = [x for x in tally if tally[x] == max(tally.values())]
        total += math.prod(weights[x] for x in drawn) * (answer in leaders) / max(len(leaders), 1)
    return total


@given(st.lists(st.integers(0, 4), min_size=2, max_size=4), st.integers(0, 2), st.integers(1, 6))
def test_the_chance_of_a_majority_is_that_of_all_ballots(weights, silent, votes):
    probs = np.array(weights) / max(sum(weights) + silent, 1)
    found = majority(np.tile(probs, (len(probs), 1)), np.arange(len(probs)), votes)
    np.testing.assert_allclose(found, [won(probs, a, votes) for a in range(len(probs))], atol=1e-12)


@pytest.mark.parametrize("votes", [50, 1024])
def test_some_answer_wins_a_large_vote_and_equal_ones_win_alike(votes):
    probs = np.array([0.26, 0.25, 0.25, 0.2, 0.04])
    wins = majority(np.tile(probs, (5, 1)), np.arange(5), votes)
    np.testing.assert_allclose([wins.sum(), wins[1]], [1, wins[2]], atol=1e-10)
    drawn = np.random.default_rng(0).multinomial(votes, probs, 100_000)
    leaders = drawn == drawn.max(axis=1, keepdims=True)
    np.testing.assert_allclose(wins, (leaders / leaders.sum(1, keepdims=True)).mean(0), atol=0.005)


def by_hand(prompts, answer_by, samples):
    """Each prompt's accuracy, and the chance that each token and all before it are right."""
    scores, survivals = [], []
    for text, task, answer in zip(
        *(np.asarray(x).tolist() for x in (prompts.tokens(), prompts.tasks, prompts.answers)),
        strict=True,
    ):
        law = {}
        for chain in itertools.product(range(4), repeat=3):
            whole = [0, 0, *text, *chain][-5:]
            rows = [TABLE[whole[i], whole[i + 1]] for i in range(3)]
            if answer_by == "greedy":
                rows = [row == row.max() for row in rows]
            law[chain] = math.prod(row[x] for row, x in zip(rows, chain, strict=True))
        probs = [sum(p for chain, p in law.items() if chain[-1] == x) for x in range(4)]
        score = {"sum": np.argmax(probs) == answer, "any": 1 - (1 - probs[answer]) ** samples}
        scores.append(
            won(probs, answer, samples)
            if answer_by == "vote"
            else score.get(answer_by, probs[answer])
        )
        best = [text[-1]]
        for _ in range(3):
            best.append(CHAINS[task, best[-1]].argmax())
        survivals.append(
            [sum(p for x, p in law.items() if x[:n] == tuple(best[1 : n + 1])) for n in (1, 2, 3)]
        )
    return np.mean(scores), np.mean(survivals, axis=0)


@pytest.mark.parametrize(("answer_by", "samples"), WAYS)
def test_listed_chains_give_exact_expectations(answer_by, samples):
    language = chains()
    prompts = lt.sample_prompts(language, KEY, 20, 1, query_length=1)
    table = lt.few_shot_curves(language, prompts, MINE, answer_by=answer_by, samples=samples)
    for shown in 0, 1:
        accuracy, so_far = by_hand(prompts.first(shown), answer_by, samples)
        found = [table[x][shown] for x in ("accuracy", "right_steps", "right_chain")]
        np.testing.assert_allclose(found, [accuracy, so_far.sum(), so_far[-1]], atol=1e-12)
    if answer_by in ("greedy", "sample"):
        steps = lt.first_errors(language, prompts, MINE, answer_by=answer_by, demonstrations=[1])
        assert steps["step"].tolist() == [1, 2, 3]
        np.testing.assert_allclose(steps["right_so_far"], so_far, atol=1e-12)
        np.testing.assert_allclose(steps["first_wrong"], -np.diff([1, *so_far]), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("predictor", "options"),
    [(None, {"every": 4}), (MINE, {"every": 4}), (None, {"rate": 0.3}), (None, {"carry": 1.0})],
    ids=["reader", "own", "by chance", "one document"],
)
def test_sampled_chains_agree_with_listed_ones(predictor, options, monkeypatch):
    language = chains(**{"every": None if "rate" in options else 4} | options)
    prompts = lt.sample_prompts(language, KEY, 3000, 2, length=4, query_length=1)

    def curves():
        settings = {"demonstrations": [2], "key": KEY, "confidence": 0.9999}
        return [
            lt.few_shot_curves(language, prompts, predictor, answer_by=x, samples=k, **settings)
            for x, k in WAYS
        ]

    exact = curves()
    monkeypatch.setattr(task_laws, "MOST_CHAINS", 2)
    sampled = curves()
    for wanted, found in zip(exact, sampled, strict=True):
        assert np.isnan([found[x] for x in ("error", "kl", "task_kl")]).all()
        for name in "accuracy", "right_steps", "right_chain":
            assert found[f"{name}_low"] <= wanted[name] <= found[f"{name}_high"], name
    np.testing.assert_allclose(sampled[1]["accuracy"], exact[1]["accuracy"], atol=1e-12)
    assert len({round(x["accuracy"][0], 3) for x in exact}) == len(WAYS)
    monkeypatch.setattr(answering, "_TOKENS_PER_CALL", 13 * 1000)
    for whole, in_parts in zip(sampled, curves(), strict=True):
        np.testing.assert_allclose(whole["accuracy"], in_parts["accuracy"], atol=1e-12)


@pytest.mark.slow
def test_a_sampled_sum_nears_the_exact_one_as_the_chains_add_up(monkeypatch):
    prompts = lt.sample_prompts(chains(), KEY, 300, 0, query_length=1)
    exact = lt.few_shot_curves(chains(), prompts, MINE)
    monkeypatch.setattr(task_laws, "MOST_CHAINS", 2)
    few, many = (lt.few_shot_curves(chains(), prompts, MINE, key=KEY, samples=k) for k in (1, 1024))
    widths = [x["accuracy_high"] - x["accuracy_low"] for x in (exact, many, few)]
    assert widths == sorted(widths)
    np.testing.assert_allclose(many["accuracy"], exact["accuracy"], atol=0.02)


@pytest.mark.parametrize("every", [4, pytest.param(12, marks=pytest.mark.slow)])
def test_a_uniform_predictor_scores_chance_however_it_answers(every):
    language = chains(every, [[[0.8, 0.1, 0.1]] * 3, [[0.7, 0.2, 0.1]] * 3])  # The answer is 0.
    prompts = lt.sample_prompts(language, KEY, 1000 if every > 4 else 20, 1, query_length=1)
    for answer_by, samples in WAYS:
        settings = {"answer_by": answer_by, "samples": samples, "key": KEY, "demonstrations": [1]}
        table = lt.few_shot_curves(language, prompts, UNIFORM, **settings)
        chance = 1 - 0.75**samples if answer_by == "any" else 0.25
        np.testing.assert_allclose(table["accuracy"], chance, atol=0.05 if every > 4 else 1e-12)


@pytest.mark.slow
def test_a_scratchpad_of_100_tokens_has_its_closed_form(dtype):
    shifts = np.array([np.roll(np.eye(3), x, axis=1) for x in (1, 2)])
    language, steps = chains(102, 0.99 * shifts + 0.01 / 3), 101
    prompts = lt.sample_prompts(language, KEY, 500, 1, query_length=1)
    laws = np.linalg.matrix_power(0.99 * shifts + 0.01 / 3, steps)
    wanted = laws[np.asarray(prompts.tasks), np.asarray(prompts.queries)[:, 0]]
    np.testing.assert_allclose(np.exp(prompts.answer_log_probs)[:, :3], wanted, rtol=1e-4)
    once = 1 / 3 + 2 / 3 * 0.99**steps
    for answer_by, samples, accuracy in [
        ("greedy", 1, 1),
        ("sample", 1, once),
        ("vote", 5, won([once, (1 - once) / 2, (1 - once) / 2], 0, 5)),
        ("any", 2, 1 - (1 - once) ** 2),
    ]:
        settings = {"answer_by": answer_by, "samples": samples, "confidence": 0.999}
        key = None if answer_by == "greedy" else KEY
        table = lt.few_shot_curves(language, prompts, demonstrations=[1], key=key, **settings)
        assert table["accuracy_low"] <= accuracy <= table["accuracy_high"], answer_by
    so_far = (0.99 + 0.01 / 3) ** np.arange(1, steps + 1)
    assert table["right_steps_low"] < so_far.sum() < table["right_steps_high"]


@pytest.mark.slow
def test_a_task_with_too_many_states_gets_an_estimate_of_its_answer():
    rng = np.random.default_rng(0)
    start, moves, emissions = (rng.dirichlet(np.full(3, 0.3), x) for x in (1, (1, 3), (1, 3)))
    language = lt.Language(lt.Delimited(lt.HMMTasks(start, moves, emissions), every=20))
    prompts = lt.sample_prompts(language, KEY, 2, 0, query_length=0)
    wanted = start @ np.linalg.matrix_power(moves[0], 19) @ emissions[0]
    np.testing.assert_allclose(np.exp(prompts.answer_log_probs)[:1, :3], wanted, atol=0.05)


@pytest.mark.parametrize(
    "cell", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("lstm", "linear"))]
)
def test_a_model_lists_the_same_chains_with_its_cache(cell, monkeypatch):
    options = {"width": 8, "depth": 2, "key": KEY, "dtype": np.float64}
    make, more = (lt.nn.Recurrent, {"cell": cell}) if cell else (lt.nn.Transformer, {"heads": 2})
    model, prompts = make(4, 5, **options, **more), np.array([[0, 1, 3], [2, 2, 0]], np.int32)
    texts = np.array([[*x, *y] for x in prompts for y in np.ndindex(4, 4, 4)])
    rows = np.asarray(model.next_log_probs(texts[:, :-1]))[:, 3:]
    wanted = np.take_along_axis(rows, texts[:, 3:, None], 2).sum(axis=(1, 2)).reshape(2, -1)
    monkeypatch.setattr(responses, "_WORTH_A_CACHE", 0)
    monkeypatch.setattr(responses, "last_rows", None)
    np.testing.assert_allclose(responses.response_laws(model, chains(), prompts, 3), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: lt.zoo.permutations(4, 30, noise=0.15),
        lambda: lt.zoo.permutations(5, 12, noise=0.4),
        lambda: lt.zoo.parity(128, 101, noise=0.1, subsets=[range(101)]),
    ],
    ids=["estimated", "faint", "below rounding"],
)
def test_the_answer_after_many_noisy_steps_is_that_without_noise(make, float32):
    language = make()
    table = lt.few_shot_curves(
        language, lt.sample_prompts(language, KEY, 40, 0), answer_by="greedy"
    )
    assert table["accuracy"] == table["right_chain"] == 1


@pytest.mark.slow
def test_the_greedy_chain_does_not_outvote_a_clearly_likelier_answer():
    language = chains(30, [[[0.5, 0.25, 0.25], [0.02, 0.98, 0], [0.02, 0.98, 0]]])
    prompts = lt.sample_prompts(language, KEY, 20, 0, query_length=1)
    assert 0 in prompts.queries[:, 0]  # From there, the greedy chain stays at 0.
    assert (prompts.answers == 1).all()


@pytest.mark.parametrize("every", [4, pytest.param(12, marks=pytest.mark.slow)])
def test_a_predictor_may_be_empty_and_have_no_max_length(every):
    class Odd(dict):
        max_length, next_log_probs = None, staticmethod(UNIFORM.next_log_probs)

    language = chains(every, query_length=1)
    prompts = lt.sample_prompts(language, KEY, 20, 1)
    assert prompts.queries.shape == (20, 1)
    found, wanted = (lt.few_shot_curves(language, prompts, x, key=KEY) for x in (Odd(), UNIFORM))
    np.testing.assert_equal(found, wanted)


def test_bad_requests_say_what_to_do():
    language = chains()
    prompts = lt.sample_prompts(language, KEY, 20, 1, query_length=1)
    short = lt.nn.Transformer(4, 7, width=8, depth=1, heads=2, key=KEY)
    for options, message in [
        ({"answer_by": "majority"}, "pass@k is .any., must be"),
        ({"answer_by": "vote", "samples": 0}, "at least 1"),
        ({"answer_by": "vote", "samples": 10**6}, "limit is 1,024"),
        ({"answer_by": "greedy", "samples": 5}, 'use answer_by="vote"'),
        ({"predictor": short}, "must read 8, and its max_length is 7. Shorten"),
        ({"predictor": lt.DirichletPredictor(5, 1, 1.0)}, "has 4 tokens.*over 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.few_shot_curves(language, prompts, **options)
    certain = chains(tables=np.eye(3)[None].repeat(2, axis=0))
    with pytest.raises(lt.ImpossibleEvidence, match=r"of prompt \d+, the token.*prior and noise"):
        lt.few_shot_curves(certain, prompts)
    with pytest.raises(ValueError, match="drawn from other tasks"):
        lt.first_errors(chains(tables=CHAINS[::-1]), prompts)


def coins(*heads, **options):
    return lt.Language(lt.NGramTasks([[1 - p, p] for p in heads]), **options)


def test_coverage_is_the_mass_of_the_listed_responses_that_are_too_rare():
    language, prompts, ratios = chains(), [[0], [1, 2, 0, 0, 3, 2], []], [1, 3, 30]
    wanted = np.zeros(3)
    for prompt, response in itertools.product(prompts, itertools.product(range(4), repeat=3)):
        whole = [0, 0, *prompt, *response][-5:]
        theirs = math.prod(TABLE[tuple(whole[i : i + 3])] for i in range(3))
        ours = math.exp(language.response_log_prob(prompt, response))
        wanted += ours * (ours >= np.array(ratios) * theirs) / 3
    found = lt.coverage(language, prompts, MINE, 3, ratios=ratios)
    assert wanted[0] > wanted[1] > wanted[2] > 0
    np.testing.assert_allclose(found["uncovered"], wanted, atol=1e-12)
    own = lt.coverage(language, prompts, language, 3, ratios=ratios)
    np.testing.assert_allclose(own["uncovered"], [1, 0, 0], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [[], [[0], [1, 1]] * 16], ids=["one prompt", "ragged"])
def test_the_coverage_of_long_responses_is_a_binomial_tail(prompts, dtype):
    from scipy import stats

    ratios, heads = np.array([2, 100, 1e4]), np.arange(101)
    gaps = heads * np.log(0.5 / 0.3) + (100 - heads) * np.log(0.5 / 0.7)
    wanted = (gaps >= np.log(ratios)[:, None]) @ stats.binom.pmf(heads, 100, 0.5)
    table = lt.coverage(coins(0.5), prompts, coins(0.3), 100, ratios=ratios, key=KEY)
    np.testing.assert_allclose(table["uncovered"], wanted, atol=0.03)
    assert ((table["uncovered_low"] < wanted) & (wanted < table["uncovered_high"])).all()


@pytest.mark.slow
@pytest.mark.parametrize("length", [6, 60])
def test_coverage_stops_at_eos_and_counts_what_is_ruled_out(length):
    # A response of n zeros and the end has 2^-(n + 1), and the ratio 2.5^n * 0.625.
    plain = SimpleNamespace(next_log_probs=coins(0.8).next_log_probs)
    table = lt.coverage(coins(0.5, eos=1), [], plain, length, ratios=[1.5, 3], key=KEY)
    np.testing.assert_allclose(table["uncovered"], [0.5, 0.25], atol=1e-12 if length < 9 else 0.03)
    table = lt.coverage(coins(0.5, eos=1), [], coins(1.0), length, ratios=[1e30], key=KEY)
    np.testing.assert_allclose(table["uncovered"], [0.5], atol=1e-12 if length < 9 else 0.03)


def test_coverage_refuses_bad_input():
    fair = coins(0.5)
    for call, kind, message in [
        (lambda: lt.coverage(fair, [0], fair, 50), ValueError, "pass a key"),
        (lambda: lt.coverage(fair, [0], fair), TypeError, "Pass length"),
        (lambda: lt.coverage(fair, [0], fair, 2, ratios=[0.5]), ValueError, "at least 1"),
        (lambda: lt.coverage(fair, [0], fair, 2, ratios=4), TypeError, "a list of numbers"),
        (lambda: lt.coverage(coins(1.0), [0], fair, 2), lt.ImpossibleEvidence, "leave that prompt"),
    ]:
        with pytest.raises(kind, match=message):
            call()
