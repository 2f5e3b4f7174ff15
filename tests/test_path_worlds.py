"""Chain of thought from text, against the paper's Equation 6 written out path by path."""

import functools
import itertools

import equinox as eqx
import jax
import numpy as np
import pytest

import lmtheory as lt

from . import families, oracles
from .families import FAMILIES, TASKS, VOCAB, assert_close, draw, laws, log

KEY = jax.random.key(0)
PATHS = list(itertools.product(range(TASKS), repeat=2))


class Oracle:
    """A world of two steps. `laws` are those of the queries and of each step."""

    def __init__(self, laws, delimiter, size, prior, query_probs, query_step=0):
        self.laws, self.delimiter, self.size, self.prior = laws, delimiter, size, prior
        self.query_probs, self.query_step = np.broadcast_to(query_probs, (TASKS, TASKS)), query_step

    def likelihood(self, examples, path):
        """Of examples `(x, y1, ...)` with a delimiter after each but the last."""
        text, total = (), 1.0
        for query, *steps in examples:
            each = [
                oracles.likelihood(self.laws[0], t, text + query, len(text)) for t in range(TASKS)
            ]
            total *= self.query_probs[path[self.query_step]] @ each
            text += query
            for law, task, step in zip(self.laws[1:], path, steps, strict=False):
                total *= oracles.likelihood(law, task, text + step, len(text))
                text += step
            text += (self.delimiter,)
        return total

    def joint(self, examples, lengths=(1, 1)):
        """q(path, examples), with the hidden steps summed out."""
        options = [
            itertools.product(
                [query],
                *(
                    oracles.all_sequences(self.size, n) if y is None else [y]
                    for y, n in zip(ys, lengths, strict=False)
                ),
            )
            for query, *ys in examples
        ]
        fillings = list(itertools.product(*options))
        return self.prior * [sum(self.likelihood(x, path) for x in fillings) for path in PATHS]

    def responses(self, prompt, lengths=(1, 1)):
        steps = itertools.product(*(oracles.all_sequences(self.size, n) for n in lengths))
        weights = np.array(
            [
                self.joint([*prompt.demonstrations, (prompt.query, *ys)], lengths).sum()
                for ys in steps
            ]
        )
        return (weights / weights.sum()).reshape([self.size] * sum(lengths))


def make(kind, queries="independent", every=3):
    rng = np.random.default_rng(1)
    options = {
        "reset": {"every": every},
        "carry": {"every": every, "carry": 0.4},
        "rate": {"rate": 0.2},
    }
    # An HMM's oracle lists every hidden path, which is too slow for a text that never resets.
    family = FAMILIES["small-hmm" if kind in ("reset", "rate") else "trigram"]
    cases = [family(rng, 0) for _ in range(3 if queries == "shifted" else 1)]
    inner = cases
    if kind != "plain":
        cases = [families.delimited(case, **options[kind]) for case in cases]
    language = lt.Language(
        cases[0].tasks(), laws(rng, TASKS, zeros=0), delimiter=2 if kind == "plain" else None
    )
    first, moves, tie = laws(rng, TASKS, zeros=0), laws(rng, TASKS, TASKS), laws(rng, TASKS, TASKS)
    arguments, query_probs = {
        "independent": ({}, np.asarray(language.prior)),
        "own": ({"query_probs": tie[0]}, tie[0]),
        "tied": ({"query_step": 1}, np.eye(TASKS)),
        "loose": ({"query_step": 1, "query_probs": tie}, tie),
        "shifted": (
            {"step_tasks": [case.tasks() for case in cases[1:]]},
            np.asarray(language.prior),
        ),
    }[queries]
    world = lt.paths.World(language, lt.paths.Markov(first, moves, 2), **arguments)
    if kind == "rate":  # In a world, no step or query emits a delimiter.
        cases = [families.delimited(inner[0], rate=0)]
    each = [functools.cache(case.law()) for case in cases * (3 // len(cases))]
    prior = (first[:, None] * moves).ravel()
    return world, Oracle(each, language.delimiter, language.vocab_size, prior, query_probs, 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_step_table_of_every_family(name):
    case, _ = draw(name, zeros=0.1)
    tasks, law = case.tasks(), case.law()
    language = lt.Language(tasks, delimiter=getattr(tasks, "token", 2))
    demonstrations = {
        None: [((0,), (1,), (0, 1)), ((), (1, 0, 0), (1,))],
        1: [((), (1,), ()), ((), (), (0,))],
        2: [((0,), (), (1,)), ((), (0,), (1,))],
    }[getattr(tasks, "every", None)]
    expected, text = np.ones((2, TASKS)), ()
    for query, *steps in demonstrations:
        text += query
        for row, step in zip(expected, steps, strict=True):
            row *= [oracles.likelihood(law, task, text + step, len(text)) for task in range(TASKS)]
            text += step
        text += (language.delimiter,)
    prompt = lt.Prompt(demonstrations, 0)
    assert_close(lt.paths.step_log_likelihoods(language, prompt), log(expected))


@pytest.mark.slow
def test_step_tables_in_batches_and_under_jit(dtype):
    language = lt.zoo.arithmetic_world().language
    prompts = [lt.Prompt([("1", "2", "4", "0")] * m, "3") for m in (0, 1, 2)]
    hits = np.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]])
    expected = np.arange(3)[:, None, None] * np.log(0.9 * hits + 0.1 / 7)
    table = lt.paths.step_log_likelihoods
    assert_close(table(language, prompts), expected, dtype)
    assert_close(table(language, prompts[0], steps=3), expected[0], dtype)
    assert_close(jax.jit(lambda language: table(language, prompts))(language), expected, dtype)
    paths = lt.zoo.arithmetic()
    assert_close(table(paths, prompts[0]), expected[0], dtype)
    assert_close(jax.jit(table)(paths, paths.encode(prompts)), expected, dtype)


