"""`generate`, for every kind of predictor."""

import itertools
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import lmtheory as lt

from .families import Urn

KEY = jax.random.key(3)
PROMPTS = [[0, 1, 2, 2], [], [1], [2, 0]]


def hmm():
    rng = np.random.default_rng(0)
    shapes = (3, (2,)), (3, (2, 3)), (3, (2, 3))
    return lt.Language(lt.HMMTasks(*(rng.dirichlet(np.ones(n), size) for n, size in shapes)))


def model(kind=lt.nn.Transformer, room=12, **options):
    made = kind(3, room, width=8, depth=1, key=KEY, dtype=jnp.float64, **options)
    return eqx.tree_at(lambda x: x.unembedding, made, 8 * made.unembedding)


def opaque(predictor):
    return SimpleNamespace(next_log_probs=predictor.next_log_probs)


def greedy_by_hand(predictor, prompt, length):
    text = list(prompt)
    for _ in range(length):
        text.append(int(np.argmax(predictor.next_log_probs(np.array(text, int))[-1])))
    return text[len(prompt) :]


PREDICTORS = {
    "reader": hmm,
    "transformer": lambda: model(heads=2),
    "gru": lambda: model(lt.nn.Recurrent, cell="gru"),
    "linear": lambda: model(lt.nn.Recurrent, cell="linear"),
    "own family": lambda: lt.Language(Urn(jnp.array([[1.0, 2.1, 0.7], [3.3, 1.2, 1.9]]))),
    "growing state": lambda: lt.Language(lt.DirichletTasks(3, 2, [0.3, 0.9])),
    "baseline": lambda: lt.DirichletPredictor(3, 1, 0.5),
}
QUICK = "reader", "transformer"
EVERY = [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in PREDICTORS]


@pytest.mark.parametrize("name", EVERY)
def test_a_cache_changes_no_token(name):
    predictor = PREDICTORS[name]()
    greedy = lt.generate(predictor, KEY, PROMPTS, 5, temperature=0)
    assert greedy.tolist() == [greedy_by_hand(predictor, x, 5) for x in PROMPTS]
    drawn = lt.generate(predictor, KEY, PROMPTS, 5, temperature=1.5)
    assert drawn.dtype == jnp.int32
    assert drawn.tolist() != greedy.tolist()
    plain = lt.generate(opaque(predictor), KEY, PROMPTS, 5, temperature=1.5)
    assert plain.tolist() == drawn.tolist()


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_the_draws_follow_the_tempered_law_of_each_token(temperature):
    language, num = hmm(), 20_000
    drawn = np.asarray(lt.generate(language, KEY, [[1, 0]] * num, 3, temperature=temperature))
    ways = np.array(list(itertools.product(range(3), repeat=3)))
    rows = np.exp(language.next_log_probs(np.hstack([[[1, 0]] * 27, ways]))[:, 2:5] / temperature)
    rows = rows / rows.sum(axis=-1, keepdims=True)
    law = np.take_along_axis(np.asarray(rows), ways[..., None], 2).prod(axis=(1, 2))
    seen = np.bincount(drawn @ [9, 3, 1], minlength=27)
    assert stats.chisquare(seen, num * law).pvalue > 1e-3
    assert stats.chisquare(seen).pvalue < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reader", "transformer", "baseline"])
def test_a_trace_and_a_small_budget_change_no_token(name, monkeypatch):
    predictor, prompts = PREDICTORS[name](), hmm().encode(PROMPTS * 3).reshape(2, 6, 4)
    wanted = lt.generate(predictor, KEY, prompts, 4, eos=2)
    assert wanted.shape == (2, 6, 4)
    traced = eqx.filter_jit(lt.generate)(predictor, KEY, jnp.asarray(prompts), 4, eos=2)
    closed = jax.jit(lambda key: lt.generate(predictor, key, prompts, 4, eos=2))(KEY)
    for budget in "room", "cache":
        monkeypatch.setattr(lt.extend.Execution, budget, property(lambda _: 300))
    for found in traced, closed, lt.generate(predictor, KEY, prompts, 4, eos=2):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
def test_one_key_draws_alike_in_both_precisions_and_as_a_model_samples(dtype):
    assert (
        lt.generate(hmm(), KEY, [0], 8).tolist() == lt.generate(opaque(hmm()), KEY, [0], 8).tolist()
    )
    network = lt.nn.Transformer(3, 12, width=8, depth=1, heads=2, key=KEY)
    np.testing.assert_array_equal(
        network.sample(KEY, 4, 5, prompt=PROMPTS), lt.generate(network, KEY, PROMPTS, 5)
    )


