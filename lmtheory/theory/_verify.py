"""Running every statement of the two papers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._numerics.limits import count, require_float64
from .._text.names import find
from ._statements import (
    ambiguity,
    boltzmann,
    long_texts,
    memorization,
    pretraining,
    prompts,
    reasoning,
)
from ._trial import Evidence, Trial, Word

# Statements that share their cases share a function, which returns the evidence for each.
_STATEMENTS: dict[str, tuple[str, Callable[[int], Evidence | dict[str, Evidence]]]] = {
    "jiao/proposition-6": ("More tasks, less ambiguity", ambiguity.run),
    "jiao/proposition-7": ("More text, less ambiguity", ambiguity.run),
    "jiao/proposition-8": ("Entropy bounds ambiguity", ambiguity.run),
    "jiao/theorem-10": ("Pretraining error", pretraining.theorem_10),
    "jiao/corollary-11": ("From tokens to responses", pretraining.corollary_11),
    "jiao/theorem-12": ("Zero-shot prompts", prompts.run),
    "jiao/theorem-17": ("In-context learning", prompts.run),
    "jiao/theorem-26": ("Chain of thought", reasoning.run),
    "jiao/lemma-31": ("Compositional shift", reasoning.run),
    "jiao/lemma-32": ("Path inference", reasoning.run),
    "jiao/lemma-33": ("Boltzmann operator separates", boltzmann.lemma_33),
    "jiao/lemma-34": ("Boltzmann operator's slope", boltzmann.lemma_34),
    "jiao/lemma-37": ("Residuals as ReLU units", memorization.lemma_37),
    "jiao/section-f21": ("Positional encoder", memorization.section_f21),
    "jiao/lemma-40": ("Contextual mapping", memorization.lemma_40),
    "jiao/theorem-42": ("Memorisation", memorization.theorem_42),
    "jiao/lemma-52": ("Evidence shift", reasoning.run),
    "snoeck/observation-2": ("Empirical risk", long_texts.observation_2),
    "snoeck/lemma-5": ("Coupling", long_texts.lemma_5),
    "snoeck/theorem-4": ("Uniform convergence", long_texts.theorem_4),
}


class Verdict(NamedTuple):
    """What one run found out about a statement."""

    id: str
    title: str
    verdict: Word
    """"holds" if no violation was found, which is not a proof. "false" if every way to read the
    statement was violated, and "ambiguous" if some were. "vacuous" if none was, but it bounds a
    probability by 1 or more in the cases that it is meant for."""
    cases: int
    ratio: float
    """The largest error / bound, for the statement as printed."""
    witness: dict[str, Any] | None
    corrected: Trial | None
    """The same for the corrected statement, if there is one."""


def verify(ids: Sequence[str] | str | None = None, *, seed: int = 0) -> list[Verdict]:
    """Try the papers' statements on cases, by default all of them. It takes a minute or two."""
    return list(verdicts(chosen(ids), seed))


def chosen(ids: Sequence[str] | str | None) -> list[str]:
    """These ids in the papers' order. An id's paper may be left out."""
    known = list(_STATEMENTS)
    short = {name.split("/")[1]: name for name in known}
    wanted = known if ids is None else [ids] if isinstance(ids, str) else ids
    found = {find(short.get(name, name), known, "statement") for name in wanted}
    return [known[index] for index in sorted(found)]


def verdicts(ids: Sequence[str], seed: int) -> Iterator[Verdict]:
    require_float64("lt.theory")
    seed, found = count(seed, "seed"), {}
    for name in ids:
        title, run = _STATEMENTS[name]
        if name not in found:
            result = run(seed)
            found |= result if isinstance(result, dict) else {name: result}
        evidence = found[name]
        printed = Trial.merge(*evidence.printed)
        witness = None if printed.witness is None else dict(printed.witness)
        yield Verdict(
            name, title, evidence.verdict, printed.cases, printed.ratio, witness, evidence.corrected
        )