@pytest.mark.parametrize(
    ("kind", "queries"),
    [
        ("reset", "independent"),
        ("carry", "tied"),
        ("rate", "loose"),
        ("plain", "shifted"),
        ("plain", "own"),
    ],
)
@pytest.mark.slow
def test_posterior_and_responses(kind, queries):
    world, oracle = make(kind, queries, every=4)
    prompt = lt.Prompt([((0,), (1, 2), (0,)), ((2, 1), (1,), (1,))], (1,))
    joint = oracle.joint([*prompt.demonstrations, (prompt.query,)])
    posterior = world.posterior(prompt)
    assert_close(posterior.log_evidence, np.log(joint.sum()))
    assert_close(posterior.log_prob(PATHS), log(joint / joint.sum()))
    expected = oracle.responses(prompt, (1, 2))
    assert_close(world.all_response_log_probs(prompt, step_lengths=(1, 2)), log(expected))
    assert_close(world.answer_log_probs(prompt, step_lengths=(1, 2)), log(expected.sum(axis=0)))


@pytest.mark.parametrize(
    ("kind", "queries"),
    [("reset", "tied"), ("carry", "independent"), ("rate", "loose"), ("plain", "loose")],
)
@pytest.mark.slow
def test_hidden_steps_are_summed_out(kind, queries):
    world, oracle = make(kind, queries)
    prompt = lt.Prompt([((0,), None, (1,)), ((1,), (2,), (0,)), ((2,), None, (2,))], (1,))
    joint = oracle.joint([*prompt.demonstrations, (prompt.query,)])
    posterior = world.posterior(prompt)
    assert_close(posterior.log_evidence, np.log(joint.sum()))
    assert_close(posterior.log_prob(PATHS), log(joint / joint.sum()))
    assert_close(world.all_response_log_probs(prompt), log(oracle.responses(prompt)))


@pytest.mark.slow
def test_a_reader_who_is_told_the_path_and_a_traced_world():
    world, oracle = make("reset")
    prompt = lt.Prompt([((0,), None, (1,))], (1,))
    traced = jax.jit(lambda world: world.answer_log_probs(prompt))(world)
    assert_close(traced, log(oracle.responses(prompt).sum(axis=0)))
    oracle.prior = np.eye(9)[5]
    assert_close(world.all_response_log_probs(prompt, path=PATHS[5]), log(oracle.responses(prompt)))


