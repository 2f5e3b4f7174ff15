"""Several delimiters, queries that depend on the whole path, and responses that end with eos."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from . import families, oracles
from .families import TASKS, assert_close, laws, log
from .test_path_worlds import PATHS, Oracle, make

slow = pytest.mark.slow
KEY = jax.random.key(0)
COINS = lt.NGramTasks([[0.9, 0.1], [0.2, 0.8]], order=0)


@pytest.mark.parametrize("options", [{"every": 2}, {"every": 1, "carry": 0.5}], ids=str)
def test_several_delimiters_follow_their_definition(options, tmp_path):
    inner = families.ngram(np.random.default_rng(0), 1, 0.0)
    case = families.delimited(inner, kinds=[0.25, 0.0, 0.75], **options)
    language, law = lt.Language(case.tasks(), vocabulary=["a", "b", "c"]), case.law()
    assert language.vocabulary[3:] == (";", ";2", ";3")
    tokens = np.array(oracles.all_sequences(6, 4))
    expected = [[oracles.likelihood(law, task, x) for task in range(TASKS)] for x in tokens]
    lt.save(language, tmp_path / "saved")
    assert_close(lt.load(tmp_path / "saved").task_log_likelihoods(tokens), log(expected))


def test_a_prompt_chooses_its_delimiters_and_they_carry_no_evidence():
    tasks = lt.Delimited(COINS, every=2, kinds=[0.75, 0.25])
    language = lt.Language(tasks, vocabulary=["H", "T", ";", "|"])
    shown = [("H", "H"), ("H", "T")]
    plain, mixed = lt.Prompt(shown, "H"), lt.Prompt(shown, "H", delimiters=["|", ";"])
    assert language.decode(mixed) == "H H | H T ; H"
    assert language.decode(lt.Prompt(shown, "H", delimiters=3)) == "H H | H T | H"
    assert_close(language.log_prob(plain) - language.log_prob(mixed), np.log(3))
    first, second = (lt.theory.check_icl(language, x, 1) for x in (plain, mixed))
    assert second.applies
    assert_close([second.error, second.bound], [first.error, first.bound])
    for given, cause in [("H", "reset by ';' or '|'"), ("; |", "one token"), ("!", "delimiter 0")]:
        with pytest.raises(ValueError, match=cause):
            language.encode(lt.Prompt(shown, delimiters=given))
    with pytest.raises(ValueError, match="1 delimiters for 2"):
        lt.Prompt(shown, delimiters=[";"])
    with pytest.raises(ValueError, match="cannot go with token"):
        lt.Delimited(COINS, every=1, token=0, kinds=[0.5, 0.5])
    with pytest.raises(ValueError, match="must differ"):
        lt.Language(tasks, eos=3)


def test_a_check_measures_each_delimiter_that_the_prompt_uses():
    """Token 2 starts a chain afresh, and token 3 does not."""
    rng = np.random.default_rng(0)
    rows = laws(rng, 2, 4, 4, zeros=0)
    language = lt.Language(lt.NGramTasks(rows, rows[:, 2]), delimiter=2)
    leaks = [
        lt.theory.check_icl(language, lt.Prompt([(0, 1)] * 2, 0, delimiters=x), 1).constants
        for x in (2, [2, 3])
    ]
    assert_close(leaks[0]["history_leak"], 0)
    assert_close(leaks[1]["history_leak"], np.abs(np.log(rows[:, 3] / rows[:, 2])).max())


def test_several_delimiters_in_a_file(tmp_path):
    path = tmp_path / "coins.toml"
    path.write_text(
        'family = "ngram"\norder = 0\nvocabulary = ["H", "T"]\n'
        '[delimited]\nevery = 1\nkinds = {";" = "1/4", "|" = 0.75}\n'
        "[tasks.fair]\ntransitions = [0.5, 0.5]\n"
    )
    assert_close(lt.load(path).log_prob("H | T ;"), np.log(0.5 * 0.75 * 0.5 * 0.25))


class WholePath(Oracle):
    def likelihood(self, examples, path):
        self.query_probs = np.broadcast_to(self.by_path[path], (TASKS, TASKS))
        return super().likelihood(examples, path)


def tied_to_paths(kind, function):
    world, oracle = make(kind)
    table = laws(np.random.default_rng(2), TASKS, TASKS, TASKS)
    oracle.__class__, oracle.by_path = WholePath, table
    law = (lambda path: jnp.asarray(table)[path[0], path[1]]) if function else table
    return lt.paths.World(world.language, world.prior, query_step="all", query_probs=law), oracle


@slow
@pytest.mark.parametrize(("kind", "function"), [("reset", False), ("carry", True)])
def test_queries_that_depend_on_the_whole_path(kind, function, tmp_path):
    world, oracle = tied_to_paths(kind, function)
    for step in (None, (0,)):
        prompt = lt.Prompt([((0,), step, (1,)), ((1,), (2,), (0,))], (2,))
        joint = oracle.joint([*prompt.demonstrations, (prompt.query,)])
        posterior = world.posterior(prompt)
        assert_close(posterior.log_evidence, np.log(joint.sum()))
        assert_close(posterior.log_prob(PATHS), log(joint / joint.sum()))
        assert_close(world.all_response_log_probs(prompt), log(oracle.responses(prompt)))
    traced = jax.jit(lambda world: world.posterior(prompt).log_evidence)(world)
    assert_close(traced, np.log(joint.sum()))

    lt.save(world.as_language(paths=PATHS), tmp_path / "language")
    language = lt.load(tmp_path / "language")
    assert_close(language.task_log_likelihoods(prompt) + language.log_prior, log(joint))
    assert_close(language.posterior_trajectory(prompt).log_probs[-1], log(joint / joint.sum()))
    if function:
        with pytest.raises(TypeError, match="query_probs is a function"):
            lt.save(world, tmp_path / "world")
        return
    lt.save(world, tmp_path / "world")
    assert_close(lt.load(tmp_path / "world").posterior(prompt).log_evidence, np.log(joint.sum()))
    hidden = lt.Prompt([((0,), None, (1,))], (2,))
    answers = world.as_language(paths=PATHS, show="answer")
    joint = oracle.joint([*hidden.demonstrations, (hidden.query,)])
    assert_close(answers.task_log_likelihoods(hidden) + answers.log_prior, log(joint))


@slow
def test_a_query_that_reveals_the_parity_separates_the_paths():
    """The first token of an example names its task, and the others are noisy coins."""
    rows = np.broadcast_to(np.array([[0.9, 0.1], [0.1, 0.9]])[:, None], (2, 2, 2))
    language = lt.Language(lt.Delimited(lt.NGramTasks(rows, np.eye(2)), every=4))
    world = lt.paths.World(
        language,
        lt.paths.Product(np.full((3, 2), 0.5)),
        query_step="all",
        query_probs=lambda path: jax.nn.one_hot(path.sum() % 2, 2),
    )
    prompt = lt.Prompt([(0, 0, 1, 1)], 0)
    assert world.feasible(prompt).tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
    check = lt.theory.check_path_inference(world, prompt)
    assert check.constants["separation"] == check.constants["nearest_rival"] == 2
    assert_close(world.posterior(prompt).ambiguity, 3 / 84)
    assert check.applies
    assert check.total_variation <= check.certificate <= check.bound < 0.04
    shift = lt.theory.check_compositional_shift(world, prompt)
    assert_close(shift.constants["prior_mismatch"], 3 / 8 + 3 / 8)
    assert shift.holds
    with pytest.raises(lt.ImpossibleEvidence, match="not together with its queries"):
        world.posterior(lt.Prompt([(0, 0, 1, 1)], 1))


def test_bad_laws_of_queries():
    language, prior = lt.Language(COINS, delimiter=0), lt.paths.Product(np.full((2, 2), 0.5))
    for options, cause in [
        ({"query_step": "all"}, "needs query_probs"),
        ({"query_step": "each"}, "must be 'all'"),
        ({"query_probs": lambda path: path}, 'pass query_step="all"'),
        ({"query_step": "all", "query_probs": np.eye(2)}, "each of the 2 steps"),
        ({"query_step": "all", "query_probs": jnp.sum}, r"must return \[task=2\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lt.paths.World(language, prior, **options)
    world = lt.paths.World(language, prior, query_step="all", query_probs=lambda _: jnp.ones(2))
    with pytest.raises(ValueError, match="sums to 2"):
        world.posterior(lt.Prompt([(0, 0, 0)]))
    with pytest.raises(ValueError, match="one prompt at a time"):
        world.posterior([lt.Prompt([(0, 0, 0)])])


def ending(kind):
    """Token 0 is eos. The oracle's steps cannot write it before the last example."""
    world, oracle = make(kind, every=4)
    old = world.language
    language = lt.Language(old.tasks, old.prior, delimiter=old.delimiter, eos=0)
    whole = oracle.likelihood

    def likelihood(examples, path):
        if any(0 in part for example in examples[:-1] for part in example):
            return 0.0
        last = list(itertools.chain(*examples[-1]))
        end = last.index(0) + 1 if 0 in last else len(last)
        places = np.cumsum([0, *map(len, examples[-1])])
        cut = [tuple(last[a : min(b, end)]) for a, b in itertools.pairwise(places)]
        return 0.0 if any(last[end:]) else whole([*examples[:-1], cut], path)

    oracle.likelihood = likelihood
    return lt.paths.World(language, world.prior), oracle


