"""Grammars: the parser against plain iteration, trees against a list of all, and the notation."""

import functools
import itertools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lmtheory as lt

from . import oracles
from .families import assert_close, draw, everyday, log

KEY = jax.random.key(0)
SUMS = """
E -> E '+' T [0.35] | T [0.65]
T -> T '*' F [0.25] | F [0.75]
F -> '(' E ')' [0.2] | 'x' [0.8]
"""
FINITE = [
    """S -> A B [0.5] | B 'b' A [0.3] | A [0.2]
    A -> 'a' [0.45] | 'a' B [0.35] | [0.2]
    B -> 'b' [0.6] | 'a' 'b' [0.25] | C C [0.15]
    C -> 'a' [0.7] | [0.3]""",
    "S -> B B [0.9] | 'a' 'b' 'b' [0.1] \n B -> 'b' [0.57] | 'a' [0.43]",
]
"""Two ambiguous grammars, whose trees can all be listed."""


def oracle_of(language):
    tasks = language.tasks
    rules = dict(zip(tasks.symbols, tasks.bodies, strict=True))
    return oracles.grammar(rules, np.asarray(tasks.probs, np.float64), tasks.vocab_size)


def random_grammar(seed):
    """Any mix of left, right and middle recursion, cycles and empty rules, that keeps its mass."""
    rng, lines = np.random.default_rng(seed), []
    for i in range(4):
        pool = ["'a'", "'b'", "'c'", *(f"N{j}" for j in range(0 if seed % 3 else i + 1, 4))]
        bodies = [rng.choice(pool[:3], rng.integers(3))]
        bodies += [rng.choice(pool, rng.integers(1, 5)) for _ in range(3)]
        weights = [0.8, *(0.2 * rng.dirichlet(np.ones(3)))]
        lines += [f"N{i} -> {' '.join(x)} [{p}]" for x, p in zip(bodies, weights, strict=True)]
    return "S -> N0 N1 'a' N2 [0.5] | N3 N0 [0.5]\n" + "\n".join(lines)


@everyday("seed", range(7), 1)
def test_a_random_grammar_equals_the_oracle(seed):
    language = lt.grammar(random_grammar(seed), max_length=16)
    tokens = np.array(lt.sample_trees(language, KEY, 8, 10)[0].tokens)
    tokens[-1] = np.random.default_rng(seed).integers(language.vocab_size - 1, size=10)
    law, rows = oracle_of(language), np.asarray(language.next_log_probs(tokens, throw=False))
    for text, own in zip(tokens.tolist(), rows, strict=True):
        for t, token in enumerate(text):
            assert_close(own[t], log(wanted := law(0, tuple(text[:t]))))
            if token == language.eos or not wanted[token]:
                break


@everyday("name", ["layered", "sums", "dyck"], "sums")
def test_long_sentences_equal_the_oracle(name):
    """These fill their charts in several tiers, and with their upper levels opened."""
    language, length = {
        "layered": lambda: (lt.zoo.layered_grammar(), 256),
        "sums": lambda: (lt.grammar(SUMS, max_length=128), 128),
        "dyck": lambda: (lt.zoo.dyck(2, 4, opens=0.8), 128),
    }[name]()
    tokens = np.asarray(lt.sample_trees(language, KEY, 512, length)[0].tokens)
    text = tokens[(tokens >= 0).sum(axis=1).argmax()]
    text = text[text >= 0][:-1]
    assert len(text) > length / 2
    assert len(language.tasks.sized_for(length)._plan.tiers) > 1 + (name != "dyck")
    rows, tasks = np.asarray(language.next_log_probs(text)), language.tasks
    moves = np.zeros((tasks.vocab_size, len(text) + 1, len(text) + 1))
    moves[text, range(len(text)), range(1, len(text) + 1)] = moves[:, -1, -1] = 1
    rules = dict(zip(tasks.symbols, tasks.bodies, strict=True))
    whole = oracles.accepted(rules, np.asarray(tasks.probs[0]), moves)[0, -1]
    assert_close(rows[range(len(text)), text].sum(), np.log(whole))


@pytest.mark.slow
def test_a_traced_float32_call_keeps_its_zeros_and_four_digits(float32):
    language = lt.zoo.layered_grammar()
    tokens = np.asarray(language.sample(KEY, 2, 200).tokens)
    wide, narrow = language.next_log_probs(tokens), jax.jit(language.next_log_probs)(tokens)
    np.testing.assert_array_equal(np.isneginf(narrow), np.isneginf(wide))
    assert np.isneginf(wide).any()
    np.testing.assert_allclose(np.exp(narrow), np.exp(wide), atol=1e-4)


