"""The result of holding a theorem against a language and a prompt."""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import numpy as np

from ._trial import ROUNDING

RESOLUTION = 1e-14
"""What subtracting two float64 laws can leave, where the true difference is 0."""

_ROUNDED_UP = 1 + 1e-12
"""A certificate can be attained, and must not then lose to rounding."""

_SYMBOLS = {
    "demonstrations": "m",
    "length": "n",
    "response_length": "r",
    "later_tokens": "T",
    "steps": "L",
    "history_leak": "phi",
    "prior_imbalance": "c",
    "query_ambiguity": "A(x)",
    "ambiguity_coefficient": "eps",
    "decay_rate": "e^(2 n phi) c eps",
    "separation": "K",
    "path_imbalance": "c1",
    "query_floor": "c2",
    "prior_ratio": "R",
    "query_ratio": "G",
    "prior_mismatch": "Delta",
    "log_inverse_evidence": "log M",
    "evidence_shift": "v",
    "documents": "N",
    "histories": "H",
    "log_floor": "log b",
    "token_radius": "alpha",
    "token_gap": "beta",
}


class Term(NamedTuple):
    """One part of an error, with the logs of its two bounds."""

    error: float
    log_printed_bound: float
    log_bound: float

    @classmethod
    def measured(cls, error: float) -> "Term":
        """A part that no theorem bounds, and that both bounds add as it is."""
        log_error = math.log(error) if error else -math.inf
        return cls(error, log_error, log_error)


class Assumption(NamedTuple):
    held: bool
    cause: str
    """What to say if it did not."""
    printed_only: bool = False
    by_construction: bool = False
    """Whether it follows from how the language was built, so that nothing was measured."""


@final
@dataclass(frozen=True, repr=False)
class Check:
    """Whether a theorem applies, what it promises, and what really happens.

    It shows as a table, in a terminal and in a notebook.
    """

    statement: str
    error: float
    """The largest absolute difference in probability, over all responses."""
    total_variation: float
    """Half the L1 distance. For the Bayes reader, `bound` covers this too."""
    log_printed_bound: float
    """A log, as the bound can overflow. `inf` if an assumption of the printed statement failed."""
    log_bound: float
    """The corrected bound. `inf` if an assumption that it needs failed."""
    terms: Mapping[str, float]
    """The exact size of each part of the paper's decomposition."""
    printed_terms: Mapping[str, float]
    """The printed bound on each part."""
    bound_terms: Mapping[str, float]
    """The corrected bound on each part."""
    constants: Mapping[str, float]
    """What was measured, by name."""
    assumptions: Mapping[str, bool]
    """Whether each was shown to hold."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Why an assumption failed, and what the error is measured against."""
    certificate: float = math.inf
    """A bound on `total_variation` that needs no assumption. It is a diagnostic: it takes more
    work than the exact error, and predicts no rate. `check_pretraining` has `inf`."""
    unmet: tuple[str, ...] = ()
    """The failed assumptions that the corrected bound needs."""
    by_construction: tuple[str, ...] = ()
    """The assumptions that follow from how the language was built, and were not measured."""

    @property
    def applies(self) -> bool:
        """Whether the corrected bound's assumptions hold. If not, `holds` is None."""
        return not self.unmet

    @property
    def printed_applies(self) -> bool:
        """The same for the printed bound."""
        return all(self.assumptions.values())

    @property
    def printed_bound(self) -> float:
        return exp(self.log_printed_bound)

    @property
    def bound(self) -> float:
        return exp(self.log_bound)

    @property
    def printed_vacuous(self) -> bool:
        """Whether the printed bound is 1 or more, and so says nothing."""
        return self.log_printed_bound >= 0

    @property
    def vacuous(self) -> bool:
        """The same for the corrected bound."""
        return self.log_bound >= 0

    @property
    def printed_holds(self) -> bool | None:
        """Whether the error is within the printed bound, or None if that does not apply.

        Rounding is allowed a relative 1e-9 and an absolute 1e-14.
        """
        return self._within(self.log_printed_bound) if self.printed_applies else None

    @property
    def holds(self) -> bool | None:
        """The same for the corrected bound."""
        return self._within(self.log_bound) if self.applies else None

    def __repr__(self) -> str:
        lines = self._summary()
        for rows in self._tables():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        return "\n".join([*lines, "", *self._remarks()] if self.notes else lines)

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            opening = f'<{tag} style="text-align: left">'
            return f"<tr>{''.join(f'{opening}{html.escape(x)}</{tag}>' for x in cells)}</tr>"

        first, *rest = map(html.escape, self._summary())
        parts = [f"<p><b>{first}</b></p>", *(f"<p>{line}</p>" for line in rest)]
        for head, *body in self._tables():
            parts += ["<table>", row(head, "th"), *(row(cells, "td") for cells in body), "</table>"]
        return "".join([*parts, *(f"<p>{html.escape(line)}</p>" for line in self._remarks())])

    def _summary(self) -> list[str]:
        failed = [name for name, held in self.assumptions.items() if not held]
        lines = [
            f"{self.statement} {self._outcome(self.log_bound, self.unmet)}",
            f"In the paper's own form it {self._outcome(self.log_printed_bound, failed)}",
        ]
        if not self.certificate < math.inf:
            return lines
        size = _number(self.certificate)
        lines.append(f"As a diagnostic, the certificate bounds this error by {size}.")
        if distance := self.terms.get("pretraining"):
            lines.append(
                f"Both bounds add the predictor's measured distance from the reader, "
                f"{_number(distance)}. So they hold however bad it is, and are a diagnostic too."
            )
        return lines

    def _outcome(self, log_bound: float, failed: Sequence[str]) -> str:
        if failed:
            return f"does not apply, as {self.notes.get(failed[0], f'{failed[0]} fails.')}"
        word = "is vacuous" if log_bound >= 0 else "applies and holds"
        word = word if self._within(log_bound) else "is violated"
        return f"{word}: the error is {_number(self.error)}, and the bound {_size(log_bound)}."

    def _within(self, log_bound: float) -> bool:
        return self.error <= exp(log_bound) * (1 + ROUNDING) + RESOLUTION

    def _tables(self) -> Iterator[list[list[str]]]:
        columns = self.terms, self.printed_terms, self.bound_terms
        totals = self.log_printed_bound, self.log_bound
        yield [
            ["Term", "Exact", "Printed bound", "Corrected bound"],
            *([name, *(_number(column[name]) for column in columns)] for name in self.terms),
            ["error", _number(self.error), *map(self._judged, totals)],
        ]
        yield [
            ["Constant", "Symbol", "Value"],
            *(
                [name, _SYMBOLS.get(name.removeprefix("literal_"), ""), _number(value)]
                for name, value in self.constants.items()
            ),
        ]
        if self.assumptions:
            words = {name: "yes" if held else "NO" for name, held in self.assumptions.items()}
            words |= dict.fromkeys(self.by_construction, "by construction")
            yield [["Assumption", "Held"], *map(list, words.items())]

    def _remarks(self) -> list[str]:
        return [f"{name}: {note}" for name, note in self.notes.items()]

    def _judged(self, log_bound: float) -> str:
        text = _size(log_bound)
        if not self._within(log_bound):
            return f"{text} VIOLATED"
        return f"{text} vacuous" if log_bound >= 0 else text


