"""Associative recall and RegBench, with their evaluations."""

import jax
import numpy as np
import pytest

import lmtheory as lt

from .families import assert_close

KEY = jax.random.key(0)


def uniform(probs):
    return lt.Language(lt.NGramTasks([np.array(probs) / np.sum(probs)], order=0))


def test_recall_rises_from_chance_as_it_should():
    language = lt.zoo.recall(6, 4)
    prompts = lt.sample_prompts(language, KEY, 4000, 16)
    table = lt.few_shot_curves(language, prompts, confidence=0.999)
    wanted = 1 - (5 / 6) ** table["demonstrations"] * 3 / 4
    assert (table["accuracy_low"] <= wanted).all()
    assert (wanted <= table["accuracy_high"]).all()
    blind = lt.few_shot_curves(language, prompts, uniform([1] * 9 + [2]), confidence=0.999)
    assert (blind["accuracy_low"] <= 1 / 4).all()
    assert (blind["accuracy_high"] >= 1 / 4).all()


def test_recall_has_prompts_and_answers_with_no_delimiter():
    language = lt.zoo.recall(3, 2)
    prompts = lt.sample_prompts(language, KEY, 2, 3)
    np.testing.assert_array_equal(language.encode(prompts[1]), prompts.tokens()[1])
    assert language.encode(lt.Prompt([("k0", "v1"), ("k2", "v0")], "k0")).tolist() == [
        0,
        4,
        2,
        3,
        0,
    ]
    batch = next(lt.batches(language, KEY, 8, 7, where="answers"))
    np.testing.assert_array_equal(batch.mask, batch.tokens >= 3)


def test_regbench_draws_automata_as_defined():
    moves = np.asarray(lt.zoo.regbench(300).tasks.moves)
    np.testing.assert_array_equal(moves[:20], lt.zoo.regbench(20).tasks.moves)
    sizes = set()
    for table in moves:
        sizes.add(table.max() + 1)
        for state, row in enumerate(table[: table.max() + 1]):
            targets = row[row >= 0].tolist()
            assert 1 <= len(targets) == len(set(targets) - {state}) <= 3
    assert sizes >= set(range(4, 13))


def test_a_whole_text_has_the_probability_of_its_draws():
    language = lt.zoo.regbench([{"s": {"a": "t", "b": "s"}, "t": {"c": "s"}}], strings=(2, 4))
    assert_close(language.log_prob("acb|b|a<eos>"), -np.log(3 * 49**3 * 2**4))
    assert np.isneginf(language.log_prob(["ab", "a<eos>", "a||"])).all()
    with pytest.raises(ValueError, match=r"Unknown state in automata\[0\] 'u'"):
        lt.zoo.regbench([{"s": {"a": "u"}}])


def test_regbench_scores_from_the_oracle_down_to_chance():
    pool = lt.zoo.regbench(40, lengths=(1, 9), strings=(3, 4))
    sample = pool.sample(KEY, 256, 40)
    reader = lt.zoo.regbench_scores(pool, pool, sample)
    assert reader["tv"][0] > 0.05 > 10 * reader["tv"][-1]
    told = np.asarray(pool.next_log_probs(sample.tokens, task=sample.tasks))[:, :-1, :18]
    edges = np.isfinite(told).sum(axis=2)[(sample.tokens >= 0) & (sample.tokens < 18)]
    blind = lt.zoo.regbench_scores(pool, uniform([1] * 20), sample)
    assert_close(np.average(blind["accuracy"], weights=blind["letters"]), edges.mean() / 18)
    assert_close(blind["tv"], 1 - blind["accuracy"])
    assert (blind["tv_low"] < blind["tv"]).all()
    other = lt.zoo.regbench(40, seed=1, lengths=(1, 9), strings=(3, 4))
    assert lt.zoo.regbench_scores(pool, other, sample)["tv"][-1] > 0.99
