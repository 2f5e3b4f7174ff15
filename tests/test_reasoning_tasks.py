"""Parity, permutations and Bayes nets, against their definitions in plain Python."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt
from lmtheory._tasks.elimination import log_total
from lmtheory._tasks.subset_chain import SubsetChainTasks

KEY = jax.random.key(2)


def parity_example(example, bits, subset, noise, show):
    """The probability of an example, or of its beginning."""
    query, written = example[:bits], example[bits:]
    if 2 in example:
        return 0.0
    if not written:
        return 0.5 ** len(query)
    total = 0.0
    for chain in itertools.product((0, 1), repeat=len(subset) - 1):
        if list(chain if show == "steps" else chain[-1:])[: len(written)] == written:
            before = query[subset[0]], *chain[:-1]
            each = zip(before, subset[1:], chain, strict=True)
            total += math.prod(1 - noise if x ^ query[i] == y else noise for x, i, y in each)
    return 0.5**bits * total


def parity_text(text, bits, size, noise, show):
    """Its probability under each subset."""
    period = bits + (size if show == "steps" else 2)
    examples = [text[i : i + period] for i in range(0, len(text), period)]
    laid_out = all(x[period - 1 :] in ([], [2]) for x in examples)
    return np.array(
        [
            laid_out
            * math.prod(parity_example(x[: period - 1], bits, s, noise, show) for x in examples)
            for s in itertools.combinations(range(bits), size)
        ],
        float,
    )


def parity_laws(text, *settings):
    laws = [
        [parity_text([*text[:t], x], *settings).sum() for x in range(3)]
        for t in range(len(text) + 1)
    ]
    return laws / np.sum(laws, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("show", "noise"),
    [("answer", 0.1)]
    + [
        pytest.param(*x, marks=pytest.mark.slow)
        for x in [("steps", 0.1), ("steps", 0), ("answer", 0)]
    ],
)
def test_parity_has_a_task_for_each_subset_in_order(show, noise):
    language = lt.zoo.parity(5, 4, show=show, noise=noise)
    assert (language.num_tasks, language.delimiter) == (5, 2)
    texts = language.sample(KEY, 4, 24).tokens
    wanted = [parity_text(x, 5, 4, noise, show) for x in texts.tolist()]
    np.testing.assert_allclose(np.exp(language.task_log_likelihoods(texts)), wanted, rtol=1e-10)
    wanted = [parity_laws(x, 5, 4, noise, show) for x in texts.tolist()]
    np.testing.assert_allclose(np.exp(language.next_log_probs(texts)), wanted, atol=1e-12)


@pytest.mark.parametrize(
    "setting",
    [(6, 4, 0.2)]
    + [
        pytest.param(x, marks=pytest.mark.slow)
        for x in [(6, 3, 0), (4, 2, 0.1), (4, 4, 1), (7, 5, 0)]
    ],
)
def test_the_chain_sums_over_all_subsets(setting, dtype):
    language = lt.Language(SubsetChainTasks(*setting))
    texts = language.sample(KEY, 4, 32).tokens
    wanted = [parity_laws(x, *setting, "steps") for x in texts.tolist()]
    found = np.exp(language.next_log_probs(texts))
    np.testing.assert_allclose(found, wanted, atol=1e-12 if dtype is np.float64 else 1e-5)
    np.testing.assert_array_equal(found == 0, np.equal(wanted, 0))
    # Texts of one batch may stand at different places.
    stream = language.condition([x[:n] for x, n in zip(texts.tolist(), (3, 7, 9, 12), strict=True)])
    after = stream.advance(np.asarray(texts)[range(4), (3, 7, 9, 12)]).log_probs
    np.testing.assert_allclose(np.exp(after), found[range(4), (4, 8, 10, 13)], atol=1e-5)


@pytest.mark.slow
def test_the_steps_of_64_bits_teach_a_subset_of_16():
    language = lt.zoo.parity(64, 16)
    prompts = lt.sample_prompts(language, KEY, 32, 12, query_length=64)
    table = lt.few_shot_curves(language, prompts, demonstrations=[0, 12], answer_by="greedy")
    assert table["accuracy_low"][0] < 0.5 < table["accuracy_high"][0]
    assert table["right_steps"][0] < 3
    assert min(table["accuracy"][1], table["right_chain"][1]) > 0.9
    # The first step alone is the XOR of two bits, of which the subsets choose the first two.
    query = np.asarray(prompts.queries)[0]
    pairs = itertools.combinations(range(64), 2)
    odd = sum(math.comb(63 - j, 14) for i, j in pairs if query[i] != query[j]) / math.comb(64, 16)
    np.testing.assert_allclose(np.exp(language.next_log_probs(query)[-1]), [1 - odd, odd, 0])


@pytest.mark.slow
def test_noisy_parity_scores_alike_whether_or_not_its_subsets_are_listed():
    listed, summed = lt.zoo.parity(7, 4, noise=0.1), lt.Language(SubsetChainTasks(7, 4, 0.1))
    first, second = (
        lt.few_shot_curves(x, lt.sample_prompts(x, KEY, 2000, 8), answer_by="greedy")
        for x in (listed, summed)
    )
    for name in "accuracy", "right_chain", "error":
        np.testing.assert_allclose(first[name], second[name], atol=0.05)
    assert second["accuracy"][-1] > 0.8  # Against the noisy token, no reader would pass 0.756.


@pytest.mark.slow
def test_noise_has_a_finite_gradient_that_both_forms_share():
    text = lt.zoo.parity(5, 3, noise=0.2).sample(KEY, 1, 24).tokens[0]
    forms = (
        lambda x: lt.zoo.parity(5, 3, noise=x).log_prob(text),
        lambda x: lt.Language(SubsetChainTasks(5, 3, x)).log_prob(text),
    )
    high, low = (
        np.log(parity_text(text.tolist(), 5, 3, x, "steps").sum()) for x in (0.1001, 0.0999)
    )
    np.testing.assert_allclose([jax.grad(x)(0.1) for x in forms], (high - low) / 2e-4, rtol=1e-4)


def test_one_subset_of_many_bits_needs_no_list():
    language = lt.zoo.parity(64, 16, show="answer", subsets=[range(63, 31, -2)])
    texts = np.asarray(language.sample(KEY, 50, 66).tokens)
    np.testing.assert_array_equal(texts[:, 64], texts[:, 33:64:2].sum(axis=1) % 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lt.zoo.parity(64, 16, show="answer"), 'limit is 1,048,576. Use show="steps"'),
        (lambda: lt.zoo.parity(2000, 1999, show="answer", subsets=[[0]]), "1999 different"),
        (lambda: lt.zoo.parity(4, 2, subsets=[[1, 1]]), r"one is \[1, 1\]"),
        (lambda: lt.zoo.parity(4, 2, subsets=[[1, 4]]), "from 0 to 3"),
        (lambda: lt.zoo.parity(4, 5), "between size = 5"),
        (lambda: lt.zoo.parity(4, 1), "at least 2"),
        (lambda: lt.zoo.parity(4, 2, noise=2), "between 0 and 1"),
        (lambda: lt.zoo.parity(4, 2, show="answers"), "show must be"),
        (lambda: lt.zoo.permutations(7, 3), "limit is 6"),
        (lambda: lt.zoo.bayes_net(100, 400), "Use fewer edges"),
        (lambda: lt.zoo.bayes_net(4, 7), "only 6 pairs"),
        (lambda: lt.zoo.bayes_net(4, 5, held_out=2), "only 1 pairs have no edge"),
        (lambda: lt.zoo.bayes_net(10**6), "limit is 256"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def then(first, second):
    return "".join(second[int(x)] for x in first)


@pytest.mark.parametrize("items", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_the_steps_are_the_running_products_of_the_permutations(items):
    language = lt.zoo.permutations(items, 4)
    assert language.vocab_size == math.factorial(items) + 1
    for text in language.decode(language.sample(KEY, 20, 8).tokens):
        words = text.split()
        assert words[4:] == [*list(itertools.accumulate(words[:4], then))[1:], ";"]


@pytest.mark.slow
def test_hidden_products_add_up_their_noise():
    steps, answer = (lt.zoo.permutations(3, 4, show=x, noise=0.2) for x in ("steps", "answer"))
    query = ["120", "021", "210", "102"]
    summed = np.exp(steps.all_response_log_probs(" ".join(query), 3)).sum(axis=(0, 1))
    np.testing.assert_allclose(np.exp(answer.next_log_probs(" ".join(query))[-1]), summed)
    assert answer.vocabulary[summed.argmax()] == functools.reduce(then, query)
    np.testing.assert_allclose(summed.max(), 1 / 6 + 5 / 6 * (1 - 0.2 * 6 / 5) ** 3)


@pytest.mark.slow
def test_demonstrations_give_away_a_hidden_chain_of_permutations():
    world, path = lt.zoo.permutation_world(5, 6), ["12340", "10234", "43210"] * 2
    steps = [list(itertools.accumulate(path, lambda x, y: int(y[x]), initial=i)) for i in range(5)]
    found = world.posterior(lt.Prompt([tuple(x) for x in steps], query=0)).dominant
    assert [world.language.task_names[x] for x in found] == path


def joint(tasks):
    """The probability of every assignment to a net's nodes."""
    tables, law = np.exp(np.asarray(tasks.log_tables)), {}
    for values in itertools.product((0, 1), repeat=len(tasks.parents)):
        rows = [int("0" + "".join(str(values[x]) for x in own), 2) for own in tasks.parents]
        law[values] = math.prod(tables[i, row, values[i]] for i, row in enumerate(rows))
    return law


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(2, 8), st.floats(0, 1), st.integers(0, 100))
def test_elimination_sums_over_all_assignments(nodes, density, seed):
    tasks = lt.zoo.bayes_net(nodes, int(density * math.comb(nodes, 2)), seed=seed, alpha=1).tasks
    weights = np.random.default_rng(seed).random((nodes, 2))
    wanted = sum(p * weights[range(nodes), x].prod() for x, p in joint(tasks).items())
    found = jax.jit(log_total, static_argnums=0)(
        tasks.parents, np.asarray(tasks.log_tables) + np.log(weights)[:, None]
    )
    np.testing.assert_allclose(np.exp(found), wanted, rtol=1e-10)