@slow
@pytest.mark.parametrize("kind", ["reset", "carry"])
def test_responses_that_end_with_eos(kind, tmp_path):
    world, oracle = ending(kind)
    lt.save(world, tmp_path / "world")
    world, options = lt.load(tmp_path / "world"), {"step_lengths": (1, 2)}
    for steps in [((2,), None), ((1,), (2, 1))]:
        prompt = lt.Prompt([((1,), *steps)], (2,))
        expected = oracle.responses(prompt, (1, 2))
        assert expected[0, 0, 0] > 0
        assert_close(world.all_response_log_probs(prompt, **options), log(expected))
    language = world.as_language(**options)
    assert_close(language.all_response_log_probs(prompt, 3), log(expected))
    check = lt.theory.check_path_inference(world, prompt, language, **options)
    assert check.terms["pretraining"] < 1e-15
    assert 0 < check.total_variation <= min(check.certificate, check.bound)
    with pytest.raises(lt.ImpossibleEvidence):
        world.posterior(lt.Prompt([((1,), (1,), (2, 0))]))
    if kind == "reset":
        hidden = lt.Prompt([((1,), None, (2, 1))], (2,))
        answers = world.as_language(show="answer", **options).all_response_log_probs(hidden, 2)
        assert_close(answers, log(oracle.responses(hidden, (1, 2)).sum(axis=0)))
        with pytest.raises(ValueError, match="hidden last step"):
            world.as_language(show=[0], **options)
        with pytest.raises(ValueError, match="eos can end a text"):
            lt.theory.ambiguity_bounds(language, 1)
