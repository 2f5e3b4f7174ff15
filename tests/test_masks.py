"""`where`, the reader who is told the task, and batches for a loop of one's own."""

import itertools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt

from . import oracles
from .families import FAMILIES, TASKS, assert_close, coins, everyday, log
from .test_contract import by_prefix, make, some_sequences
from .test_training import KEY, SGD, Table, tiny, train

BENT = lt.Language(lt.NGramTasks([[0.7, 0.3]], order=0))


def stepwise(**options):
    """Examples of three tokens, and then the delimiter."""
    return lt.Language(lt.Delimited(coins().tasks, every=3, **options))


def chosen(language, where, length):
    return np.flatnonzero(next(lt.batches(language, KEY, 1, length, where=where)).mask[0]).tolist()


def odd(tokens):
    return np.broadcast_to(np.arange(tokens.shape[-1]) % 2 == 1, tokens.shape)


def test_a_layout_knows_its_answers_and_steps(tmp_path):
    assert chosen(stepwise(), "answers", 8) == chosen(stepwise(), "responses", 8) == [2, 6]
    for query, responses in (1, [1, 2, 5, 6]), (0, [0, 1, 2, 4, 5, 6]):
        lt.save(stepwise(query_length=query), tmp_path / "saved")
        assert chosen(lt.load(tmp_path / "saved"), "responses", 8) == responses
        assert chosen(lt.load(tmp_path / "saved"), "answers", 8) == [2, 6]
    for options in {"every": 3, "query_length": 3}, {"rate": 0.1, "query_length": 1}:
        with pytest.raises(ValueError, match="query_length needs every=, and must be below it"):
            lt.Delimited(coins().tasks, **options)


@pytest.mark.slow
def test_a_chain_of_thought_knows_its_steps():
    steps, answer = lt.zoo.arithmetic(), lt.zoo.arithmetic("answer")
    assert chosen(steps, "responses", 10) == [1, 2, 3, 6, 7, 8]
    assert chosen(steps, "answers", 10) == [3, 8]
    assert chosen(answer, "responses", 6) == chosen(answer, "answers", 6) == [1, 4]


def test_a_union_keeps_the_layout_that_its_families_share():
    one, two = (stepwise(query_length=query).tasks for query in (1, 2))
    assert chosen(lt.Language(lt.UnionTasks(one, one)), "responses", 4) == [1, 2]
    mixed = lt.Language(lt.UnionTasks(one, two))
    assert mixed.tasks.text_structure().every == 3
    with pytest.raises(ValueError, match="do not agree on where their responses stand"):
        chosen(mixed, "responses", 4)


@given(st.integers(0, 2**32 - 1))
def test_token_t_goes_with_row_t(seed):
    rng = np.random.default_rng(seed)
    tokens = np.where(np.arange(6) < rng.integers(1, 7, (4, 1)), rng.integers(2, size=(4, 6)), -1)
    mask = (rng.random(tokens.shape) < 0.5) | (np.arange(6) == 0)
    whole, part = (lt.kl(coins(), BENT, tokens, where=x) for x in (None, lambda _: mask))
    np.testing.assert_array_equal(part.mask, np.pad(mask & (tokens >= 0), ((0, 0), (0, 1))))
    assert_close(part.mean(), np.asarray(whole.nats)[:, :-1][mask & (tokens >= 0)].mean())


def test_a_mask_serves_the_other_evaluations_and_a_trace():
    language, counting = stepwise(query_length=1), lt.DirichletPredictor(3, 1, 1.0)
    tokens = language.sample(KEY, 32, 8).tokens
    whole = lt.kl_curves(language, {"counting": counting}, tokens)
    part = lt.kl_curves(language, {"counting": counting}, tokens, where="responses")
    assert part["position"].tolist() == [1, 2, 5, 6]
    assert_close(part["kl_high"], whole["kl_high"][[1, 2, 5, 6]])
    traced = jax.jit(lambda x: lt.kl(language, counting, x, where="responses").mean())(tokens)
    assert_close(traced, part["kl"].mean())

    class Alternating:
        def next_log_probs(self, tokens):
            laws = np.log([[0.9, 0.1], [0.1, 0.9]])[np.arange(tokens.shape[1] + 1) % 2]
            return np.broadcast_to(laws, (len(tokens), *laws.shape))

    readers = {"heads": coins().with_prior([1, 0]), "tails": coins().with_prior([0, 1])}
    fit = lt.strategy_weights(Alternating(), readers, np.zeros((2, 4), int), where=odd)
    assert fit.weights["tails"] > 0.999