def make_check(
    statement: str,
    gaps: np.ndarray,
    terms: Mapping[str, Term],
    constants: Mapping[str, float],
    assumptions: Mapping[str, Assumption],
    certificate: Any = math.inf,
    **notes: str,
) -> Check:
    """From the difference of the two laws, whose outcomes are on the last axis."""
    failed = {name: each for name, each in assumptions.items() if not each.held}
    # A row is a `Term`. The printed bound needs every assumption, and the corrected one only some.
    parts = np.array(list(terms.values()), float)
    if failed:
        parts[:, 1] = np.inf
    if unmet := tuple(name for name, each in failed.items() if not each.printed_only):
        parts[:, 2] = np.inf
    errors, printed, corrected = parts.T.tolist()
    return Check(
        statement,
        float(np.abs(gaps).max()),
        float(np.abs(gaps).sum(axis=-1).max() / 2),
        float(np.logaddexp.reduce(printed)),
        float(np.logaddexp.reduce(corrected)),
        dict(zip(terms, errors, strict=True)),
        dict(zip(terms, map(exp, printed), strict=True)),
        dict(zip(terms, map(exp, corrected), strict=True)),
        {name: np.asarray(value).item() for name, value in constants.items()},
        {name: bool(each.held) for name, each in assumptions.items()},
        notes | {name: each.cause for name, each in failed.items()},
        float(certificate) * _ROUNDED_UP,
        unmet,
        tuple(name for name, each in assumptions.items() if each.by_construction),
    )


def exp(log_value: float | np.ndarray) -> float:
    """`inf` where it overflows."""
    with np.errstate(over="ignore"):
        return float(np.exp(log_value))


def _size(log_value: float) -> str:
    beyond_float64 = 700 < abs(log_value) < math.inf
    return f"10^{log_value / math.log(10):.0f}" if beyond_float64 else _number(exp(log_value))


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
