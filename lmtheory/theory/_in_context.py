"""Zero-shot and few-shot prompts: Theorems 12 and 17 of Jiao et al. (2026)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from .._arguments.limits import require, require_float64
from .._arguments.parameters import as_laws
from .._language import naming
from .._language.language import Language
from .._numerics.ties import tied_for_best
from .._predictors.predictor import Predictor
from .._reader.errors import no_marking
from .._text.batch import bucket
from .._text.prompt import Prompt
from .._text.tokens import stack
from .._text.vocabulary import Text
from . import _bounds, _certificates, _responses
from ._bounds import Sizes
from ._check import Assumption, Check, Term, exp, make_check
from ._history import Measured, example_length, leaks, resets
from ._responses import Law, largest

_NO_EVIDENCE = 1e-9
"""In nats: the rounding in the difference of two log-likelihoods of a long prompt."""


def check_zero_shot(
    language: Language, prompt: Text, response_length: int, predictor: Predictor | None = None
) -> Check:
    """Check Theorem 12: with no demonstration, the reader errs by at most the query's ambiguity.

    That is, |p(y | x) - q(y | x, the dominant task)| <= A(x) for all responses y to the query x.

    Args:
        language: The tasks and their prior.
        prompt: The text x, in any form that the language encodes.
        response_length: The number r of tokens in a response.
        predictor: p, by default the Bayes reader. Both bounds add its distance from that reader.

    Returns:
        The error, both bounds, and whether each applies.
    """
    require_float64("lt.theory")
    require(language, Language, "language")
    length = _responses.response_length(language, response_length)
    tokens = _responses.one_text(language, prompt)
    with no_marking():
        posterior = language.posterior(tokens)
    task, log_bound = int(posterior.dominant), float(posterior.log_ambiguity)
    own, ambiguity = _against_task(language, tokens, length, task)
    gaps, terms = _responses.distance(predictor, language, tokens, length, own + ambiguity)
    return make_check(
        "Zero-shot prompt (Theorem 12)",
        gaps + ambiguity,
        terms | {"ambiguity": Term(largest(ambiguity), log_bound, log_bound)},
        {"response_length": length, "task": task, "query_ambiguity": exp(log_bound)},
        {},
        _certificates.over_tasks(language, tokens, length, task, own, own)
        + _certificates.total_variation(gaps),
        target=f"the task {language.task_names[task]!r}.",
    )


def check_icl(
    language: Language,
    prompt: Prompt,
    response_length: int,
    predictor: Predictor | None = None,
    *,
    task: str | int | None = None,
) -> Check:
    """Check Theorem 17: demonstrations make the reader answer as if it were told the task.

    The error is the largest |p(y | prompt) - q(y | x, task)| over the responses y.
    The printed bound is r phi + (e^(2 n phi) c eps)^m A(x), where n is the prompt's length plus r.
    The corrected one is tanh(r phi / 2) + B / (1 + B), where B is e^(2 phi T) c^m times the odds
    against the task after the query alone and after each demonstration alone. Only the printed
    bound needs the query and each demonstration to favour the task.

    Only tasks with a positive prior count. If the prompt has several kinds of delimiter, phi is the
    largest over them.

    Args:
        language: The tasks and their prior, with a delimiter.
        prompt: The demonstrations and the query x.
        response_length: The number r of tokens in a response.
        predictor: p, by default the Bayes reader. Both bounds add its distance from that reader.
        task: The intended task, by name or id. By default it is the one that the query favours,
            and where the query ties, the whole prompt breaks the tie.

    Returns:
        The error, both bounds and whether they apply, and a `certificate` that always does.

    Example:
        ```python
        prompt = lt.Prompt([("Curie was", "chemist")], query="Einstein was")
        check = lt.theory.check_icl(lt.zoo.einstein(), prompt, 1)
        print(check.applies, check.error <= check.bound)
        # True True
        ```
    """
    require_float64("lt.theory")
    parts = Parts.of(language, prompt)
    length = _responses.response_length(language, response_length)
    tokens, shown = parts.joined(), len(parts.demonstrations)
    task, notes = parts.intended(language, task)  # It raises before phi is searched for.
    # The response's last token is predicted, but is never part of a history.
    longest = len(tokens) + length - 1
    leak = Measured.of(leaks(language, longest, sample=True, delimiters=parts.delimiters), longest)
    sizes = parts.sizes(length, leak.value)
    found, history = jax.device_get(_evaluate(*parts.tables(language), sizes, np.int32(task)))

    target = _responses.law(language, parts.query, length, task)
    own, ambiguity = _against_task(language, tokens, length, task, target)
    if leak == (0, True):  # The two laws are then equal, and any difference is rounding.
        target = own
    gaps, terms = _responses.distance(predictor, language, tokens, length, own + ambiguity)
    evidence = max(parts.delimiter_evidence(language), default=0.0)
    dissent = f"demonstrations[{np.argmin(found.consistent)}]" if found.favoured else "the query"
    certificate = _certificates.over_tasks(language, tokens, length, task, own, target)
    return make_check(
        "In-context learning (Theorem 17)",
        gaps + ambiguity + (own - target),
        terms
        | {
            "ambiguity": Term(largest(ambiguity), *found.bounds),
            "history": Term(largest(own - target), *history),
        },
        {
            "demonstrations": shown,
            "length": len(tokens) + length,
            "response_length": length,
            "later_tokens": int(sizes.later),
            "task": task,
            "query_ambiguity": exp(found.log_ambiguity),
            "delimiter_evidence": evidence,
            "history_leak": leak.value,
            "prior_imbalance": exp(found.log_prior_imbalance),
            "ambiguity_coefficient": exp(found.log_coefficient),
            "decay_rate": exp(found.log_rate),
        },
        {
            "task consistency (13)": Assumption(
                bool(found.favoured and found.consistent.all()),
                f"{dissent} alone favours another task. Only the printed bound needs this.",
                printed_only=True,
            ),
            "delimiters (14)": delimiters(evidence)._replace(by_construction=silent(language)),
            "nearly Markov (15)": nearly_markov(leak, resets(language.tasks, language.delimiter)),
        },
        certificate + _certificates.total_variation(gaps),
        **notes,
    )


def delimiters(evidence: float) -> Assumption:
    cause = f"a delimiter moves the odds between two tasks by {evidence:.3g} nats."
    return Assumption(evidence <= _NO_EVIDENCE, cause)


def silent(language: Language) -> bool:
    """Whether, by construction, every task gives the delimiter the same probability."""
    structure = language.tasks.text_structure()
    if structure.delimiter is None:
        return False
    return structure.resets or (structure.every is not None and structure.kinds == 1)


def nearly_markov(leak: Measured, by_construction: bool) -> Assumption:
    cause = "the text before a delimiter decides whether a token after it is possible."
    if not leak.exact:
        cause = "phi is a sampled lower bound, which certifies nothing: too many histories."
    return Assumption(leak.exact and leak.value < math.inf, cause, False, by_construction)


class Parts(NamedTuple):
    """The tokens of a few-shot prompt."""

    demonstrations: list[Int[np.ndarray, " time"]]
    query: Int[np.ndarray, " time"]
    delimiters: list[int]

    @classmethod
    def of(cls, language: Language, prompt: Prompt) -> "Parts":
        require(language, Language, "language")
        require(prompt, Prompt, "prompt")
        language.encode(prompt)  # For its checks.
        encoded = naming.encode_demonstrations(prompt, language.vocabulary)
        whole = [np.concatenate([part for part in parts if part is not None]) for parts in encoded]
        structure = language.tasks.text_structure()
        every = example_length(structure)
        for index, tokens in enumerate(whole):
            # One demonstration may hold several examples, with their delimiters.
            if every is not None and (len(tokens) + 1) % (every + 1):
                remedy = " For examples of any length, use Delimited(rate=...)."
                raise ValueError(
                    f"Demonstration {index} has {len(tokens)} tokens, but the delimiter follows "
                    f"every {every}.{remedy if structure.reserved else ''}"
                )
        ends = naming.encode_delimiters(prompt, structure, language.vocabulary, language.delimiter)
        return cls(whole, language.vocabulary.encode_part(prompt.query), ends)

    def showing(self, indices: Iterable[int]) -> "Parts":
        """The prompt with these demonstrations, each followed by its own delimiter."""
        indices = list(indices)
        shown = [self.demonstrations[i] for i in indices]
        return Parts(shown, self.query, [self.delimiters[i] for i in indices])

    def joined(self) -> Int[np.ndarray, " time"]:
        closed = map(np.append, self.demonstrations, np.array(self.delimiters, np.int32))
        return np.concatenate([*closed, self.query]).astype(np.int32)

    def intended(self, language: Language, task: str | int | None) -> tuple[int, dict[str, str]]:
        """The task to measure against, and notes on how it was chosen."""
        with no_marking():
            whole = language.posterior(self.joined()).log_probs
        with no_marking("That is in the query alone, which the target is given."):
            alone = language.posterior(self.query).log_probs
        given, notes = task is not None, {}
        if task is None:
            task = int(_intended(alone, whole))
        ids = naming.task_ids(task, language.task_names, language.num_tasks)
        if np.ndim(ids):
            raise ValueError(f"task must be one name or id, but has shape {np.shape(ids)}.")
        name = language.task_names[int(ids)]
        if np.asarray(alone)[ids] == -np.inf:
            raise ValueError(f"The prior or the query rules out the task {name!r}.")
        if not given and (tied := int(np.sum(tied_for_best(alone)))) > 1:
            notes["tie"] = (
                f"the query alone ties {tied} tasks, so the whole prompt chose among them."
            )
        return int(ids), {"target": f"the task {name!r}, given the query alone."} | notes

    def sizes(self, response: int, phi: float) -> Sizes:
        lengths, shown = [*map(len, self.demonstrations), len(self.query)], len(self.demonstrations)
        counts = shown, sum(lengths) + shown + response, response, sum(lengths[1:]), sum(lengths)
        # All are floats of one type, so that prompts of any size share a compiled program.
        return Sizes(*np.array([*counts, phi], float))

    def tables(self, language: Language) -> tuple[np.ndarray, ...]:
        """The arguments of `_bounds.in_context`, padded so that prompts share its programs."""
        shown, rows = len(self.demonstrations), bucket(len(self.demonstrations))
        texts = stack([self.query, *self.demonstrations, *[self.query[:0]] * (rows - shown)])
        table = np.asarray(language.task_log_likelihoods(texts))
        log_prior = np.asarray(as_laws(language.log_prior))
        return log_prior, table[0], table[1:], np.arange(rows) < shown

    def delimiter_evidence(self, language: Language) -> list[float]:
        """The most that each of the prompt's delimiters moves the log-odds between two tasks."""
        if not self.demonstrations or silent(language):
            return [0.0] * len(self.demonstrations)
        rows = np.asarray(language.posterior_trajectory(self.joined()).log_probs)
        ends = np.cumsum([len(tokens) + 1 for tokens in self.demonstrations])
        live = rows[ends - 1] > -np.inf
        # Normalising adds the same to each task's move, so the moves' range is that of the
        # log-odds.
        moves = rows[ends] - np.where(live, rows[ends - 1], 0.0)
        return [float(np.ptp(move[alive])) for move, alive in zip(moves, live, strict=True)]


