"""The standard grammars: layered ones, random hierarchies and brackets."""

import itertools
from collections.abc import Sequence

import numpy as np

from .._arguments.limits import check_size, count, counts
from .._arguments.tables import probability
from .._grammars.reading import END
from .._language.language import Language
from .._tasks.grammar.family import GrammarTasks

_MOST_CHILDREN = 2**17
_BRACKETS = "()", "[]", "{}", "<>"


def layered_grammar(
    sizes: Sequence[int] = (1, 3, 3, 3, 3, 3, 3),
    *,
    rules: Sequence[int] = (3, 4),
    lengths: Sequence[int] = (2, 3),
    seed: int = 0,
    max_length: int | None = None,
) -> Language:
    """A random grammar in which each level writes the next, as in Allen-Zhu and Li (2023).

    The defaults give one like their cfg3f, with sentences of some hundreds of tokens. A symbol's
    rules are equally likely, and no two symbols share a body. Symbol i of level d is "Ld_i".

    Args:
        sizes: The symbols at each level. The first is the root's 1, and the last are the tokens.
        rules: How many rules a symbol may have. One of these is drawn for each.
        lengths: How long a body may be. One of these is drawn for each.
        seed: Fixes the grammar.
        max_length: The most tokens in a text. By default every sentence fits.

    Returns:
        A language of `GrammarTasks`, with the tokens "0", "1", ... and `<eos>`.
    """
    sizes, rules = counts(sizes, "sizes", 1), counts(rules, "rules", 1)
    lengths = counts(lengths, "lengths", 1)
    if len(sizes) < 2 or sizes[0] != 1:
        raise ValueError(f"sizes must start with the root's 1 and end with the tokens: {sizes}.")
    longest = max(lengths) ** (len(sizes) - 1) + 1
    return _layers({}, sizes, rules, lengths, seed, longest if max_length is None else max_length)


def random_hierarchy(
    symbols: int = 32, rules: int = 8, children: int = 2, levels: int = 3, *, seed: int = 0
) -> Language:
    """The Random Hierarchy Model of Cagnetta et al. (2024).

    The start "S" draws a uniform class, which is a symbol of level 0. Each level then writes the
    next, by rules that are equally likely. No two symbols share a body, so a sentence has one tree.
    Symbol i of level d is "Ld_i".

    Args:
        symbols: The symbols at each level, and the tokens.
        rules: The rules of each symbol.
        children: The length of every body.
        levels: How many times the class is rewritten. A sentence has `children ** levels` tokens.
        seed: Fixes the grammar. One with fewer levels has the lowest levels of one with more.

    Returns:
        A language of `GrammarTasks`, with the tokens "0", "1", ... and `<eos>`.
    """
    symbols, rules = count(symbols, "symbols", 1), count(rules, "rules", 1)
    children, levels = count(children, "children", 1), count(levels, "levels", 1)
    check_size((levels, symbols, rules, children), "The rules", "Use fewer.", _MOST_CHILDREN)
    start = {"S": [[f"L0_{i}"] for i in range(symbols)]}
    return _layers(start, [symbols] * (levels + 1), [rules], [children], seed, children**levels + 1)


def _layers(
    found: dict, sizes: list[int], rules: list[int], lengths: list[int], seed: int, max_length: int
) -> Language:
    shape = sum(sizes), max(rules), max(lengths)
    check_size(shape, "The rules", "Use fewer or shorter ones.", _MOST_CHILDREN)
    rng = np.random.default_rng(count(seed, "seed"))
    found |= {f"L{level}_{i}": [] for level, size in enumerate(sizes[:-1]) for i in range(size)}
    # From the tokens up, so that a seed gives the same lower levels under any number of them.
    for level, (size, below) in reversed(list(enumerate(itertools.pairwise(sizes)))):
        if size * max(rules) > (room := sum(below**n for n in set(lengths))):
            raise ValueError(
                f"Level {level} may need {size * max(rules)} different bodies, and {below} symbols "
                f"make only {room}. Use fewer rules, or longer bodies."
            )
        names = [f"L{level + 1}_{i}" if level + 2 < len(sizes) else i for i in range(below)]
        used: set[tuple] = set()
        for i in range(size):
            bodies = found[f"L{level}_{i}"]
            for _ in range(rng.choice(rules)):
                while (body := tuple(rng.integers(below, size=rng.choice(lengths)))) in used:
                    pass
                used.add(body)
                bodies.append([names[x] for x in body])
    tasks = GrammarTasks(found, vocab_size=sizes[-1] + 1, max_length=max_length)
    return Language(tasks, vocabulary=[*map(str, range(sizes[-1])), END], eos=END)


def dyck(
    kinds: int = 2, depth: int | None = None, *, opens: float = 0.5, max_length: int = 256
) -> Language:
    """Balanced brackets. With a `depth` it is the Dyck-(k, m) of Hewitt et al. (2020).

    At each step a bracket of a uniform kind opens, with the probability `opens`. Or else the last
    open one closes, and if none is open the text ends. A constituent "P" is a pair of brackets with
    all between them. Under a bound, "Pd" is one that is inside d others.

    Args:
        kinds: The kinds of bracket. Up to four are (), [], {} and <>, and more are "(1", ")1", ...
        depth: The most that can be open at once. By default there is no bound.
        opens: The chance to open one, where that is allowed. With no bound it is at most 0.5.
        max_length: The most tokens in a text.

    Returns:
        A language of `GrammarTasks`. Token 2k opens kind k, and token 2k + 1 closes it.

    Example:
        ```python
        print(jax.numpy.exp(lt.zoo.dyck(2, depth=2).next_log_probs("( [")[-1]))
        # [0. 0. 0. 1. 0.]
        ```
    """
    kinds, chance = count(kinds, "kinds", 1), float(probability(opens, "opens"))
    if chance > 0.5 if depth is None else chance == 1:
        raise ValueError(f"With opens = {chance}, a text may never end. Lower it, or set a depth.")
    levels = [""] if depth is None else range(count(depth, "depth", 1))
    check_size((len(levels), kinds, 3), "The rules", "Use fewer kinds.", _MOST_CHILDREN)
    rules, probs = {}, np.zeros((len(levels), 2, max(kinds, 2)))
    for level in levels:
        inside = ["S"] if isinstance(level, str) else [f"S{level + 1}"] * (level + 1 in levels)
        rules[f"S{level}"] = [[f"P{level}", f"S{level}"], []]
        rules[f"P{level}"] = [[2 * kind, *inside, 2 * kind + 1] for kind in range(kinds)]
    probs[:, 0, :2], probs[:, 1, :kinds] = (chance, 1 - chance), 1 / kinds
    sizes = {"vocab_size": 2 * kinds + 1, "max_length": max_length}
    tasks = GrammarTasks(rules, probs.reshape(1, len(rules), -1), **sizes)
    pairs = _BRACKETS[:kinds] if kinds <= 4 else [(f"({k + 1}", f"){k + 1}") for k in range(kinds)]
    return Language(tasks, vocabulary=[*(x for pair in pairs for x in pair), END], eos=END)