@pytest.mark.parametrize("wrap", [lambda x: x, opaque], ids=["reader", "opaque"])
def test_a_text_ends_at_eos(wrap):
    cycle = lt.NGramTasks(np.roll(np.eye(3), 1, axis=1)[None], initial=[[1, 0, 0]])
    prompts = [[], [0, 1], [0, 1, 2], [0, 1, 2, 0]]
    found = lt.generate(wrap(lt.Language(cycle)), KEY, prompts, 4, eos=2)
    assert found.tolist() == [[0, 1, 2, -1], [2, -1, -1, -1], [-1] * 4, [1, 2, -1, -1]]
    own = lt.generate(wrap(lt.Language(cycle, eos=2)), KEY, prompts[:3], 4)
    assert own.tolist() == found.tolist()[:3]


def test_a_reader_takes_names_and_stops_at_one():
    language = lt.zoo.einstein()
    prompt = lt.Prompt([("Curie was", "Polish")], query="Einstein was")
    found = lt.generate(language, KEY, prompt, 4, temperature=0, eos=";")
    assert language.decode(found) == "German ;"
    assert lt.generate(language, KEY, prompt, 0).shape == (0,)
    assert lt.generate(language, KEY, np.zeros((0, 3), int), 2).shape == (0, 2)


@pytest.mark.slow
def test_the_reader_and_a_recurrent_model_read_no_token_twice():
    def loops(jaxpr, times=1):
        """The most turns of any operation."""
        inner = (
            loops(getattr(x, "jaxpr", x), times * each.params.get("length", 1))
            for each in jaxpr.eqns
            for x in each.params.values()
            if hasattr(getattr(x, "jaxpr", x), "eqns")
        )
        sizes = (x.aval.size for each in jaxpr.eqns for x in each.outvars)
        return max([*inner, times * max(sizes, default=0)])

    for predictor in hmm(), model(lt.nn.Recurrent, room=10**5, cell="lstm"):
        work = [
            loops(jax.make_jaxpr(lambda k, n=n, p=predictor: lt.generate(p, k, [0], n))(KEY).jaxpr)
            for n in (4000, 8000)
        ]
        assert 1.9 < work[1] / work[0] < 2.1


def test_bad_input_is_refused_with_the_remedy():
    certain = lt.Language(lt.NGramTasks([[1, 0]]), vocabulary=["a", "b"])
    with pytest.raises(
        lt.ImpossibleEvidence, match=r"'b'.*position 1 of sequence 1.*Change"
    ) as error:
        lt.generate(certain, KEY, ["a", "a b"], 2)
    assert "throw" not in str(error.value)
    with pytest.raises(lt.ImpossibleEvidence):
        lt.generate(certain, KEY, "a b", 2, eos="b")
    network = model(heads=2, room=4)
    for call, kind, message in [
        (lambda: lt.generate(network, KEY, [0, 1], 4), ValueError, "read 5.*is 4. Shorten"),
        (lambda: lt.generate(network, KEY, "0 1", 1), TypeError, "language.encode"),
        (lambda: lt.generate(network, KEY, [3], 1), ValueError, "outside the vocabulary"),
        (lambda: lt.generate(network, KEY, [0], 1, eos=3), ValueError, "eos is 3"),
        (lambda: lt.generate(network, KEY, [0], 1, eos="."), TypeError, "eos as an id"),
        (lambda: lt.generate(certain, KEY, "a", 1, temperature=-1), ValueError, "temperature"),
        (lambda: lt.generate(certain, [0], KEY, 1), TypeError, "random key"),
        (lambda: lt.generate(certain, KEY, "a", 10**10), ValueError, "write fewer tokens"),
        (lambda: lt.generate(certain.next_log_probs, KEY, [0], 1), TypeError, "itself"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_a_law_of_nan_is_never_written_as_padding():
    broken = SimpleNamespace(next_log_probs=lambda x: np.full((len(x), x.shape[1] + 1, 2), np.nan))
    with pytest.raises(ValueError, match="holds NaN as it continues sequence 0"):
        lt.generate(broken, KEY, [[0]], 2)