@jax.jit
def _evaluate(
    log_prior: Float[jax.Array, " task"],
    query: jax.Array,
    rows: jax.Array,
    shown: jax.Array,
    sizes: Sizes,
    task: jax.Array,
) -> tuple[_bounds.InContext, _bounds.Bounds]:
    return _bounds.in_context(log_prior, query, rows, shown, sizes, task), _bounds.history(sizes)


_intended = jax.jit(_bounds.intended)


def _against_task(
    language: Language, tokens: np.ndarray, length: int, task: int, fallback: Law | None = None
) -> tuple[Law, Law]:
    """q(y | text, task), or `fallback` if that is undefined; and the reader's law less it.

    The difference is the rivals' mass times their own difference, which keeps its digits however
    small that mass is.
    """
    log_posterior = np.asarray(language.posterior(tokens).log_probs)
    is_rival = np.arange(language.num_tasks) != task
    own = fallback
    if own is None or log_posterior[task] > -np.inf:
        own = _responses.law(language, tokens, length, task)
    log_mass = np.logaddexp.reduce(log_posterior[is_rival], initial=-np.inf)
    if log_mass == -np.inf:
        return own, np.zeros_like(own)
    # With the task struck from the prior, the reader's law is the mixture of the rivals alone.
    log_prior = jax.device_put(np.where(is_rival, np.asarray(language.log_prior), -np.inf))
    rivals = eqx.tree_at(lambda language: language.log_prior, language, log_prior)
    return own, math.exp(log_mass) * (_responses.law(rivals, tokens, length) - own)
