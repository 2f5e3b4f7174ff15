"""Running every statement of the two papers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._arguments.limits import count, require_float64
from .._text.names import find
from ._statements import (
    ambiguity,
    beyond,
    boltzmann,
    long_texts,
    memorization,
    pretraining,
    prompts,
    quoted,
    reasoning,
)
from ._trial import Evidence, Mutant, Trial, Word

# Statements that share their cases share a function, which returns the evidence for each.
_STATEMENTS: dict[str, tuple[str, Callable[[int], Evidence | dict[str, Evidence]]]] = {
    "jiao/proposition-6": ("More tasks, less ambiguity", ambiguity.run),
    "jiao/proposition-7": ("More text, less ambiguity", ambiguity.run),
    "jiao/proposition-8": ("Entropy bounds ambiguity", ambiguity.run),
    "jiao/equation-8": ("The split of the risk", pretraining.equation_8),
    "jiao/theorem-10": ("Pretraining error", pretraining.theorem_10),
    "jiao/corollary-11": ("From tokens to responses", pretraining.corollary_11),
    "jiao/theorem-12": ("Zero-shot prompts", prompts.run),
    "jiao/theorem-17": ("In-context learning", prompts.run),
    "jiao/theorem-26": ("Chain of thought", reasoning.run),
    "jiao/lemma-30": ("Pinsker's inequality", quoted.lemma_30),
    "jiao/lemma-31": ("Compositional shift", reasoning.run),
    "jiao/lemma-32": ("Path inference", reasoning.run),
    "jiao/lemma-33": ("Boltzmann operator separates", boltzmann.lemma_33),
    "jiao/lemma-34": ("Boltzmann operator's slope", boltzmann.lemma_34),
    "jiao/lemma-35": ("A separating direction", quoted.lemma_35),
    "jiao/lemma-37": ("Residuals as ReLU units", memorization.lemma_37),
    "jiao/section-f21": ("Positional encoder", memorization.section_f21),
    "jiao/lemma-40": ("Contextual mapping", memorization.lemma_40),
    "jiao/lemma-41": ("Interpolation by a ReLU layer", quoted.lemma_41),
    "jiao/theorem-42": ("Memorisation", memorization.theorem_42),
    "jiao/lemma-48": ("Dudley's integral", quoted.lemma_48),
    "jiao/lemma-49": ("Covering numbers", quoted.lemma_49),
    "jiao/lemma-50": ("VC dimension of a program", quoted.lemma_50),
    "jiao/lemma-52": ("Evidence shift", reasoning.run),
    "snoeck/observation-2": ("Empirical risk", long_texts.observation_2),
    "snoeck/lemma-5": ("Coupling", long_texts.lemma_5),
    "snoeck/theorem-4": ("Uniform convergence", long_texts.theorem_4),
    "lmtheory/certificate": ("A certificate for any prompt", prompts.run),
    "lmtheory/carry": ("The certificate under a carry", beyond.carry),
    "lmtheory/path-certificate": ("The same for chains of thought", reasoning.run),
    "lmtheory/ambiguity-bounds": ("How many demonstrations", beyond.ambiguity),
    "lmtheory/exponent": ("The exponent of the ambiguity", beyond.exponent),
    "lmtheory/steps-and-answers": ("Steps against answers", beyond.ambiguity),
    "lmtheory/information": ("Excess loss is information", beyond.information),
    "lmtheory/all-windows": ("One text, with all its windows", beyond.all_windows),
    "lmtheory/pseudo-dimension": ("One text, for an infinite class", long_texts.pseudo_dimension),
}

_SCOPES = {
    "jiao/corollary-11": "Only the step from a token's error to a response's is tried. The rate is "
    "Theorem 10's.",
    "jiao/theorem-26": "Its witnesses are in exact fractions. For a composed path it is vacuous.",
    "jiao/lemma-32": "Its witnesses are in exact fractions, and meet c1 eps < 1.",
    "jiao/lemma-33": "It fails only for vectors of unequal lengths, which Lemma 40 does not need.",
    "jiao/lemma-40": "It is tried in mpmath. The constants that it takes from Section F.2.1 are "
    "the corrected ones.",
    "jiao/theorem-42": "The corrected ratio is a rounding error over a tolerance.",
    "jiao/lemma-48": "Its bound is loose, so the trial would miss a constant that is a little off.",
    "snoeck/observation-2": "It is an identity, so the ratio is a rounding error over a tolerance.",
    "lmtheory/exponent": "It is a limit, so the ratio is the distance from it over a tolerance.",
    "lmtheory/pseudo-dimension": "The ratio is that of its count and its rounding. On sampled "
    "texts, the deviation stays far below the whole bound.",
    "jiao/lemma-50": "Its classes reach a small part of the bound, so this is weak evidence.",
}


class Verdict(NamedTuple):
    """What one run found out about a statement."""

    id: str
    title: str
    verdict: Word
    """"holds" if no violation was found, which is not a proof. "false" if every way to read the
    statement was violated, and "ambiguous" if some were. "vacuous" if none was, but it bounds a
    probability by 1 or more in the cases that it is meant for. "untested" if a reading had no
    cases, or its cases let a mutant pass."""
    cases: int
    ratio: float
    """The largest error / bound, for the statement as printed."""
    witness: dict[str, Any] | None
    """A case that breaks it, with the `reading` that it breaks and the `unbroken` ones. For a
    vacuous statement, a case that shows it."""
    corrected: Trial | None
    """The same for the corrected statement, if there is one."""
    readings: dict[str, Trial]
    """The trial of each way to read the statement as printed."""

    @property
    def mutants(self) -> tuple[Mutant, ...]:
        """The wrong forms that were tried beside each reading or correction that survived.

        A violated form needs none, since its trial has shown that it can fail.
        """
        trials = [*self.readings.values(), *([self.corrected] if self.corrected else [])]
        return tuple(dict.fromkeys(x for each in trials if not each.violated for x in each.mutants))

    @property
    def note(self) -> str:
        """Which readings were broken, which trials had no power, and what they leave out."""
        parts, broken = [], [f"“{name}”" for name, x in self.readings.items() if x.violated]
        if broken:
            subject = (
                "The witness breaks the reading" if len(broken) == 1 else "Witnesses break each of"
            )
            rest = (
                f", but not “{name}”, whose ratio is {x.ratio:.2g}"
                for name, x in self.readings.items()
                if x.outcome == "holds"
            )
            parts.append(f"{subject} {', '.join(broken)}{''.join(rest)}.")
        for name, trial in (self.readings | {"corrected": self.corrected}).items():
            if trial and trial.outcome == "untested":
                missed = ", ".join(f"“{x.change}”" for x in trial.mutants if not x.caught)
                cause = f"no power: it passes {missed}" if missed else "no mutant"
                parts.append(f"The trial “{name}” has {cause if trial.cases else 'no cases'}.")
        return " ".join([*parts, _SCOPES.get(self.id, "")]).strip()


def verify(ids: Sequence[str] | str | None = None, *, seed: int = 0) -> list[Verdict]:
    """Try the papers' statements, and this library's own, on cases. All take about a minute.

    Args:
        ids: The statements to try; by default all.
        seed: Fixes everything that is random.

    Returns:
        A verdict for each statement.
    """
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
        figures = printed.cases, printed.ratio, evidence.witness, evidence.corrected
        readings = dict(zip(evidence.readings, evidence.printed, strict=True))
        yield Verdict(name, title, evidence.verdict, *figures, readings)