def test_grammars_at_the_edge_of_losing_mass():
    # There are Catalan numbers of trees.
    language = lt.grammar("S -> S S | 'a'", max_length=16)
    texts = [[0] * n + [1] for n in range(1, 6)]
    assert_close(np.exp(language.log_prob(texts)), [1 / 2, 1 / 8, 2 / 32, 5 / 128, 14 / 512])
    # Plain iteration would need some hundred thousand steps to find this chance of nothing.
    language = lt.grammar("S -> S S [0.5] | [0.49999999] | 'a' [0.00000001]", max_length=16)
    assert np.exp(language.next_log_probs("")[0, 0]) == pytest.approx(2e-8**0.5, rel=1e-7)


def test_a_rule_too_rare_for_float32_is_no_zero(float32):
    language = lt.grammar(
        "S -> 'a' | B\nB -> 'b' [1] | C [1e-30]\nC -> 'b' [1] | 'c' [1e-30]", max_length=4
    )
    assert jax.jit(language.log_prob)(np.array([2, 3])) == pytest.approx(np.log(0.5e-60), rel=1e-6)


@pytest.mark.slow
def test_a_text_too_rare_for_float64_is_read_again_in_logs():
    language = lt.grammar("S -> 'a' S 'b' [1e-200] | 'c' [1]", max_length=16)
    texts, wanted = language.encode(["a a a c b b b", "c"]), [3 * np.log(1e-200), 0]
    assert_close(language.log_prob(texts), wanted)
    assert_close(jax.jit(language.log_prob)(texts), wanted)


def test_an_automaton_written_as_a_grammar_costs_the_same_at_any_length():
    tasks = lt.grammar("S -> 'a' T | 'b' S \n T -> 'a' S | 'b' T | ''", max_length=10**6).tasks
    assert (tasks._plan.reach, tasks._plan.cost) == (1, tasks.sized_for(16)._plan.cost)


def all_trees(tasks, task):
    """Each derivation's probability, words and constituents."""
    rules, probs = dict(zip(tasks.symbols, tasks.bodies, strict=True)), np.asarray(tasks.probs)

    def ways(symbol, depth):
        if not isinstance(symbol, str):
            yield 1.0, (symbol,), ()
            return
        for body, chance in zip(
            rules[symbol], probs[task, list(rules).index(symbol)], strict=False
        ):
            for children in (
                itertools.product(*(ways(x, depth + 1) for x in body)) if chance else ()
            ):
                p, words, nodes = chance, (), ()
                for q, more, below in children:
                    nodes += tuple((x, i + len(words), j + len(words), d) for x, i, j, d in below)
                    p, words = p * q, words + more
                yield p, words, ((symbol, 0, len(words), depth), *nodes)

    return list(ways(tasks.symbols[0], 0))


@functools.cache
def listed():
    language = lt.grammar(*FINITE, max_length=16, prior=[0.7, 0.3])
    trees = [
        (share * p, words, nodes, task)
        for task, share in enumerate([0.7, 0.3])
        for p, words, nodes in all_trees(language.tasks, task)
    ]
    return language, trees, sorted({words for _, words, *_ in trees})


def test_the_parse_is_the_best_of_all_trees():
    language, trees, sentences = listed()
    found = lt.parse(language, [list(x) for x in sentences])
    for sentence, tree in zip(sentences, found, strict=True):
        own = {(nodes, task): p for p, words, nodes, task in trees if words == sentence}
        assert_close(
            [np.exp(tree.log_prob), own[tree.constituents, tree.task]], [max(own.values())] * 2
        )
    assert {tree.task for tree in found} == {0, 1}
    assert str(lt.parse(language, "a b b <eos>")) == "(S (A a (B b)) (B b))"
    assert str(lt.parse(language, "")) == "(S (A))"
    wrong, right = lt.parse(language, ["b b b b b b", "a"], throw=False)
    assert (wrong, right.words) == (None, ("a",))


def test_a_parse_with_cycles_and_left_recursion():
    language = lt.grammar(
        SUMS.replace("'x' [0.8]", "'x' [0.5] | E [0.3]")
        .replace("0.35", "0.05")
        .replace("0.65", "0.95"),
        max_length=16,
    )
    tree = lt.parse(language, "x + x * ( x )")
    assert str(tree) == "(E (E (T (F x))) + (T (T (F x)) * (F '(' (E (T (F x))) ')')))"
    assert tree.ancestors(2) == ["T", None, "T", None, "F", "F", "F"]
    with pytest.raises(lt.ImpossibleEvidence, match="Text 1 is not one whole sentence"):
        lt.parse(language, ["x", "x +"])