@pytest.mark.slow
def test_patching_counts_the_chosen_rows():
    model, clean, corrupted = tiny(), np.array([0, 1, 2, 1]), np.array([1, 1, 2, 1])
    own = np.asarray(model.next_log_probs(clean))

    def metric(log_q):
        return (np.exp(own) * (own - log_q)).sum(axis=1)[np.array([1, 3])].mean()

    expected = lt.nn.patch(model, clean, corrupted, "z", metric)
    assert_close(lt.nn.patch(model, clean, corrupted, "z", where=odd), expected, np.float32)


USES = {
    "kl": lambda language, where: lt.kl(language, language, [[0, 1], [1, 1]], where=where),
    "curves": lambda language, where: lt.kl_curves(
        language, {"x": language}, [[0, 1]], where=where
    ),
    "batches": lambda language, where: lt.batches(language, KEY, 2, 2, where=where),
    "train": lambda language, where: train(data=language, length=1, where=where),
    "corpus": lambda language, where: train(data=[[0, 1], [1, 1]], reference=language, where=where),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_bad_mask_is_named(use):
    for where, kind, message in [
        (lambda x: x > 5, ValueError, "selects no token"),
        ("answers", ValueError, "selects no token.*end before the first of their answers"),
        (lambda x: x[0] > 0, ValueError, r"of shape \(\d+, 2\), but gave \(2,\)"),
        (lambda x: x, TypeError, "must return booleans"),
        (lambda x: None, TypeError, "but gave None"),
        ("answer", ValueError, "'answers' or 'responses'"),
        (np.ones((2, 2), bool), TypeError, "lambda tokens: mask"),
    ]:
        with pytest.raises(kind, match=message):
            use(stepwise(), where)
    with pytest.raises(ValueError, match="so it has no answers"):
        use(lt.zoo.markov_pool(2, 3), "answers")


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["sampled", "exact"])
def test_training_moves_the_chosen_rows_alone_and_records_them(targets):
    language, start = stepwise(), Table(np.zeros((9, 3), np.float32))
    options = {"length": 7, "optimizer": SGD, "targets": targets, "steps": 1}
    whole, part = (train(start, language, where=x, **options) for x in (None, "answers"))
    expected = np.zeros((9, 3))
    expected[[2, 6]] = 4 * np.asarray(whole.model.logits)[[2, 6]]  # A mean over 2 rows of 8.
    assert np.abs(expected).max() > 0.05
    assert_close(part.model.logits, expected, np.float32)
    assert_close(part.losses, [np.log(3)], np.float32)
    exact = float(lt.kl(language, start, language.sample(KEY, 4096, 8), where="answers").mean())
    assert part.history["kl"][0] == pytest.approx(exact, rel=0.03)
    assert whole.history["kl"][0] != pytest.approx(exact, rel=0.03)


@pytest.mark.slow
def test_a_mask_on_a_corpus_and_in_a_checkpoint(tmp_path):
    start, corpus = Table(np.zeros((4, 3), np.float32)), [[0, 1, 2, 0], [1, 1], [2]]
    options = {"optimizer": optax.sgd(3.0), "steps": 1, "checkpoint": tmp_path / "run"}
    run = train(start, corpus, where=odd, **options)
    # Three tokens count: a 1 twice in row 1, and a 0 in row 3. The corpus has 7 in 12 rows.
    expected = np.array([[0, 0, 0], [-2, 4, -2], [0, 0, 0], [2, -1, -1]]) / 3 * 7 / 12
    assert_close(run.model.logits, expected, np.float32)
    assert eqx.tree_equal(train(start, corpus, where=odd, **options).model, run.model)
    for other in None, lambda tokens: ~odd(tokens):
        with pytest.raises(ValueError, match="from a run with where = 'a function"):
            train(start, corpus, where=other, **options)
    with pytest.raises(ValueError, match="needs a Language"):
        train(start, corpus, where="answers")


def check_told(name, dtype, **execution):
    language, law, prior = make(name, 2)
    tokens, tasks = some_sequences(law, prior, language.vocab_size), np.arange(8) % TASKS
    expected = [
        by_prefix(lambda x, task=task: oracles.prediction(law, np.eye(TASKS)[task], x), [text])[0]
        for text, task in zip(tokens, tasks, strict=True)
    ]
    language = language.with_prior(np.eye(TASKS)[0]).with_execution(**execution)
    rows = language.next_log_probs(tokens, task=tasks, throw=False)
    assert rows.dtype == dtype
    assert_close(rows, log(expected), dtype)


@everyday("name", FAMILIES, "trigram")
def test_a_reader_who_is_told_the_task_equals_enumeration(name):
    check_told(name, np.float64)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", ["dense-hmm", "union"])
