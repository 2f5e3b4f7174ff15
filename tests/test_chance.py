"""A predictor that knows nothing scores chance, and no mean hides what it left out."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats

import lmtheory as lt

from . import oracles
from .families import assert_close, coins, draw

KEY = jax.random.key(0)
NUM = 1000


class Constant:
    """It ignores its prompt."""

    def __init__(self, *law):
        with np.errstate(divide="ignore"):
            self.log_law, self.calls = np.log(law), []

    def next_log_probs(self, tokens):
        self.calls.append(tokens.shape)
        return np.broadcast_to(self.log_law, (len(tokens), tokens.shape[1] + 1, len(self.log_law)))


class Restricted(Constant):
    """As a pretrained model, most of whose mass is on other words."""

    def outside(self, tokens):
        rows = (*tokens.shape[:-1], tokens.shape[-1] + 1)
        return np.broadcast_to(np.where(np.arange(rows[-1]) == 0, 0.5, 0.99), rows)


FIRST_TOKEN = Constant(0.7, 0.1, 0.1, 0.1, 0)


def chains(alpha=0.05, **options):
    return lt.Language(lt.Delimited(lt.DirichletTasks(4, 1, alpha), every=2, **options))


def at_chance(accuracy, chance):
    assert np.abs(accuracy - chance).max() < 3.5 * np.sqrt(chance * (1 - chance) / NUM)


def test_what_the_state_has_learnt_counts():
    language = chains(carry=1)
    prompts = lt.sample_prompts(language, KEY, NUM, 8)
    accuracy = lt.few_shot_curves(language, prompts, demonstrations=[0, 2, 8])["accuracy"]
    at_chance(accuracy[0], 0.25)
    assert accuracy[0] + 0.3 < accuracy[1] < accuracy[2]
    at_chance(lt.few_shot_curves(language, prompts, FIRST_TOKEN)["accuracy"], 0.25)


def test_a_reset_that_leaves_nothing_to_learn_is_said():
    with pytest.raises(ValueError, match=r"can teach nothing.*carry=1"):
        lt.few_shot_curves(chains(), lt.sample_prompts(chains(), KEY, NUM, 8), FIRST_TOKEN)


def test_tied_answers_do_not_all_go_to_one_token():
    language = chains([0.05, 1.0])
    prompts = lt.sample_prompts(language, KEY, NUM, 8)
    at_chance(lt.few_shot_curves(language, prompts, FIRST_TOKEN)["accuracy"], 0.25)


@pytest.mark.parametrize(("name", "query_length"), [("every", 1), ("rate", 0)])
def test_a_prompt_that_is_one_document_follows_the_language(name, query_length):
    rows = np.random.default_rng(0).dirichlet(np.full(2, 0.5), (2, 2))
    layout, carry = {"every": {"every": 2}, "rate": {"rate": 0.3}}[name], 0.8
    language = lt.Language(lt.Delimited(lt.NGramTasks(rows), carry=carry, **layout))
    prompts = lt.sample_prompts(language, KEY, 4000, 1, length=2, query_length=query_length)

    def joint(task):  # Of both examples. Only the first token of the second looks back.
        start = (1 - carry) * 0.5 + carry * rows[task]
        return np.einsum("ab,bc,cd->abcd", 0.5 * rows[task], start, rows[task])

    first, tasks = np.asarray(prompts.demonstrations[:, 0]), np.asarray(prompts.tasks)
    queries, answers = np.asarray(prompts.queries), np.asarray(prompts.answers)
    both = np.array([joint(0), joint(1)]) / 2
    both = both if query_length else both.sum(axis=3)
    given = tasks, *first.T, *queries.T
    found = np.bincount(np.ravel_multi_index((*given, answers), both.shape), minlength=both.size)
    assert stats.chisquare(found, 4000 * both.ravel()).pvalue > 1e-3
    laws = both[given] / both[given].sum(axis=1, keepdims=True)
    assert_close(np.exp(prompts.answer_log_probs)[:, :2], laws)

    shorter = prompts.first(0)
    np.testing.assert_array_equal(prompts.tokens(0), first[:, :query_length])
    np.testing.assert_array_equal(shorter.answers, first[:, 1])
    alone = rows[tasks, first[:, 0]] if query_length else rows[tasks].mean(axis=1)
    assert_close(np.exp(shorter.answer_log_probs)[:, :2], alone)


@pytest.mark.parametrize("common", [0, 3, None])
def test_a_uniform_guess_scores_chance_however_the_tokens_are_numbered(common):
    language = chains([0.05, 1.0])  # Here the answers tie as well.
    if common is not None:
        maps = np.array([[common] * 3 + [1], [common] * 2 + [1, common]])
        language = lt.Language(lt.Delimited(lt.NGramTasks(0.9 * np.eye(4)[maps] + 0.025), every=2))
    prompts = lt.sample_prompts(language, KEY, NUM, 8)
    at_chance(lt.few_shot_curves(language, prompts, Constant(*[0.25] * 4, 0))["accuracy"], 0.25)


def test_a_predictor_of_nan_gets_no_score():
    language = chains([0.05, 1.0])
    prompts = lt.sample_prompts(language, KEY, NUM, 8)
    with pytest.raises(ValueError, match="holds NaN"):
        lt.few_shot_curves(language, prompts, Constant(*[np.nan] * 5))


def test_a_mean_over_some_rows_is_not_offered_as_one_over_all():
    certain = lt.Language(lt.NGramTasks([[1, 0]]))
    texts = certain.encode([[0, 1, 0, 0], [1, 0]])
    for kl in lt.kl, jax.jit(lt.kl, static_argnames="throw"):
        result = kl(certain, coins(), texts, throw=False)
        assert np.isnan(result.mean())
        assert np.isnan(result.mean(axis=0)).tolist() == [False, True, True, True, True]
        assert_close(result.left_out, 5 / 8)
        assert_close(result.mean(possible_only=True), -np.log([0.5, 0.5, 0.82]).mean())
    assert lt.kl(coins(), certain, [0]).left_out == 0


def test_the_mass_outside_the_language_is_part_of_every_result():
    model, language = Restricted(0.5, 0.5), lt.Language(lt.NGramTasks([[0.5, 0.5]]))
    for pair in (language, model), (model, language):
        assert_close(lt.kl(*pair, [[0, 1], [1, 1]]).outside, [[0.5, 0.99, 0.99]] * 2)
    assert_close(lt.exact_error(language, model, 1).outside, (0.5 + 0.99) / 2)
    assert lt.kl(language, language, [0]).outside is None
    language = chains([0.05, 1.0])
    prompts = lt.sample_prompts(language, KEY, NUM, 8)
    assert_close(
        lt.few_shot_curves(language, prompts, Restricted(*[0.2] * 5))["outside"], [0.99] * 5
    )


def test_a_uniform_predictor_is_as_far_as_the_reader_is_from_uniform():
    case, prior = draw("small-hmm", zeros=0)
    language, size = lt.Language(case.tasks(), prior), case.tasks().vocab_size
    texts = list(itertools.product(range(size), repeat=2))
    gaps = np.log(size) - stats.entropy(
        [oracles.prediction(case.law(), prior, x) for x in texts], axis=1
    )
    assert_close(lt.kl(language, Constant(*[1 / size] * size), np.array(texts)).nats[:, -1], gaps)


@pytest.mark.parametrize("budget", [2**29, 2**22])
def test_a_users_model_reads_many_texts_in_parts(budget):
    texts = np.random.default_rng(0).integers(2, size=(20_000 * budget // 2**29, 16))
    texts[-1, 3:] = lt.PAD
    model, language = Constant(0.3, 0.7), coins().with_execution(memory_budget=budget)
    found = lt.kl(language, model, texts)
    assert len(model.calls) > 1
    assert max(num * time for num, time in model.calls) * 4096 * 8 < budget
    laws = np.exp(language.next_log_probs(texts))
    assert_close(found.nats, stats.entropy(laws, [0.3, 0.7], axis=-1))


def test_an_impossible_text_is_named_by_its_place_in_the_whole_batch():
    certain = lt.Language(lt.NGramTasks([[1, 0]])).with_execution(memory_budget=2**10)
    with pytest.raises(lt.ImpossibleEvidence) as raised:
        lt.kl(certain, certain, [[0, 0]] * 6 + [[0, 1]])
    assert (raised.value.sequence, raised.value.position) == ((6,), 1)


def test_a_method_or_a_function_is_told_the_way_round():
    model = Constant(0.5, 0.5)
    for owner in model, coins():
        with pytest.raises(TypeError, match=f"Pass the {type(owner).__name__} itself"):
            lt.kl(coins(), owner.next_log_probs, [0])

    with pytest.raises(TypeError, match="Constant is a class"):
        lt.kl(coins(), Constant, [0])

    def function(tokens):
        return model.next_log_probs(tokens)

    with pytest.raises(TypeError, match=r"SimpleNamespace\(next_log_probs=function\)"):
        lt.kl(coins(), function, [0])
    assert lt.kl(coins(), SimpleNamespace(next_log_probs=function), []).mean() == 0


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("period", [1, 2])
def test_a_slow_belief_is_not_merged_with_an_earlier_one(period):
    """Half of the texts are 0 for ever. In the rest a 1 comes, at a small rate, and stays."""
    rate, length, cycle = 1e-5, 2000, np.roll(np.eye(period), 1, axis=1)
    moves = np.kron([[1 - rate, 0, rate], [0, 1, 0], [0, 0, 1]], cycle)
    start, emissions = np.kron([0.5, 0.5, 0], np.eye(period)[0]), np.eye(2)[[0, 0, 1]]
    language = lt.Language(lt.HMMTasks([start], [moves], [emissions.repeat(period, axis=0)]))
    changes = 0.5 * rate * (1 - rate) ** np.arange(length - 1)
    expected = stats.entropy([*changes, 1 - changes.sum()])
    assert lt.bayes_loss(language, length).sum() == pytest.approx(expected, rel=1e-3)


@pytest.mark.usefixtures("float32")
def test_larger_cells_serve_only_a_process_that_forgets(monkeypatch):
    moves, emissions = [[0.6, 0.4], [0.3, 0.7]], [[0.8, 0.2], [0.2, 0.8]]
    forgetful = lt.Language(lt.HMMTasks([[0.5, 0.5]], [moves], [emissions]))
    expected = lt.bayes_loss(forgetful, 1000)
    monkeypatch.setattr("lmtheory._searches.belief_states.MAX_NODES", 600)
    np.testing.assert_allclose(lt.bayes_loss(forgetful, 1000), expected, atol=1e-5)
    moves, emissions = [[1 - 1e-5, 0, 1e-5], [0, 1, 0], [0, 0, 1]], np.eye(2)[[0, 0, 1]]
    with pytest.raises(ValueError, match="distinct states"):
        lt.bayes_loss(lt.Language(lt.HMMTasks([[0.5, 0.5, 0]], [moves], [emissions])), 1000)
