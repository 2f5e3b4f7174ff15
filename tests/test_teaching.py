"""Choosing demonstrations, with and without repeats, against a search of every prompt."""

import itertools
import math

import numpy as np
import pytest

import lmtheory as lt
from lmtheory._searches import teaching

HEADS = np.array([0.8, 0.5, 0.3])
COINS = lt.NGramTasks(np.stack([HEADS, 1 - HEADS], axis=1), order=0)
POOL = [(0, 0), (1, 1), (0, 1)]


def choose(task=0, pool=POOL, **options):
    language = lt.Language(lt.Delimited(COINS, every=2))
    return lt.theory.choose_demonstrations(language, lt.Prompt(pool, ()), task, **options)


def off(indices, task=0):
    tails = sum(sum(POOL[i]) for i in indices)
    joint = HEADS ** (2 * len(indices) - tails) * (1 - HEADS) ** tails
    return 1 - joint[task] / joint.sum()


def test_repeats_can_teach_what_no_subset_can():
    once, again = choose(size=3), choose(size=3, repeats=True)
    assert (once.indices, again.indices) == ((0, 1, 2), (0, 0, 0))
    np.testing.assert_allclose([once.ambiguity, again.ambiguity], [off((0, 1, 2)), off((0,) * 3)])
    assert again.ambiguity < 0.06 < 0.85 < once.ambiguity


def test_the_result_says_what_was_searched():
    assert choose(size=3).searched == (
        "every choice of 3 in the pool's order, from a pool of 3, without repeats"
    )
    hopeless = choose(target=0.01)
    assert (hopeless.exhaustive, hopeless.reached) == (True, False)
    assert "up to 3" in hopeless.searched
    assert choose(target=0.01, repeats=True).searched == (
        "every choice of up to 5 in the pool's order, from a pool of 3, with repeats"
    )


@pytest.mark.parametrize("task", range(3))
def test_with_repeats_no_sequence_teaches_better(task):
    best = [min(off(x, task) for x in itertools.product(range(3), repeat=n)) for n in range(6)]
    for size, least in enumerate(best):
        lesson = choose(task, size=size, repeats=True)
        assert (len(lesson.indices), lesson.exhaustive) == (size, True)
        np.testing.assert_allclose([lesson.ambiguity, off(lesson.indices, task)], least)
    assert len(choose(task, target=best[4] * 1.0001, repeats=True).indices) == 4


def test_a_greedy_search_is_called_greedy():
    rows = np.array([[0.0, 0.0], [0.0, -1.0]])

    def teach(size, target):
        options = {"repeats": True, "limit": 5, "longest": 9}
        return teaching.teach(lambda x: rows[x].sum(axis=1), 2, 0, size, target, **options)

    for lesson, size, searched in [
        (teach(7, None), 7, "greedy additions up to 7,"),
        (teach(None, 0.01), 5, "every choice of up to 2 in the pool's order and then greedy"),
        (teach(None, 1e-30), 9, "every choice of up to 2 in the pool's order and then greedy"),
    ]:
        assert (lesson.indices, lesson.exhaustive) == ((1,) * size, False)
        assert lesson.searched.startswith(searched)
        assert math.isclose(lesson.ambiguity, 1 / (1 + math.exp(size)))


def test_a_size_past_the_pool_names_repeats():
    with pytest.raises(ValueError, match=r"pool has 3.*repeats=True"):
        choose(size=4)
    with pytest.raises(ValueError, match="pool has 0"):
        choose(pool=[], size=1, repeats=True)
    with pytest.raises(ValueError, match="limit is 256"):
        choose(size=10**9, repeats=True)