def test_the_same_in_float32_and_a_small_budget(name):
    check_told(name, np.float32, memory_budget=2**13)


def test_tasks_are_told_by_name_for_any_batch_and_under_a_trace():
    language = coins(task_names=["heads", "tails"])
    tokens, tasks = np.zeros((3, 3, 2), int), np.arange(9).reshape(3, 3) % 2
    expected = np.log([0.9, 0.1])[tasks]
    for task in tasks, np.array(["heads", "tails"])[tasks].tolist():
        assert_close(language.next_log_probs(tokens, task=task)[..., -1, 0], expected)
    traced = jax.jit(lambda task: language.next_log_probs(tokens, task=task))
    assert_close(traced(tasks)[..., 0, 0], expected)
    assert np.isnan(traced(tasks + 2)[..., 1:, :]).all()
    assert_close(language.next_log_probs([0, 0], task="tails"), np.log([[0.1, 0.9]] * 3))
    nats = 0.9 * np.log(0.9 / 0.7) + 0.1 * np.log(0.1 / 0.3), 0.1 * np.log(1 / 7) + 0.9 * np.log(3)
    assert_close(lt.kl(language, BENT, tokens, task=tasks).mean(axis=-1), np.array(nats)[tasks])
    table = lt.kl_curves(language, {"bent": BENT}, tokens, task=tasks, where=odd)
    assert_close(table["kl"], [np.array(nats)[tasks].mean()])


def test_a_wrong_task_is_named():
    sure = lt.Language(lt.NGramTasks([[1, 0], [0.5, 0.5]], order=0))
    for call in sure.next_log_probs, lambda x, task: lt.kl(sure, sure, x, task=task, where=odd):
        with pytest.raises(lt.ImpossibleEvidence, match=r"own task .* position 1 of sequence 1"):
            call([[0, 1], [0, 1]], task=[1, 0])
        with pytest.raises(ValueError, match=r"one for each text, of shape \(2,\)"):
            call([[0, 1], [0, 1]], task=[1, 1, 1])
        with pytest.raises(ValueError, match="There is no task 2"):
            call([0, 1], task=2)
    with pytest.raises(TypeError, match="DirichletPredictor has no tasks"):
        lt.kl(lt.DirichletPredictor(2, 1, 1.0), sure, [0, 1], task=0)


@pytest.mark.slow
def test_few_shot_curves_give_the_mass_on_the_true_task():
    language = stepwise()
    prompts = lt.sample_prompts(language, KEY, 64, 2)
    table = lt.few_shot_curves(language, prompts)
    for shown, mass in zip(table["demonstrations"], table["true_task"], strict=True):
        tokens, tasks = np.asarray(prompts.tokens(int(shown))), np.asarray(prompts.tasks)[:, None]
        lead = (tokens == tasks).sum(axis=1) - (tokens == 1 - tasks).sum(axis=1)
        assert_close(mass, np.mean(1 / (1 + 9.0**-lead)))
    assert lt.few_shot_curves(language.with_prior([1, 0]), prompts)["true_task"][0] < 0.7
    alike = lt.Language(lt.Delimited(lt.NGramTasks([[0.5, 0.5]] * 2, order=0), every=3))
    chance = lt.few_shot_curves(alike, lt.sample_prompts(alike, KEY, 64, 2))
    assert_close(chance["true_task"], [0.5] * 3)
    assert np.isnan(lt.few_shot_curves(alike, prompts)["true_task"]).all()  # It lacks their tasks.


def test_batches_are_fresh_and_hold_the_exact_laws():
    language = lt.Language(lt.NGramTasks([[0.7, 0.1, 0.2], [0.1, 0.7, 0.2]], order=0), eos=2)
    found = list(itertools.islice(lt.batches(language, KEY, 200, 5, where=odd), 5))
    assert len({x.tokens.tobytes() for x in found}) == 5
    np.testing.assert_array_equal(next(lt.batches(language, KEY, 200, 5)).tokens, found[0].tokens)
    for tokens, targets, mask in found:
        assert all(type(x) is np.ndarray and x.flags.writeable for x in (tokens, targets, mask))
        np.testing.assert_array_equal(mask, odd(tokens) & (tokens != lt.PAD))
        lead = np.cumsum((tokens == 0) * 1 - (tokens == 1), axis=1)
        first = 1 / (1 + 7.0 ** -np.pad(lead, ((0, 0), (1, 0)))[:, :-1])
        assert_close(targets[..., 0], (0.1 + 0.6 * first) * (tokens != lt.PAD))
        assert_close(targets.sum(axis=-1), tokens != lt.PAD)
