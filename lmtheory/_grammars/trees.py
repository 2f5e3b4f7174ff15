"""Derivations, and drawing them."""

import bisect
import math
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._arguments.limits import check_size, count, require
from .._arguments.tables import as_known_table, on_device
from .._interface.wrapped import bare
from .._language.language import Language
from .._language.sampling import Sample
from .._numerics.draws import as_key
from .._tasks.grammar.family import GrammarTasks, rules_of
from .._text.tokens import PAD

_MOST_TOKENS = 2**24
_MOST_NODES = 2**8
"""For each token. Constituents that are empty have no other bound."""


@final
@dataclass(frozen=True)
class Tree:
    """How a grammar derives a sentence. It prints in brackets, as in `(S a (S c) b)`."""

    words: tuple[str, ...]
    """The sentence, without the end token."""
    constituents: tuple[tuple[str, int, int, int], ...]
    """Each is `(symbol, start, stop, depth)`, and covers `words[start:stop]`. The root has depth 0.
    A parent comes before its children, and those go from left to right."""
    task: int
    """The grammar."""
    log_prob: float
    """The log-probability of this grammar and this derivation together."""

    def ancestors(self, depth: int) -> list[str | None]:
        """The symbol above each word, at one depth of the tree.

        Args:
            depth: 0 for the root, 1 for its children, and so on.

        Returns:
            One name for each word, or None where the tree is not so deep.
        """
        found: list[str | None] = [None] * len(self.words)
        depth = count(depth, "depth")
        for symbol, start, stop, _ in (x for x in self.constituents if x[3] == depth):
            found[start:stop] = [symbol] * (stop - start)
        return found

    def __str__(self) -> str:
        words = [repr(x) if any(c in "()" or c.isspace() for c in x) else x for x in self.words]
        text, stops, done = [], [], 0
        # A last, dummy root closes every open bracket. Its own opening is dropped below.
        for symbol, start, stop, depth in (*self.constituents, ("", len(words), 0, 0)):
            while len(stops) > depth:
                text += [*(f" {x}" for x in words[done : stops[-1]]), ")"]
                done = stops.pop()
            text += [*(f" {x}" for x in words[done:start]), f" ({symbol}"]
            stops.append(stop)
            done = start
        return "".join(text[:-1]).lstrip()


def grammars_of(language: Language) -> GrammarTasks:
    require(language, Language, "language")
    if not isinstance(tasks := bare(language.tasks), GrammarTasks):
        raise TypeError(
            f"Only grammars have trees, and this language's tasks are {type(tasks).__name__}. "
            "Build one with lt.grammar."
        )
    return tasks


def sample_trees(
    language: Language, key: PRNGKeyArray, num: int, length: int
) -> tuple[Sample, list[Tree]]:
    r"""Draw sentences of a grammar, each with the tree that derived it. Call it outside `jit`.

    The texts have the law of `language.sample`, though a key gives other ones here. A sentence that
    does not fit is cut off, and its tree then has the constituents that had begun.

    Args:
        language: A language of grammars.
        key: A JAX random key.
        num: The number of sentences.
        length: The most tokens in each, with the end token.

    Returns:
        The padded tokens with their tasks, and a tree for each text.

    Example:
        ```python
        language = lt.grammar("S -> A A \n A -> 'x'", max_length=8)
        sample, trees = lt.sample_trees(language, jax.random.key(0), 2, 4)
        print(trees[0], sample.tokens[0])
        # (S (A x) (A x)) [ 0  0  1 -1]
        ```
    """
    tasks, num, length = grammars_of(language), count(num, "num"), count(length, "length")
    check_size(
        (num, length), "The trees", "Draw them in parts, each with its own key.", _MOST_TOKENS
    )
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    probs = as_known_table(tasks.probs, "The grammar")
    prior = as_known_table(language.prior, "prior")
    authors = rng.choice(len(prior), num, p=prior / prior.sum()).astype(np.int32)
    tokens, trees = np.full((num, length), PAD, np.int32), []
    most, first, bodies = min(length, tasks.max_length), tasks.vocab_size, rules_of(tasks).bodies
    sums = {task: probs[task].cumsum(axis=1).tolist() for task in set(authors.tolist())}
    for row, task in zip(tokens, authors.tolist(), strict=True):
        text, nodes, log_prob = [], [], math.log(prior[task])
        stack: list[tuple[Any, int]] = [(first, 0)]
        # Beneath its children, a constituent leaves itself on the stack, to be told where it stops.
        while stack:
            symbol, depth = stack.pop()
            if isinstance(symbol, list):
                symbol[2] = len(text)
            elif len(text) >= most:
                continue
            elif symbol < first:
                text.append(symbol)
            else:
                if len(nodes) > _MOST_NODES * (most + 2**10):
                    raise ValueError(
                        f"A tree has over {len(nodes):,} constituents for {len(text)} tokens. Give "
                        "less weight to the rules by which a symbol writes itself and no token. "
                        "language.sample draws the texts without their trees."
                    )
                own = sums[task][symbol - first]
                rule = bisect.bisect(own, rng.random() * own[-1])
                log_prob += math.log(probs[task, symbol - first, rule])
                nodes.append([tasks.symbols[symbol - first], len(text), None, depth])
                children = reversed(bodies[symbol - first][rule])
                stack += [(nodes[-1], depth), *((child, depth + 1) for child in children)]
        row[: min(len(text) + 1, most)] = [*text, tasks.end][:most]
        words = tuple(language.vocabulary[x] for x in text)
        trees.append(Tree(words, tuple(map(tuple, nodes)), task, log_prob))
    return Sample(on_device(tokens), on_device(authors)), trees