def test_open_constituents_equal_a_sum_over_all_trees():
    language, trees, sentences = listed()
    found = np.asarray(lt.open_constituents(language, [[*x, language.eos] for x in sentences]))
    wanted = np.zeros(found.shape)
    for rows, sentence in zip(wanted, sentences, strict=True):
        for t in range(1, len(sentence) + 1):
            fitting = [(p, nodes) for p, words, nodes, _ in trees if words[:t] == sentence[:t]]
            for p, nodes in fitting:
                for symbol, start, stop, _ in nodes:
                    rows[t, language.tasks.symbols.index(symbol)] += p * (start < t <= stop)
            rows[t] /= sum(p for p, _ in fitting)
    assert_close(found, wanted)


@pytest.mark.slow
def test_open_constituents_count_those_that_nest():
    depths = lt.open_constituents(lt.zoo.dyck(), "( [ ( ) ] [")[:, 1]
    assert_close(depths, [0, 1, 2, 3, 3, 2, 2])
    # Under left recursion, the first x is in a geometric number of sums.
    assert_close(lt.open_constituents(lt.grammar(SUMS, max_length=8), "x")[1, 0], 1 / 0.65)


def test_sampled_trees_follow_the_law():
    language, trees, _ = listed()
    sample, drawn = lt.sample_trees(language, KEY, 20_000, 16)
    places = {(words, nodes, task): i for i, (_, words, nodes, task) in enumerate(trees)}
    texts = [tuple(x[: x.index(language.eos)]) for x in np.asarray(sample.tokens).tolist()]
    cells = [places[text, x.constituents, x.task] for text, x in zip(texts, drawn, strict=True)]
    probs = np.array([p for p, *_ in trees])
    assert_close([x.log_prob for x in drawn], np.log(probs[cells]))
    np.testing.assert_array_equal(sample.tasks, [x.task for x in drawn])
    groups = np.cumsum(probs * len(cells) > 5) * (probs * len(cells) > 5)
    counts = np.bincount(groups, np.bincount(cells, minlength=len(trees)))
    assert stats.chisquare(counts, np.bincount(groups, probs * len(cells))).pvalue > 1e-4


def test_a_sentence_that_does_not_fit_is_cut_with_its_tree():
    language = lt.grammar("S -> A A A \n A -> 'x' 'y'", max_length=8)
    sample, (tree,) = lt.sample_trees(language, KEY, 1, 3)
    assert (sample.tokens.tolist(), str(tree)) == ([[0, 1, 0]], "(S (A x y) (A x))")


@pytest.mark.slow
def test_a_stack_as_short_as_the_text_draws_the_same_tokens():
    language = lt.grammar("S -> S 'a' [0.9] | 'b' S 'c' [0.05] | 'b' [0.05]", max_length=512)
    short, long = (np.asarray(language.sample(KEY, 256, n).tokens) for n in (6, 400))
    np.testing.assert_array_equal(short, long[:, :6])
    assert np.isfinite(language.log_prob(short)).all()


@pytest.mark.slow
@pytest.mark.heavy
@jax.numpy_dtype_promotion("standard")  # Optax needs it.
def test_gradients_find_the_rule_probabilities():
    truth, language = (
        lt.grammar(x, max_length=16)
        for x in (SUMS, SUMS.replace("0.35", "0.1").replace("0.65", "0.9"))
    )
    tokens, optimizer = truth.sample(KEY, 512, 8).tokens, optax.adam(0.1)

    @eqx.filter_jit
    def step(language, state):
        gradient = eqx.filter_grad(lambda x: -x.log_prob(tokens).mean())(language)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(language, updates), state

    state = optimizer.init(language)
    for _ in range(60):
        language, state = step(language, state)
    np.testing.assert_allclose(language.tasks.probs, truth.tasks.probs, atol=0.03)


def test_several_grammars_give_a_posterior(tmp_path):
    for name, text in ("even", "S -> 'a' 'a' S | ''"), ("any", "X -> 'a' X | 'b' | "):
        (tmp_path / f"{name}.cfg").write_text(text)
    language = lt.grammar(
        *sorted(tmp_path.iterdir()), max_length=8, prior={"even": 0.2, "any": 0.8}
    )
    joint = np.array([0.8 / 27, 0.2 / 4])
    assert language.task_names == ("any", "even")
    assert_close(language.posterior(["a a <eos>", "a b"]).probs, [joint / joint.sum(), [1, 0]])