@pytest.mark.parametrize(
    ("kind", "queries", "show"),
    [
        ("carry", "loose", "steps"),
        ("plain", "shifted", "steps"),
        ("reset", "tied", "answer"),
        ("reset", "own", [0]),
    ],
)
@pytest.mark.slow
def test_a_language_whose_tasks_are_paths(kind, queries, show, tmp_path):
    world, oracle = make(kind, queries, every=4)
    language = world.as_language(query_length=2, show=show, paths=PATHS)
    assert language.task_names[5] == "1 > 2"
    steps = {"steps": [(1,), (2,)], "answer": [None, (2,)], "[0]": [(1,), None]}[str(show)]
    prompt = lt.Prompt([((0, 2), *steps), ((1, 1), *steps)], (2,))
    tokens, joint = language.encode(prompt), oracle.joint([*prompt.demonstrations, (prompt.query,)])
    assert_close(language.task_log_likelihoods(tokens) + language.log_prior, log(joint))
    assert_close(language.posterior_trajectory(tokens).log_probs[-1], log(joint / joint.sum()))
    assert_close(np.exp(language.next_log_probs(tokens)).sum(axis=1), np.ones(len(tokens) + 1))

    drawn = np.asarray(language.sample(KEY, 20_000, language.tasks.every + 1, tasks=5).tokens)
    texts, counts = np.unique(drawn, axis=0, return_counts=True)
    expected = np.exp(language.task_log_likelihoods(texts)[:, 5])
    assert (np.abs(counts - 20_000 * expected) < 5 * np.sqrt(20_000 * expected) + 1).all()
    assert (drawn[:, -1] == language.delimiter).all()

    for thing in (language, world):
        lt.save(thing, tmp_path / "saved")
        assert eqx.tree_equal(lt.load(tmp_path / "saved"), thing)


def test_priors_can_be_saved(tmp_path):
    for prior in (lt.zoo.arithmetic_world().prior, lt.paths.Codebook([[3, 1], [0, 2]], [0.2, 0.8])):
        lt.save(prior, tmp_path / "saved")
        assert eqx.tree_equal(lt.load(tmp_path / "saved"), prior)


def two_coins(prior, heads=0.9, steps=2):
    tasks = lt.NGramTasks([[heads, 1 - heads], [0.1, 0.9]], order=0)
    return lt.paths.World(lt.Language(lt.Delimited(tasks, every=steps)), prior)


def test_compositional_shift_on_two_coins():
    pretraining = two_coins(lt.paths.Stationary([0.5, 0.5], 2))
    inference = two_coins(lt.paths.Product(np.full((2, 2), 0.5)))
    mixed, same = (
        lt.paths.compositional_shift(pretraining, inference, lt.Prompt([((), 0, y)] * 4))
        for y in (1, 0)
    )
    assert_close([mixed.prior_mismatch, mixed.log_inverse_evidence], [1, -4 * np.log(0.09)])
    assert np.exp(mixed.log_printed_bound) == pytest.approx(15_242, abs=1)
    assert (mixed.error, mixed.total_variation) == pytest.approx((0.72, 0.72), abs=0.001)
    assert np.exp(same.log_printed_bound) == pytest.approx(9.29, abs=0.01)
    sure = 0.1 + 0.8 / (1 + 9.0**-4)  # Each step alone, against both steps at once.
    both = 0.01 + 0.8 / (1 + 9.0**-8)
    assert same.error == pytest.approx(both - sure**2, rel=1e-6)


def test_prior_mismatch_counts_the_feasible_paths_only():
    rng = np.random.default_rng(0)
    first, second = laws(rng, 3, zeros=0), laws(rng, 2, 3, zeros=0)
    gaps = np.abs(np.diag(first) - np.outer(*second))
    priors = lt.paths.Stationary(first, 2), lt.paths.Product(second)
    assert_close(lt.paths.prior_mismatch(*priors), gaps.sum())
    assert_close(lt.paths.prior_mismatch(*priors, log([[1, 0, 1], [0, 1, 1]])), gaps[::2, 1:].sum())
    stationary, wide = lt.paths.Stationary([0.5, 0.5], 40), lt.paths.Product(np.full((40, 2), 0.5))
    assert_close(
        lt.paths.prior_mismatch(stationary, lt.paths.Mixture(stationary, wide, 0.1)),
        0.2 * (1 - 2.0**-39),
    )
    with pytest.raises(ValueError, match="needs a list"):
        lt.paths.prior_mismatch(wide, lt.paths.Product(np.tile([0.4, 0.6], (40, 1))))


def test_evidence_shift_is_the_largest_distance_over_histories():
    world, oracle = make("plain", "shifted")
    largest = 0
    for length in range(4):
        for history, task in itertools.product(oracles.all_sequences(VOCAB, length), range(TASKS)):
            base, *others = (law(task, history) for law in oracle.laws)
            largest = max(largest, *(np.abs(base - other).sum() / 2 for other in others))
        assert_close(lt.paths.evidence_shift(world.language, world, length), largest)


def test_evidence_shift_of_chains_at_any_length():
    noisy, noisier = (lt.zoo.arithmetic_world(noise=noise) for noise in (0.1, 0.17))
    assert_close(lt.paths.evidence_shift(noisy, noisier, 10**9), 0.06)


