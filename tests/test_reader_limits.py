"""What the reader refuses: a text past its greatest length, and work in a forked process."""

import multiprocessing

import jax
import numpy as np
import pytest

import lmtheory as lt

from .families import assert_close, coins

SHORT = lt.Language(lt.DirichletTasks(2, 0, 1.0, max_length=4))


@pytest.mark.parametrize(
    "call",
    [
        lambda: SHORT.log_prob([0] * 5),
        lambda: SHORT.response_log_prob([0] * 3, [1, 1]),
        lambda: SHORT.response_log_prob([0] * 3, [[1], [1, 1]], throw=False),
        lambda: SHORT.all_response_log_probs([0] * 3, 2),
        lambda: SHORT.posterior([1, 1], history=[0] * 3),
        lambda: SHORT.condition([0] * 3).extend([1, 1]),
        lambda: SHORT.condition([0] * 4).advance(1, throw=False),
    ],
)
def test_every_way_past_the_greatest_length_gives_one_error(call):
    with pytest.raises(ValueError, match=r"5 tokens, and these tasks allow 4\. Raise max_length"):
        call()


def test_each_text_may_reach_the_greatest_length():
    # The longest prompt and the longest response belong to different texts.
    found = SHORT.response_log_prob([[0, 0, 0], [0]], [[1], [1, 1, 1]])
    assert_close(found, np.log([1 / 5, 1 / 3 * 2 / 4 * 3 / 5]))
    assert SHORT.condition([0] * 4).advance(lt.PAD).length == 4


def test_each_call_of_with_execution_changes_only_what_it_is_given():
    def same(first, second):
        return jax.tree.structure(first) == jax.tree.structure(second)

    small = coins().with_execution(memory_budget=64)
    both = coins().with_execution(memory_budget=64, parallel_in_time=True)
    assert not same(small, both)
    assert same(small.with_execution(parallel_in_time=True), both)
    assert same(both.with_execution(memory_budget=64).with_execution(), both)
    assert same(both.with_execution(parallel_in_time=None), small)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="No fork here.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_to_spawn_and_can_still_encode():
    language, source, key = coins(), lt.markov.Source([0.5, 0.5]), jax.random.key(0)
    stream = SHORT.condition([0] * 3)
    calls = [
        lambda: language.encode("0 1").tolist(),
        lambda: language.sample(key, 3, 5),
        lambda: language.posterior([0, 1]),
        lambda: language.condition([0, 1], task=1),
        lambda: stream.advance(0),
        lambda: source.sample(key, 3, 5),
    ]
    ours, theirs = multiprocessing.Pipe()

    def work():
        for call in calls:
            try:
                theirs.send(repr(call()))
            except RuntimeError as error:
                theirs.send(str(error))

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    try:
        answers = []
        while len(answers) < len(calls) and ours.poll(60):
            answers.append(ours.recv())
    finally:
        worker.kill()
        worker.join()
    assert answers[0] == "[0, 1]"
    assert ['"spawn"' in answer for answer in answers[1:]] == [True] * 5
    assert stream.advance(0).length == 4  # The parent goes on.


def test_a_token_after_eos_is_refused_with_that_cause():
    language = lt.Language(lt.NGramTasks([[0.5, 0.5]]), eos=1)
    with pytest.raises(lt.ImpossibleEvidence, match=r"position 2 .* text has ended with eos"):
        language.posterior([0, 1, 0])