def test_the_zoos_grammars():
    layered, hierarchy = lt.zoo.layered_grammar(seed=3), lt.zoo.random_hierarchy(4, 3, 2, 2)
    bodies = [body for own in layered.tasks.bodies for body in own]
    assert len(set(bodies)) == len(bodies)
    assert {len(x) for x in bodies} == {2, 3}
    assert all(
        tree.ancestors(5)[-1][:2] == "L5" for tree in lt.sample_trees(layered, KEY, 4, 730)[1]
    )
    lower = lt.zoo.random_hierarchy(4, 3, 2, 1)
    assert lower.tasks.bodies[-4:] == hierarchy.tasks.bodies[-4:]
    texts = [(*x, hierarchy.eos) for x in itertools.product(range(4), repeat=4)]
    probs = np.exp(hierarchy.log_prob(texts))
    assert_close(probs[probs > 0], np.full(4 * 3**3, 1 / (4 * 3**3)))


@everyday("depth", [None, 1, 3], 3)
def test_dyck_is_a_walk_on_stacks(depth):
    language = lt.zoo.dyck(2, depth, opens=0.4, max_length=16)
    tokens = np.asarray(lt.sample_trees(language, KEY, 64, 15)[0].tokens)
    for text, rows in zip(tokens, np.exp(language.next_log_probs(tokens)), strict=True):
        stack = []
        for token, row in zip(text[text >= 0], rows, strict=False):
            opens, wanted = 0.4 * (len(stack) != depth), np.zeros(5)
            wanted[[0, 2, stack[-1] + 1 if stack else 4]] = opens / 2, opens / 2, 1 - opens
            assert_close(row, wanted)
            stack = stack[:-1] if token % 2 else [*stack, token]


CLEAN = "S -> A 'b' S [0.25] | [0.75]\nA -> 'a' [0.5] | \"it's\" [0.5]\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n\r\n"),
        "\ufeff# Two rules.\n" + CLEAN.replace("\n", "  # it's -> here\n\t"),
        CLEAN.replace(" -> ", "→").replace("'b'", "\u2018b\u2019").replace("0.25", " 1/4 "),
        CLEAN.replace(" -> ", "->").replace(" | ", "|").replace(" [", "[").replace("0.5", ".5"),
        CLEAN.replace("|", "\n  |"),
        CLEAN.replace("|", "| \\\n"),
        CLEAN.replace("|", "|\n"),
        CLEAN.replace("[0.75]", "ε [75e-2]").replace("->", "::="),
        CLEAN.replace("[0.75]", "'' [0.75]").replace(" [0.5]", "").replace(" A", "\u00a0A"),
        CLEAN.replace("| [0.75]", "\nS -> [0.5]") + "S -> [0.25]",
        "%start S\n" + "\n".join(CLEAN.splitlines()[::-1]),
        "Grammar with 4 productions (start state = S)\n    A -> 'a' [0.5]\n"
        "    A -> \"it's\" [0.5]\n    S -> A 'b' S [0.25]\n    S ->  [0.75]",
    ],
)
def test_everyday_variations_read_alike(text, tmp_path):
    clean, path = lt.grammar(CLEAN, max_length=8), tmp_path / "rules.cfg"
    path.write_bytes(text.encode("utf-16"))
    assert eqx.tree_equal(lt.grammar(text, max_length=8), clean)
    assert eqx.tree_equal(lt.grammar(str(path), max_length=8).tasks, clean.tasks)


