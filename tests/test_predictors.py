"""Users' own predictors, and comparisons between things that name their tokens."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import lmtheory as lt

from .families import assert_close, laws

KEY = jax.random.key(0)
CHAINS = laws(np.random.default_rng(0), 2, 3, 3, zeros=0)
LANGUAGE = lt.Language(lt.NGramTasks(CHAINS), delimiter=2)
LOGITS = np.random.default_rng(1).normal(size=(4, 3))
TWIN = lt.Language(lt.NGramTasks(np.exp(log_softmax(LOGITS[None, :3], -1)), [np.full(3, 1 / 3)]))


class Strict:
    """A bigram model that, like a PyTorch one, takes a 2-D batch of valid ids and nothing else."""

    def __init__(self, longest=100, total=1.0):
        self.longest, self.total = longest, total

    def next_log_probs(self, tokens):
        ids = np.pad(tokens, ((0, 0), (1, 0)), constant_values=3)
        if ids.min() < 0 or tokens.shape[1] > self.longest:
            raise IndexError("index out of range in self")
        return log_softmax(np.where(ids[..., None] == 3, 0, LOGITS[ids]), -1) + np.log(self.total)


class Bigram(eqx.Module):
    logits: jax.Array

    def next_log_probs(self, tokens):
        ids = jnp.pad(tokens, ((0, 0), (1, 0)), constant_values=3)
        rows = self.logits.at[ids].get(mode="fill", wrap_negative_indices=False)
        gain = self.logits[3, 0] / LOGITS[3, 0]  # 1 at first. A NaN row would spoil its gradient.
        return jax.nn.log_softmax(gain * rows * (ids[..., None] != 3).astype(rows.dtype))


@pytest.mark.parametrize(
    "texts",
    ["0 1 1", "", ["0 1 2 1", "", "2"], np.zeros((2, 3, 4), int), np.zeros((0, 4), int)],
    ids=["one", "empty", "ragged", "3-D", "no texts"],
)
def test_a_users_predictor_gets_a_plain_batch(texts):
    expected = lt.kl(LANGUAGE, TWIN, texts)
    assert_close(lt.kl(LANGUAGE, Strict(), texts).nats, expected.nats)
    traced = jax.jit(lambda x: lt.kl(LANGUAGE, Bigram(jnp.asarray(LOGITS)), x).nats)
    assert_close(traced(LANGUAGE.encode(texts)), expected.nats)


def test_every_evaluation_gives_it_a_plain_batch_no_longer_than_it_needs():
    assert_close(lt.exact_error(LANGUAGE, Strict(3), 3)[:5], lt.exact_error(LANGUAGE, TWIN, 3)[:5])
    prompt = lt.Prompt([(0, 1)], 0)
    found, expected = (lt.theory.check_icl(LANGUAGE, prompt, 2, x) for x in (Strict(5), TWIN))
    assert_close(found.error, expected.error)
    assert_close(lt.kl(Strict(), Strict(), [[0, 1], [2]]).mean(), 0.0)


def test_a_wrapped_language_is_not_asked_about_what_stands_for_padding():
    language = lt.Language(lt.NGramTasks([[[0, 1], [0.5, 0.5]]]))  # 0 never follows 0.

    class Wrapped:
        next_log_probs = staticmethod(language.next_log_probs)

    assert_close(lt.kl(language, Wrapped(), ["0 1 1 0", "0", ""]).nats, np.zeros((3, 5)))


def test_a_users_model_is_trained_without_seeing_padding():
    corpus = [[0, 1, 1, 2], [1], [2, 0]]
    run = lt.nn.train(Bigram(jnp.asarray(LOGITS)), corpus, steps=20, key=KEY, progress=False)
    assert run.losses[-1] < run.losses[0]


@pytest.mark.parametrize("total", [1.025, 0.975])
def test_rows_that_nearly_sum_to_one_are_normalised(total):
    texts = np.array([[0, 1, 2]])
    assert_close(lt.kl(TWIN, Strict(total=total), texts).nats, np.zeros((1, 4)))
    assert_close(lt.kl(Strict(total=total), TWIN, texts).nats, np.zeros((1, 4)))
    assert_close(lt.exact_error(Strict(total=total), TWIN, 2).sup, 0.0)


def coin(*names, **options):
    law = [[0.9, 0.1] if names[0] != "T" else [0.1, 0.9]]
    tasks = lt.Delimited(lt.NGramTasks(law, order=0), every=2)
    return lt.Language(tasks, vocabulary=names, **options)


def source(language):
    return lt.markov.Source(np.full((3, 3), 1 / 3), vocabulary=language.vocabulary)


def trained(first, second):
    model = Bigram(jnp.asarray(LOGITS))
    lt.nn.train(model, first, reference=second, length=2, steps=1, key=KEY, progress=False)


def worlds(*languages):
    return [lt.paths.World(x, lt.paths.Product([[1.0]])) for x in languages]


PROMPT = lt.Prompt([(0, 0)], 0)
COMPARISONS = {
    "kl": lambda a, b: lt.kl(a, b, [0, 1]),
    "exact_error": lambda a, b: lt.exact_error(a, b, 1),
    "curves": lambda a, b: lt.few_shot_curves(a, lt.sample_prompts(a, KEY, 2, 1), b),
    "check_icl": lambda a, b: lt.theory.check_icl(a, PROMPT, 1, b),
    "check_pretraining": lambda a, b: lt.theory.check_pretraining(a, [[0, 1]], b),
    "train": trained,
    "evidence_shift": lambda a, b: lt.paths.evidence_shift(a, b, 1),
    "compositional_shift": lambda a, b: lt.paths.compositional_shift(*worlds(a, b), PROMPT),
    "risk": lambda a, b: lt.markov.risk(source(a), b, 1),
    "empirical_risk": lambda a, b: lt.markov.empirical_risk(
        lt.markov.windows([[0, 1]], 1), b, source=source(a)
    ),
    "from_predictor": lambda a, b: lt.markov.Source.from_predictor(b, 1, vocabulary=a.vocabulary),
}


@pytest.mark.parametrize("name", COMPARISONS)
def test_one_name_with_two_ids_is_refused(name):
    with pytest.raises(ValueError, match=r"The token '[HT]' has the id \d in .* and \d in "):
        COMPARISONS[name](coin("H", "T"), coin("T", "H"))


def test_names_that_do_not_overlap_go_by_position():
    assert lt.kl(coin("H", "T"), coin("heads", "tails"), [0, 1]).mean() == 0


def test_one_task_name_with_two_ids_is_refused():
    first, second = (lt.Language(lt.NGramTasks(CHAINS), task_names=list(x)) for x in ("ab", "ba"))
    with pytest.raises(ValueError, match="The task 'b' has the id 1"):
        lt.paths.evidence_shift(first, second, 1)


def test_a_predictor_in_place_of_the_language_is_named():
    model = Bigram(jnp.asarray(LOGITS))
    with pytest.raises(TypeError, match="DirichletPredictor is a predictor"):
        lt.nn.train(model, lt.DirichletPredictor(3, 1, 1.0), length=2, steps=1, key=KEY)