def net_texts(language):
    """Every text with its probability: draw the nodes to keep, shuffle them, and add the values."""
    law, texts = joint(language.tasks), {}
    for region in np.asarray(language.tasks.regions):
        for target in (nodes := np.flatnonzero(region).tolist()):
            others = [x for x in nodes if x != target]
            for kept in range(len(nodes)):
                weight = 0.8**kept * 0.2 ** (len(others) - kept) / math.factorial(kept) / len(nodes)
                for order, values in itertools.product(itertools.permutations(others, kept), law):
                    pairs = (f"X{x} {values[x]}" for x in (*order, target))
                    text = " ".join([f"X{target}", *pairs, "."])
                    texts[text] = texts.get(text, 0) + weight * law[values] / language.num_tasks
    return texts


@pytest.mark.parametrize("radius", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_a_net_reports_the_nodes_of_a_region(radius):
    language = lt.zoo.bayes_net(4, 3, radius=radius, held_out=0, alpha=2, seed=1)
    if radius:
        near = {(i, x) for i, own in enumerate(language.tasks.parents) for x in (i, *own)}
        assert set(map(tuple, np.argwhere(language.tasks.regions))) == near | {
            x[::-1] for x in near
        }
    texts = net_texts(language)
    found = np.exp(language.log_prob(list(texts)))
    np.testing.assert_allclose(found, list(texts.values()), rtol=1e-9)
    np.testing.assert_allclose(found.sum(), 1)


@pytest.mark.slow
def test_the_most_dependent_pairs_never_stand_in_one_text():
    language, whole = (lt.zoo.bayes_net(8, radius=None, held_out=x, seed=3) for x in (3, 0))
    law, information = joint(whole.tasks), {}
    for a, b in itertools.combinations(range(8), 2):
        table = np.zeros((2, 2))
        for values, p in law.items():
            table[values[a], values[b]] += p
        if a not in whole.tasks.parents[b]:
            apart = np.outer(table.sum(axis=1), table.sum(axis=0))
            information[a, b] = stats.entropy(table.ravel(), apart.ravel())
    least = sorted(information.values())[-3]
    assert min(information[x] for x in language.tasks.held_out) > 0.8 * least > 0
    for each, together in (language, False), (whole, True):
        texts = np.asarray(each.sample(KEY, 500, 18).tokens)
        assert np.isfinite(each.log_prob(texts)).all()
        named = (texts[..., None] == np.arange(8) + 2).any(axis=1)
        assert {named[:, x].all(axis=1).any() for x in language.tasks.held_out} == {together}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: lt.zoo.parity(4, 3, noise=0.1),
        lambda: lt.zoo.permutations(3, 3, show="answer", noise=0.1),
        lambda: lt.Language(SubsetChainTasks(3, 3, 0.0)),
        lambda: lt.Language(SubsetChainTasks(4, 3, 0.1)),
        lambda: lt.zoo.bayes_net(5, radius=2, held_out=2),
    ],
    ids=["parity", "permutations", "exact chain", "noisy chain", "net"],
)
def test_the_families_keep_the_contract_and_can_be_saved(make, tmp_path):
    language = make()
    lt.testing.check_tasks(language.tasks, length=12)
    lt.save(language, tmp_path / "saved.safetensors")
    loaded, texts = lt.load(tmp_path / "saved.safetensors"), language.sample(KEY, 8, 12).tokens
    np.testing.assert_array_equal(loaded.log_prob(texts), language.log_prob(texts))