def test_names_of_symbols_and_terminals():
    language = lt.grammar(
        "E -> '10' E' | '#' \n E' -> '2' VP/NP \n VP/NP -> '|' '->'", max_length=8
    )
    assert language.tasks.symbols == ("E", "E'", "VP/NP")
    assert language.vocabulary == ("2", "10", "#", "->", "|", "<eos>")
    assert lt.grammar("S -> 'a' ' ' S | 'b'", max_length=8).encode("a b").tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S -> 'a'\n\nA 'b'", "line 3: A rule starts with one symbol and an arrow"),
        ("S -> 'a' | 'b", 'line 1: The "\'" in column 12 is never closed'),
        ("S -> 'a'\nS -> ( S )", r"line 2: The '\(' in column 6 .* Put a terminal in quotes"),
        ("S -> 'a' A -> 'b'", "line 1: There is a second arrow"),
        ("S -> 'a' [0.5] 'b' [0.5]", r"Is a \| missing"),
        ("S -> 'a' [0,5] | 'b' [0,5]", r"'\[0,5\]' must be a probability"),
        ("S -> 'a' [-1] | 'b' [2]", r"'\[-1\]' must be a probability"),
        ("S -> 'a' [1/0]", "must be a probability"),
        ("S -> 'a' |\n | 'b'", "line 2: It is unclear whether an empty body"),
        ("S -> NP\nNP -> Nuon\nNoun -> 'a'", "line 2: The symbol Nuon has no rules.*'Noun'"),
        ("%start T\nS -> 'a'", "line 1: The symbol T has no rules"),
        ("S -> 'a' [3] | 'b' [1]", r"sum to 4, not 1. Divided by that, they are \[0.75\] \[0.25\]"),
        ("S -> 'a' [0.5]\nS -> 'b'", "line 2: A rule of S has no probability"),
        ("S -> S S [0.6] | 'a' [0.4]", r"(?s)0.666667.*S -> S S \[0.4\] \| 'a' \[0.6\]"),
        ("S -> A | 'a'\nA -> 'b' A", "A never ends"),
        ("S -> 'a' '<eos>'", "'<eos>' is added after every sentence"),
        ("S -> 'New York'", "line 1: 'New York' holds white space"),
        ("# Nothing.\n", "There are no rules"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        lt.grammar(text, max_length=8)


@pytest.mark.filterwarnings("ignore:The start is")
@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*"SA|\n\\#'[] ", "->", "'a'", "[0.5]", "[1]", "S -> "]), max_size=12)
)
def test_any_text_gives_a_grammar_or_a_clear_error(pieces):
    try:
        language = lt.grammar("S -> " + "".join(pieces), max_length=4)
    except ValueError as error:
        assert str(error).startswith(("In the grammar", "vocabulary holds"))  # noqa: PT017
    else:
        assert_close(np.exp(np.asarray(language.tasks.log_probs)).sum(axis=2).min(), 1)


def test_a_start_that_looks_like_a_slip_is_pointed_out():
    with pytest.warns(UserWarning, match="The start is N, .* such as %start S"):
        lt.grammar("N -> 'a' | 'b'\nS -> N N", max_length=4)


def test_a_printed_grammar_has_escapes_and_a_typed_one_has_none():
    rules, header = r"S -> '\\' 'é猫'", "Grammar with 1 productions (start state = S)\n"
    assert lt.grammar(header + rules, max_length=4).vocabulary[:2] == ("\\", "é猫")
    assert lt.grammar(rules, max_length=4).vocabulary[0] == "\\\\"


@pytest.mark.slow
def test_grammars_of_extreme_shapes():
    rules = "".join(f"A{i} -> A{i + 1} A{i + 1}\n" for i in range(45)) + "A45 -> 'a' | 'b'"
    assert_close(np.exp(lt.grammar(rules, max_length=4).next_log_probs("a")), [[0.5, 0.5, 0]] * 2)
    words = lt.grammar(
        "S -> W S | W\nW -> " + "|".join(f"'w{i}'" for i in range(8000)), max_length=4
    )
    assert np.ptp(np.asarray(words.sample(KEY, 64, 4).tokens)[:, 0]) > 7000
    with pytest.raises(ValueError, match="constituents for 0 tokens"):
        lt.sample_trees(lt.grammar("S -> A 'a'\nA -> A A | ''", max_length=4), KEY, 5000, 4)
    with pytest.raises(ValueError, match="Lower max_length"):
        lt.zoo.random_hierarchy(2, 1, 2, 70)


def test_what_would_not_fit_is_refused_before_any_work():
    for length in 10**5, 10**9:
        with pytest.raises(ValueError, match=r"The chart of a text .* Lower max_length"):
            lt.grammar(SUMS, max_length=length)
    with pytest.raises(ValueError, match="Raise the grammar's max_length"):
        lt.grammar(SUMS, max_length=4).log_prob("x + x + x")
    with pytest.raises(FileNotFoundError, match="no file, and no grammar"):
        lt.grammar("missing.cfg", max_length=4)
    with pytest.raises(TypeError, match="Only grammars have trees"):
        lt.parse(lt.Language(draw("unigram")[0].tasks()), [0])
    with pytest.raises(ValueError, match="past the 1 rules of A"):
        lt.GrammarTasks(
            {"S": [["A"], []], "A": [[0]]}, [[[1, 0], [0.5, 0.5]]], vocab_size=2, max_length=4
        )