def test_mistakes_are_explained():
    world = lt.zoo.arithmetic_world(noise=0, leak=0)
    table, hidden = lt.paths.step_log_likelihoods, lt.Prompt([(0, None, None, 3)], 0)
    carried = make("carry")[0]
    for call, message in [
        (
            lambda: table(world.language, lt.Prompt([(0, 1, 2, 3), (0, 1, (2, 3))])),
            "Demonstration 1 has 2 steps",
        ),
        (
            lambda: table(world.language, lt.Prompt([(0, 1, 2)])),
            "3 tokens, but the delimiter follows every 4",
        ),
        (lambda: table(world.language, hidden), "no step table"),
        (lambda: table(world.language, lt.Prompt()), "pass steps="),
        (lambda: world.posterior(lt.Prompt([(0, 6, 0, 0)])), "no task can produce step 0"),
        (lambda: world.answer_log_probs(lt.Prompt([(0, 1, 5, 6)], 0)), "prior probability zero"),
        (lambda: world.posterior(lt.Prompt(query=7)), "not together with its queries"),
        (lambda: world.posterior(lt.Prompt([(0, 6, None, 0)])), "however its hidden steps"),
        (
            lambda: lt.zoo.arithmetic_world(steps=7).posterior(lt.Prompt([(1, *[None] * 6, 0)])),
            "terms",
        ),
        (lambda: table(lt.zoo.arithmetic(), lt.Prompt(), steps=5), "paths have 3"),
        (lambda: world.answer_log_probs(hidden, path=[0, 1, 4]), "out of range"),
        (
            lambda: world.answer_log_probs(lt.Prompt(query=0), step_lengths=2),
            "response has 7 tokens",
        ),
        (lambda: world.as_language(show="answers"), "nearest known name is 'answer'"),
        (lambda: world.as_language(paths=[[0, 1, 2]]), "probability zero"),
        (lambda: lt.zoo.arithmetic().encode(hidden), "hides a step that this language shows"),
        (lambda: carried.as_language(show="answer"), "carry = 0"),
        (lambda: carried.posterior(lt.Prompt([(0, None, 0)] * 30)), r"4\^30 ways"),
        (lambda: lt.paths.World(carried.language, world.prior), "0 to 3, but there are 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="prior must be of type AbstractPrior, not World"):
        lt.paths.separation(world)
    with pytest.raises(TypeError, match=r"Only an lt\.Prompt"):
        table(world.language, "0 1 2 3 ;")


@pytest.mark.parametrize("steps", [3, 40])
def test_a_tiny_leak_is_not_lost_from_the_mismatch(steps, dtype):
    stationary, wide = (
        lt.paths.Stationary([0.5, 0.5], steps),
        lt.paths.Product(np.full((steps, 2), 0.5)),
    )
    mismatch = lt.paths.prior_mismatch(
        *(lt.paths.Mixture(stationary, wide, x) for x in (1e-20, 3e-20))
    )
    assert_close(mismatch / 2e-20, 2 - 4 * 2.0**-steps, dtype)


def test_lemma_31_gives_no_bound_when_the_queries_differ():
    world = two_coins(lt.paths.Stationary([0.5, 0.5], 1))
    tied = lt.paths.World(world.language, world.prior, query_step=0)
    shift = lt.paths.compositional_shift(world, tied, lt.Prompt(query=0))
    assert (shift.prior_mismatch, shift.log_printed_bound) == (0, np.inf)
    assert_close(shift.error, 0.32)


def test_hidden_steps_under_jit_with_a_function_prior():
    world = two_coins(lt.paths.Enumerated(lambda path: path[0] == path[1], 2, 2))
    assert_close(
        jax.jit(lambda: world.posterior(lt.Prompt([((), None, 0)])).marginals)()[0], [0.9, 0.1]
    )


def test_a_path_is_told_by_ids_by_names_or_as_its_language_names_it():
    world, prompt = lt.zoo.arithmetic_world(), lt.Prompt([(1, 2, 4, 0)], query=3)
    by_ids = world.answer_log_probs(prompt, path=[3, 1, 2])
    assert by_ids.argmax() == 2  # 3, 0, 0, 2, where the prompt's own path gives 5.
    for path in ["x+4", "2x", "3x+2"], ["x+4", 1, 2], "x+4 > 2x > 3x+2":
        np.testing.assert_array_equal(world.answer_log_probs(prompt, path=path), by_ids)
    with pytest.raises(ValueError, match="Unknown task 'x-4'"):
        world.answer_log_probs(prompt, path=["x-4", "2x", "3x+2"])
    with pytest.raises(TypeError, match=r"as_language\(\) gives one"):
        lt.sample_prompts(world, jax.random.key(0), 1, 1)
