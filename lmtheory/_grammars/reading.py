"""From written grammars to a language."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments.limits import check_size, kind_of
from .._arguments.tables import TableLike
from .._language.language import Language
from .._storage.text import read_text
from .._tasks.grammar.family import MOST_NUMBERS, GrammarTasks, numbered
from .._tasks.grammar.mass import require_finite
from .._text.characters import Unit
from .._text.documents import MAX_BYTES
from .._text.names import quote, suggest
from .._text.vocabulary import Vocabulary
from .notation import NotationError, Terminal, Written, read_rules

END, START = "<eos>", "<start>"


def grammar(
    *texts: str | os.PathLike[str],
    max_length: int,
    prior: TableLike | Mapping[str, Any] | None = None,
    task_names: Sequence[str] | None = None,
    unit: Unit | None = None,
) -> Language:
    """The language of one or more probabilistic context-free grammars, with a task for each.

    A grammar is written in NLTK's notation, and its first symbol is the start. It may have left
    recursion, unary cycles, empty rules and bodies of any length. If a symbol's rules have no
    probabilities, they are equally likely.

    A symbol's probabilities must sum to 1 within 0.005. A rule that is written twice gets the sum
    of its probabilities. A line that starts with a bar goes on with the rule above. A symbol may
    end in a prime, as `E'` does, so put a space before a terminal.

    Args:
        *texts: Each grammar's rules, or the path of a file that holds them.
        max_length: The most tokens in a text, with the end token.
        prior: The probability of each grammar, uniform by default.
        task_names: A name for each grammar. Files go by their own names.
        unit: "characters" if a text is written with no spaces between its terminals.

    Returns:
        A language whose tokens are the terminals in sorted order, and then its `eos`, `<eos>`.

    Example:
        ```python
        language = lt.grammar("S -> 'a' S 'b' [0.4] | 'c' [0.6]", max_length=32)
        print(language.vocabulary, jax.numpy.exp(language.next_log_probs("a c")[-1]))
        # ('a', 'b', 'c', '<eos>') [0. 1. 0. 0.]
        ```
    """
    if not texts:
        raise TypeError("Give at least one grammar, such as \"S -> 'a' S | 'b'\".")
    sources = [_source(text, i, len(texts)) for i, text in enumerate(texts)]
    written = {whose: rules_in(text, whose) for whose, text, _ in sources}
    if len(written) < len(texts):
        raise ValueError("The same file is given twice. To weigh it more, use prior.")
    terminals = {x.name for own in written.values() for x in _children(own) if type(x) is Terminal}
    if END in terminals:
        raise ValueError(f"The terminal {END!r} is added after every sentence. Leave it out.")
    vocabulary = Vocabulary.of([*sorted(terminals, key=_natural), END], unit)
    stems = [stem for *_, stem in sources if stem]
    if task_names is None and len(set(stems)) == len(texts):
        task_names = stems
    tasks = merged(written, vocabulary, len(terminals), max_length)
    return Language(tasks, prior, vocabulary=vocabulary, task_names=task_names, eos=END)


def rules_in(text: str, whose: str) -> Written:
    try:
        return read_rules(text)
    except NotationError as error:
        raise ValueError(f"In {whose}, {error}") from None


def merged(
    grammars: Mapping[str, Written], words: Sequence[str], end: int, max_length: int
) -> GrammarTasks:
    """One family with the rules of all. Each grammar is under the name that its errors give it."""
    ids = {Terminal(word): i for i, word in enumerate(words)}
    for whose, own in grammars.items():
        for name, *_ in (x for x in _children(own) if type(x) is Terminal and x not in ids):
            raise ValueError(f"In {whose}, {quote(name)} is not a token. {suggest(name, words)}")
        # `GrammarTasks` checks this too, but its error could name neither the words nor the file.
        rules, probs = _table([own], ids)
        names = [*map(repr, words), *rules]
        require_finite(numbered(rules, len(words), end)[1], probs[0], names.__getitem__, whose)
    each = list(grammars.values())
    # A family has one start symbol. A new one leads each grammar to its own, with probability 1.
    if len({next(iter(own)) for own in each}) > 1:
        each = [{START: {(next(iter(own)),): 1.0}, **own} for own in each]
    return GrammarTasks(*_table(each, ids), vocab_size=len(words), max_length=max_length, end=end)


def _table(grammars: Sequence[Written], ids: Mapping[Any, int]) -> tuple[dict, np.ndarray]:
    places: dict[str, dict[tuple, int]] = {}
    for head, bodies in (item for own in grammars for item in own.items()):
        known = places.setdefault(head, {})
        for body in bodies:
            known.setdefault(body, len(known))
    shape = len(grammars), len(places), max(map(len, places.values()))
    check_size(shape, "The table of probabilities", "Use fewer rules or grammars.", MOST_NUMBERS)
    probs = np.zeros(shape)
    for rows, own in zip(probs, grammars, strict=True):
        for row, (head, known) in zip(rows, places.items(), strict=True):
            # A grammar never reaches a symbol that it lacks, so any law will do there.
            bodies = own.get(head) or dict.fromkeys(known, 1 / len(known))
            row[[known[body] for body in bodies]] = list(bodies.values())
    return {k: [[ids.get(x, x) for x in body] for body in y] for k, y in places.items()}, probs


def _children(rules: Written) -> list[str | Terminal]:
    return [child for bodies in rules.values() for body in bodies for child in body]


def _natural(word: str) -> tuple:
    """A key that puts "2" before "10"."""
    parts = re.split(r"([0-9]+)", word)
    return [(len(x), x) if i % 2 else x for i, x in enumerate(parts)], word


def _source(text: Any, index: int, total: int) -> tuple[str, str, str | None]:
    """What errors call a grammar, its text, and its file's own name."""
    if not isinstance(text, str | os.PathLike):
        raise TypeError(
            f"A grammar must be a string or a path, but is {kind_of(text)}. Pass several as "
            "lt.grammar(*texts), and one of NLTK's as str(grammar)."
        )
    if isinstance(text, str) and (not text.strip() or re.search(r"->|[→⟶|\n]|::=|'.*'", text)):
        return "the grammar" if total == 1 else f"grammar {index}", text, None
    path = Path(text).expanduser()
    # `exists` raises an error of its own for a name that is too long.
    if isinstance(text, str) and (len(path.name) > 255 or not path.exists()):
        raise FileNotFoundError(f"{quote(text)} is no file, and no grammar, as it has no ->.")
    with path.open("rb") as file:
        return str(path), read_text(file, str(path), MAX_BYTES), path.stem
