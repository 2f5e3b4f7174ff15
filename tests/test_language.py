"""`Language` beyond the contract suite: text, histories, beliefs, eos, streams and fitting."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from chex import assert_max_traces
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._language import responses
from lmtheory._numerics.logspace import with_x64

from . import oracles
from .families import Urn, assert_close, coins, draw, log


def words(**options):
    tasks = lt.Delimited(coins().tasks, every=2)
    return lt.Language(tasks, vocabulary=["café", "tea"], task_names=["a", "b c"], **options)


def test_every_form_of_text_is_encoded():
    language, prompt = words(), lt.Prompt([("café", "tea"), (1, [0])], ["tea"])
    assert language.vocabulary == ("café", "tea", ";")
    assert language.encode(" cafe\u0301\ttea  ; ").tolist() == [0, 1, 2]
    assert language.encode(prompt).tolist() == [0, 1, 2, 1, 0, 2, 1]
    assert language.encode(["tea", "", [0, 1]]).tolist() == [[1, -1], [-1, -1], [0, 1]]
    assert language.encode([prompt, lt.Prompt(query="tea")]).shape == (2, 7)
    assert language.encode(np.array([["tea"], ["tea tea"]])).shape == (2, 1, 2)
    assert language.encode(np.uint8([1, 0])).dtype == np.int32
    assert language.decode([[0, 1, 2], [1]]) == ["café tea ;", "tea"]
    assert words(delimiter="|").decode(prompt) == "café tea | tea café | tea"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: words().encode(["tea", "tea cafe"]), "sequence 1.*'cafe' at position 1.*'café'"),
        (lambda: words().encode(lt.Prompt([("tea", "te")])), "demonstration 0.*'te'"),
        (lambda: words().encode(lt.Prompt([("tea", None, "tea")])), "hides a step"),
        (lambda: words().encode([["tea", "tea"], ["tea"]]), "Only the time axis"),
        (lambda: words().encode(1), "time axis"),
        (lambda: words(delimiter="tea"), "already in the vocabulary"),
        (lambda: words(delimiter=0), "reset by ';'"),
        (lambda: words(eos=";"), "must differ"),
        (lambda: words().condition(task="b"), "Unknown task 'b'.*'b c'"),
        (lambda: words().sample(jax.random.key(0), 2, 2, [0, 2]), "no task 2"),
        (lambda: words().sample(jax.random.key(0), 3, 2, [0, 1]), "list of 3"),
        (lambda: words().sample(jax.random.key(0), 10**6, 10**6), "1,000,000,000,000 numbers"),
        (lambda: words().posterior([[0]] * 2, history=[[0]] * 3), "do not broadcast"),
        (lambda: words().all_response_log_probs([], 10**9), r"3\^1000000000 responses"),
        (lambda: coins().encode(lt.Prompt([(0, 1)], 0)), "no delimiter"),
        (lambda: coins(vocabulary=["a", "a"]), "2 times"),
        (lambda: coins(vocabulary=["a", "b c"]), "white space"),
        (lambda: coins(vocabulary=["a", "\x1b[31m"]), "control character"),
        (lambda: coins(vocabulary=["a"]), "1 names"),
        (lambda: coins(task_names=["a"]), "1 names for 2"),
        (lambda: coins(prior=[1.0]), "task=2"),
        (lambda: lt.Prompt(["a b"]), "must be a pair"),
        (lambda: lt.Prompt([(None, 1)]), "only a step can be hidden"),
        (lambda: lt.NGramTasks(np.eye(2)), r"P\[None\].*order=0"),
        (lambda: lt.NGramTasks(np.eye(2), order=1), "3 axes"),
        (lambda: lt.NGramTasks([[1, 0], [1]]), "ragged"),
        (lambda: lt.HMMTasks([1, 0], np.eye(2), np.eye(2)), r"initial\[None\]"),
        (lambda: lt.Delimited(coins().tasks), "exactly one"),
        (lambda: lt.Delimited(coins().tasks, every=1, rate=0.5), "exactly one"),
        (lambda: lt.Delimited(coins().tasks, every=0), "at least 1"),
        (lambda: lt.Delimited(coins().tasks, rate=np.nan), "between 0 and 1"),
        (lambda: lt.Delimited(coins().tasks, rate=0.5, token=0), "needs every"),
        (lambda: lt.Delimited(coins().tasks, every=1, token=2), "existing id"),
        (lambda: lt.Delimited(lt.TableTasks([[[1, 0]]]), every=2), "end after 1"),
        (lambda: lt.Language(Urn(jnp.ones((1, 2), int) * 0 + jnp.array([[1, -2]]))), "finite"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_result_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="limit is 1,073,741,824"):
        lt.zoo.markov_pool(4096, 2).posterior_trajectory(np.zeros((1000, 1000), int))


def test_a_family_that_breaks_the_contract_is_refused():
    class Growing(Urn):
        def advance(self, state, token):
            return jnp.concatenate([state, state])

    with pytest.raises(ValueError, match="must keep the state's structure"):
        lt.Language(Growing(jnp.ones((1, 2))))
    with pytest.raises(TypeError, match="must be a family"):
        lt.Language(np.eye(2))
    with pytest.raises(TypeError, match="no hidden states"):
        coins().beliefs([0])


def test_impossible_evidence_survives_pickling():
    error = pickle.loads(pickle.dumps(lt.ImpossibleEvidence("No.", (1,), 2, 3)))
    assert (str(error), error.sequence, error.position, error.token) == ("No.", (1,), 2, 3)


def test_ambiguity_given_a_history():
    case, prior = draw("trigram", zeros=0)
    language = lt.Language(case.tasks(), prior)
    histories, text = language.encode([[0, 1, 2], [2], []]), [1, 1]
    joint = np.array([oracles.joint(case.law(), prior, [*h, *text]) for h in histories])
    expected = 1 - joint.max(axis=1) / joint.sum(axis=1)
    assert_close(language.posterior(text, history=histories).ambiguity, expected)
    traced = jax.jit(lambda h: language.posterior(text, history=h))(histories)
    assert_close(traced.ambiguity, expected)


@given(seed=st.integers(0, 2**32 - 1), text=st.lists(st.integers(0, 2), max_size=12))
def test_ambiguity_obeys_propositions_7_and_8(seed, text):
    case, prior = draw("small-hmm", seed, zeros=0)
    language = lt.Language(case.tasks(), prior)
    before = language.posterior(text)
    after = language.posterior([[0], [1], [2]], history=text)
    weights = np.exp(after.log_evidence - before.log_evidence)
    assert weights @ after.ambiguity <= before.ambiguity + 1e-12
    assert before.ambiguity <= 1 - np.exp(-before.entropy) + 1e-12


@pytest.mark.parametrize("name", ["small-hmm", "sparse-hmm", "edge-hmm"])
def test_beliefs_equal_the_sum_over_hidden_paths(name, dtype):
    case, prior = draw(name)
    language, law = lt.Language(case.tasks(), prior), case.law()
    tokens = tuple(language.sample(jax.random.key(0), 1, 4).tokens[0].tolist())
    beliefs = language.beliefs([*tokens, lt.PAD])
    for row, t in enumerate([0, 1, 2, 3, 4, 4]):
        joint = oracles.joint(law, prior, tokens[:t])
        expected = [p * law.belief(k, tokens[:t]) for k, p in enumerate(joint / joint.sum())]
        assert_close(beliefs[row], expected, dtype)


def test_a_delimiter_resets_the_belief_and_carries_no_evidence():
    language = lt.Language(lt.Delimited(lt.zoo.mess3(a=[0.5, 0.9]).tasks, rate=0.1))
    posterior = language.posterior([0, 0]).probs
    assert_close(language.beliefs([0, 0, 3])[-1], np.outer(posterior, [1 / 3] * 3))


def test_nothing_follows_eos():
    language = coins(vocabulary=["go", "stop"], eos="stop")
    tokens = np.asarray(language.sample(jax.random.key(0), 500, 6).tokens)
    stopped = np.cumsum(tokens == 1, axis=1) - (tokens == 1) > 0
    np.testing.assert_array_equal(tokens == lt.PAD, stopped)
    assert stopped.any()
    assert language.log_prob("go stop") == pytest.approx(np.log(0.09))
    assert language.log_prob("go stop go") == -np.inf
    assert np.isneginf(language.next_log_probs([0, 1, lt.PAD])[2:]).all()
    assert np.isneginf(language.condition("stop").log_probs).all()
    assert lt.kl(language, coins(), "go stop").mask.tolist() == [True, True, False]
    with pytest.raises(lt.ImpossibleEvidence, match="position 2"):
        language.posterior("go stop stop")
    with pytest.raises(lt.ImpossibleEvidence, match="position 2"):
        language.condition("go").extend("stop go")
    assert_close(np.exp(language.all_response_log_probs("", 2)), [[0.41, 0.09], [0, 0.5]])


def test_a_table_ends_its_documents():
    language = lt.Language(lt.TableTasks([[[0.5, 0.5]], [[[1, 0], [0, 1]]]]))
    tokens = np.asarray(language.sample(jax.random.key(0), 50, 4).tokens)
    assert {tuple(row) for row in tokens.tolist()} == {(0, 0, -1, -1), (1, 1, -1, -1)}
    assert language.log_prob([1, 1, 1]) == -np.inf


def test_responses_under_one_task_and_under_the_mixture():
    case, prior = draw("edge-hmm", zeros=0)
    language, law = lt.Language(case.tasks(), prior), case.law()
    answers = oracles.all_sequences(3, 3)
    for task in range(3):
        expected = log([oracles.likelihood(law, task, (0, 1, *y), start=2) for y in answers])
        assert_close(language.all_response_log_probs([0, 1], 3, task=task).ravel(), expected)
        assert_close(language.response_log_prob([0, 1], answers, task=task), expected)
    whole = np.array([oracles.joint(law, prior, (0, 1, *y)).sum() for y in answers])
    assert_close(language.response_log_prob([0, 1], answers), np.log(whole / whole.sum()))
    assert language.all_response_log_probs([[0], [1]], 0).tolist() == [0, 0]


def test_a_large_tree_of_responses_is_walked_in_parts(monkeypatch):
    monkeypatch.setattr(responses, "WORKING_ELEMENTS", 50)
    ones = np.indices([2] * 7).sum(axis=0)
    expected = 0.9 * 0.1**ones * 0.9 ** (7 - ones) + 0.1 * 0.9**ones * 0.1 ** (7 - ones)
    assert_close(coins().all_response_log_probs([0], 7), np.log(expected))


def test_a_task_that_cannot_produce_the_prompt():
    language = lt.Language(lt.NGramTasks([[1, 0], [0.5, 0.5]], order=0))
    with pytest.raises(lt.ImpossibleEvidence, match=r"Task 0 cannot.*position 1"):
        language.response_log_prob([0, 1], [0], task=0)
    assert np.isnan(language.response_log_prob([0, 1], [0], task=0, throw=False))
    assert language.response_log_prob([0], [1], task=0) == -np.inf


def test_a_stream_has_a_fixed_size_and_can_be_scanned_and_branched(compilations):
    language = words()
    stream = language.condition("café tea ;").advance("tea")
    assert_close(stream.posterior.probs, [0.1, 0.9])
    compilations.clear()
    later = stream.advance("tea").advance(";").advance("café").advance(lt.PAD)
    assert not compilations
    assert later.length == 7
    assert jax.tree.map(jnp.shape, later) == jax.tree.map(jnp.shape, stream)
    tokens = language.encode("tea ; café")
    scanned, _ = jax.lax.scan(lambda now, token: (now.advance(token), None), stream, tokens)
    assert_close(scanned.log_probs, later.log_probs)
    assert_close(stream.advance(np.array([0, 1])).posterior.probs[:, 0], [0.5, 1 / 82])
    with pytest.raises(lt.ImpossibleEvidence, match=r"';'.*position 4 of sequence 1"):
        stream.advance(np.array([0, 2]))


@pytest.mark.slow
def test_samples_take_named_tasks_and_do_not_depend_on_the_precision():
    key = jax.random.key(3)
    assert words().sample(key, 2, 3, "b c").tasks.tolist() == [1, 1]
    assert words().sample(key, 2, 3, ["b c", 0]).tasks.tolist() == [1, 0]
    wide = lt.zoo.mess3(a=[0.6, 0.9]).sample(key, 20, 20)
    with with_x64(False):
        narrow = lt.zoo.mess3(a=[0.6, 0.9]).sample(key, 20, 20)
    jax.tree.map(np.testing.assert_array_equal, wide, narrow)


def test_a_large_vocabulary_is_sampled_in_proportion():
    probs = np.zeros((1, 300))
    probs[0, [7, 150, 298]] = 0.2, 0.3, 0.5
    tokens = lt.Language(lt.NGramTasks(probs)).sample(jax.random.key(0), 100, 100).tokens
    values, counts = np.unique(tokens, return_counts=True)
    assert values.tolist() == [7, 150, 298]
    np.testing.assert_allclose(counts / 10_000, [0.2, 0.3, 0.5], atol=0.02)


def test_languages_of_one_shape_share_a_trace_and_can_be_mapped_over():
    @jax.jit
    @assert_max_traces(n=1)
    def first_task(language):
        return language.posterior([0]).probs[0]

    assert_close([first_task(coins(prior=[p, 1 - p])) for p in (0.5, 0.1)], [0.9, 0.5])
    mapped = jax.vmap(lambda p: coins(prior=[p, 1 - p]).posterior([0]).probs[0])
    assert_close(mapped(jnp.array([0.5, 0.1])), [0.9, 0.5])


def test_methods_go_straight_into_jit():
    first, again, other = (jax.jit(x.log_prob) for x in [*[coins()] * 2, coins(prior=[1, 0])])
    assert_close(eqx.filter_jit(coins().log_prob)(jnp.array([0])), np.log(0.5))
    results = jax.jit(lambda x: (first(x), again(x), other(x)))(jnp.array([0]))
    assert_close(results, np.log([0.5, 0.5, 0.9]))


@jax.numpy_dtype_promotion("standard")  # Optax needs it.
@pytest.mark.slow
def test_tables_and_prior_can_be_fitted_by_gradient():
    tokens = coins(prior=[0.25, 0.75]).sample(jax.random.key(0), 2000, 16).tokens

    def build(logits):
        rows, prior = jax.tree.map(jax.nn.softmax, logits)
        return lt.Language(lt.NGramTasks(rows, order=0), prior)

    optimizer = optax.adam(0.1)

    @jax.jit
    def step(logits, state):
        gradient = jax.grad(lambda logits: -build(logits).log_prob(tokens).mean())(logits)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(logits, updates), state

    logits = jnp.eye(2), jnp.zeros(2)
    state = optimizer.init(logits)
    for _ in range(200):
        logits, state = step(logits, state)
    np.testing.assert_allclose(build(logits).prior, [0.25, 0.75], atol=0.03)
    np.testing.assert_allclose(build(logits).tasks.transitions[:, 0], [0.9, 0.1], atol=0.01)


def test_summaries_have_finite_gradients_beside_a_ruled_out_task_and_an_impossible_sequence():
    language = lt.Language(lt.NGramTasks([[1, 0, 0], [0.5, 0.5, 0], [0.2, 0.8, 0]], order=0))

    def objective(language):
        end = language.posterior_trajectory([[0, 1], [2, 0]])
        return (end.entropy + end.log_ambiguity + end.log_evidence + end.probs[..., 0])[0, -1]

    gradient = eqx.filter_grad(objective)(language)
    assert np.isfinite(gradient.tasks.log_rows).all()
    assert np.abs(gradient.log_prior).max() > 0.1


def test_gradients_at_the_edges_of_their_range():
    def opening(logits):
        tasks = lt.NGramTasks(np.full((1, 2, 2, 2), 0.5), jax.nn.softmax(logits).reshape(1, 2, 2))
        return lt.Language(tasks).log_prob([0, 1, 0])

    def carried(carry):
        chain = lt.NGramTasks([[[0.9, 0.1], [0.2, 0.8]]])
        return lt.Language(lt.Delimited(chain, every=1, carry=carry)).log_prob([0, 2, 0])

    assert_close(jax.jit(jax.grad(opening))(np.array([0, 0, -400.0, -400])), [-0.5, 0.5, 0, 0])
    assert_close(jax.jit(jax.vmap(jax.grad(carried)))(np.array([0, 0.5, 1])), [0, 0.4 / 0.7, 0])


def test_a_mapping_is_not_a_vocabulary():
    with pytest.raises(TypeError, match="in order, not a dict"):
        coins(vocabulary={"T": 1, "H": 0})


def test_a_misspelt_token_is_found_in_a_large_vocabulary():
    words = [f"word{index}" for index in range(30_000)]
    words.insert(20_000, "physicist")
    language = lt.Language(lt.NGramTasks(np.full((1, 30_001), 1 / 30_001)), vocabulary=words)
    with pytest.raises(ValueError, match="nearest known name is 'physicist'"):
        language.encode("Physisist")


def test_a_sample_stands_for_its_tokens():
    language = lt.zoo.markov_pool(2, 3)
    sample = language.sample(jax.random.key(0), 2, 2)
    assert_close(language.log_prob(sample), language.log_prob(sample.tokens))


def test_posteriors_print_their_values():
    language = lt.Language(lt.NGramTasks([[0.5, 0.5]] * 2, order=0), [0.375, 0.625])
    assert "[0.375, 0.625]" in repr(language.posterior([0]))
    text = repr(lt.paths.Product([[0.375, 0.625]]).posterior(np.zeros((1, 2))))
    assert "[0.375, 0.625]" in text
    assert "_prior" not in text
